//! These run with no jail, so they show that the unpacker's own care is enough.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::PathBuf;

use proptest::prelude::*;
use tar::EntryType;
use tar::EntryType::{Directory, GNULongName, Link, Regular, Symlink, XHeader};
use tempfile::TempDir;

use super::*;
use crate::pack::{append, record};

/// A type, a path, and the content or the link's target.
type Item<'a> = (EntryType, &'a str, &'a str);

fn layer(items: &[Item<'_>]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for &(kind, path, text) in items {
        let records = [record("path", path.as_bytes()), record("linkpath", text.as_bytes())].concat();
        append(&mut bytes, XHeader, 0, records.len() as u64, &records[..]).unwrap();
        let content = if kind == Regular { text } else { "" };
        append(&mut bytes, kind, 0o777, content.len() as u64, content.as_bytes()).unwrap();
    }
    bytes
}

/// A root, and beside it a directory `outside` that holds `canary`.
struct Site(TempDir);

impl Site {
    fn new() -> Self {
        let site = Self(tempfile::tempdir().unwrap());
        fs::create_dir(site.path("root")).unwrap();
        fs::create_dir(site.path("outside")).unwrap();
        fs::write(site.path("outside/canary"), "canary").unwrap();
        for path in ["outside", "outside/canary"] {
            fs::set_permissions(site.path(path), fs::Permissions::from_mode(0o700)).unwrap();
        }
        site
    }

    fn path(&self, path: &str) -> PathBuf {
        self.0.path().join(path)
    }

    fn unpack(&self, layers: &[Vec<u8>]) -> io::Result<()> {
        let mut tree = Tree::new(open_directory(CWD, self.path("root"))?, 1000)?;
        layers.iter().try_for_each(|layer| apply(&mut tree, &layer[..], &mut (8 << 20)).map(drop))?;
        tree.finish(|_| Ok(()))
    }

    fn has(&self, path: &str) -> bool {
        self.path("root").join(path).symlink_metadata().is_ok()
    }

    fn assert_canary_unchanged(&self) {
        let canary = self.path("outside/canary").metadata().unwrap();
        assert_eq!(fs::read(self.path("outside/canary")).unwrap(), b"canary");
        assert_eq!((canary.mode() & 0o777, canary.nlink(), canary.mtime() > 0), (0o700, 1, true));
        assert_eq!(self.path("outside").metadata().unwrap().mode() & 0o777, 0o700);
        assert_eq!(
            [self.path(""), self.path("outside")].map(|path| path.read_dir().unwrap().count()),
            [2, 1]
        );
    }
}

#[test]
fn no_entry_acts_through_a_link_out_of_the_root() {
    for is_absolute in [false, true] {
        for item in [
            (Regular, "directory/canary", "changed"),
            (Regular, "directory/new", "new"),
            (Regular, "file", "changed"),
            (Regular, "../outside/canary", "changed"),
            (Regular, "directory/.wh.canary", ""),
            (Regular, "directory/.wh..wh..opq", ""),
            (Regular, ".wh.directory", ""),
            (Regular, ".wh...", ""),
            (Directory, "directory", ""),
            (Directory, "directory/.", ""),
            (Link, "hard", "directory/canary"),
            (Link, "hard", "file"),
            (Link, "hard", "../outside/canary"),
        ] {
            let site = Site::new();
            let outside =
                if is_absolute { site.path("outside").display().to_string() } else { "../outside".into() };
            let links =
                layer(&[(Symlink, "directory", &outside), (Symlink, "file", &format!("{outside}/canary"))]);
            let _ = site.unpack(&[links, layer(&[item])]);
            site.assert_canary_unchanged();
        }
    }
}

#[test]
fn links_are_followed_within_the_root() {
    let site = Site::new();
    let lower =
        layer(&[(Regular, "usr/lib/old", ""), (Symlink, "a/lib", "/usr/lib"), (Symlink, "up", "../../usr")]);
    site.unpack(&[lower, layer(&[(Regular, "a/lib/new", ""), (Regular, "up/lib/.wh.old", "")])]).unwrap();
    assert!(site.has("usr/lib/new") && !site.has("usr/lib/old"));
}

#[test]
fn whiteouts_hide_only_lower_layers() {
    let site = Site::new();
    let lower =
        layer(&[(Regular, "a/old", ""), (Regular, "a/b/old", ""), (Regular, "c/d", ""), (Regular, "e", "")]);
    let upper =
        ["a/b/new", "a/.wh..wh..opq", "a/late", ".wh.c", "f", ".wh.f"].map(|path| (Regular, path, ""));
    site.unpack(&[lower, layer(&upper)]).unwrap();
    assert!(["a/b/new", "a/late", "e", "f"].iter().all(|path| site.has(path)));
    assert!(!["a/old", "a/b/old", "c", ".wh.c", "a/.wh..wh..opq"].iter().any(|path| site.has(path)));
}

#[test]
fn extended_headers_are_bounded() {
    let unpack = |kind, content: &[u8]| {
        let mut bytes = Vec::new();
        append(&mut bytes, kind, 0, content.len() as u64, content).unwrap();
        Site::new().unpack(&[bytes])
    };
    for kind in [XHeader, GNULongName] {
        unpack(kind, &record("comment", &[b'x'; 1000])).unwrap();
        let error = unpack(kind, &record("comment", &vec![b'x'; 1 << 20])).unwrap_err();
        assert!(error.to_string().contains("extended header is over"));
    }
}

#[test]
fn depth_and_link_loops_are_bounded() {
    let unpack = |items: &[Item<'_>]| Site::new().unpack(&[layer(items)]);
    unpack(&[(Directory, &"a/".repeat(128), "")]).unwrap();
    assert!(unpack(&[(Directory, &"a/".repeat(129), "")]).is_err());
    assert!(unpack(&[(Symlink, "a", "a"), (Regular, "a/b", "")]).is_err());
    assert!(unpack(&[(Link, "a", "b"), (Link, "b", "a")]).is_err());
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn a_damaged_layer_never_panics(changes in prop::collection::vec((0..5120usize, any::<u8>()), 1..8), cut in 0..6000usize) {
        let mut bytes = layer(&[(Directory, "a", ""), (Regular, "a/b", "text"), (Link, "c", "a/b")]);
        for (index, byte) in changes {
            bytes[index] = byte;
        }
        // A valid checksum lets a damaged header through to the rest of the reader.
        for block in bytes.chunks_mut(512).filter(|block| block[257..].starts_with(b"ustar")) {
            let mut header = tar::Header::from_byte_slice(block).clone();
            header.set_cksum();
            block.copy_from_slice(header.as_bytes());
        }
        bytes.truncate(cut);
        let _ = Site::new().unpack(&[bytes]);
    }
}
