//! What the targets that write files share: a scratch directory with a canary, and a text form of a tree.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, Metadata};
use std::io::ErrorKind;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

/// A directory to fill, `site/inside`, and beside it `site/outside/canary`.
pub struct Site {
    pub top: PathBuf,
    pub inside: PathBuf,
    outside: Snapshot,
}

impl Site {
    /// Removes what the last input left.
    pub fn fresh() -> Self {
        let Some(scratch) = std::env::var_os("COFFERDAM_FUZZ_SCRATCH") else {
            eprintln!("this target writes files where its input says; run it with scripts/fuzz");
            std::process::exit(2);
        };
        let top = Path::new(&scratch).join("site");
        if top.exists() {
            fs::remove_dir_all(&top).unwrap();
        }
        let (inside, outside) = (top.join("inside"), top.join("outside"));
        [&top, &inside, &outside].into_iter().try_for_each(fs::create_dir).unwrap();
        fs::write(outside.join("canary"), "canary").unwrap();
        Self { outside: snapshot(&outside), top, inside }
    }

    /// Adds links to the canary and to its directory, as a user's own tree may have.
    pub fn add_links(&self) {
        symlink("../outside", self.inside.join("out")).unwrap();
        symlink(self.top.join("outside/canary"), self.inside.join("link")).unwrap();
    }

    /// The canary is as it was, and nothing has appeared beside it or beside the site, but for `kept`.
    pub fn assert_contained(&self) {
        assert_eq!(snapshot(&self.top.join("outside")), self.outside);
        let names = |path: &Path| fs::read_dir(path).unwrap().map(|entry| entry.unwrap().file_name());
        assert!(names(&self.top).all(|name| name == "inside" || name == "outside" || name == "kept"));
        assert!(names(self.top.parent().unwrap()).eq(["site"]));
    }
}

/// Everything at and beneath `top`, through no link, as deep as a path can name.
pub fn walk(top: &Path) -> Vec<(PathBuf, Metadata)> {
    let (mut found, mut ahead) = (Vec::new(), vec![top.to_owned()]);
    while let Some(path) = ahead.pop() {
        let metadata = match path.symlink_metadata() {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::InvalidFilename) => {
                continue;
            }
            metadata => metadata.unwrap(),
        };
        if metadata.is_dir() {
            ahead.extend(fs::read_dir(&path).unwrap().map(|entry| entry.unwrap().path()));
        }
        found.push((path, metadata));
    }
    found
}

/// The inode, links, mode, times and content of each path.
pub type Snapshot = BTreeMap<PathBuf, (u64, u64, u32, [i64; 4], Vec<u8>)>;

pub fn snapshot(top: &Path) -> Snapshot {
    let describe = |(path, it): (PathBuf, Metadata)| {
        let content = match it.file_type() {
            kind if kind.is_file() => fs::read(&path).unwrap(),
            kind if kind.is_symlink() => fs::read_link(&path).unwrap().into_os_string().into_vec(),
            _ => Vec::new(),
        };
        let times = [it.mtime(), it.mtime_nsec(), it.ctime(), it.ctime_nsec()];
        (path, (it.ino(), it.nlink(), it.mode(), times, content))
    };
    walk(top).into_iter().map(describe).collect()
}

pub fn is_special(metadata: &Metadata) -> bool {
    !(metadata.is_file() || metadata.is_dir() || metadata.is_symlink())
}

pub fn is_set_id(metadata: &Metadata) -> bool {
    metadata.mode() & 0o6000 != 0
}

/// `KIND MODE PATH TEXT`, where the text is a file's content or a link's target.
pub struct Line<'a> {
    pub kind: u8,
    pub mode: u32,
    pub path: &'a OsStr,
    pub text: &'a [u8],
}

/// The lines of an input that starts with `#`, which its target encodes. Mutations of a raw stream mostly break a
/// length or a checksum, so they seldom give several entries that meet.
pub fn script(input: &[u8]) -> Option<impl Iterator<Item = Line<'_>>> {
    Some(input.strip_prefix(b"#")?.split(|byte| *byte == b'\n').skip(1).filter_map(|line| {
        let mut words = line.splitn(4, |byte| *byte == b' ');
        let mut word = || words.next().unwrap_or_default();
        let kind = *word().first()?;
        let mode = word().iter().fold(0, |mode, digit| mode << 3 | u32::from(digit & 7));
        Some(Line { kind, mode, path: OsStr::from_bytes(word()), text: word() })
    }))
}
