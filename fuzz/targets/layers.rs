//! An image's layers, unpacked with no jail over a lower layer that has links out of the root.

#![no_main]

use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;

use cofferdam_fuzz::{Line, Site, is_set_id, is_special, script, walk};
use cofferdam_unpacker::Limits;
use cofferdam_unpacker::fuzz::{add_entry, unpack};

const LIMITS: Limits = Limits { bytes: 256 << 10, files: 200 };

/// A line's kind is tar's type flag, or `-` for the next layer.
fn encode<'a>(lines: impl Iterator<Item = Line<'a>>) -> Vec<Vec<u8>> {
    let mut layers = vec![Vec::new()];
    for Line { kind, mode, path, text } in lines {
        match kind {
            b'-' => layers.push(Vec::new()),
            _ => add_entry(layers.last_mut().unwrap(), kind, mode, path.as_bytes(), text).unwrap(),
        }
    }
    layers
}

/// Mends the checksum of each block that looks like a header.
fn mended(input: &[u8]) -> Vec<u8> {
    let mut layer = input.to_vec();
    for header in layer.chunks_exact_mut(512).filter(|block| block[257..].starts_with(b"ustar")) {
        header[148..156].fill(b' ');
        let sum: u32 = header.iter().copied().map(u32::from).sum();
        header[148..155].copy_from_slice(format!("{sum:06o}\0").as_bytes());
    }
    layer
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let site = Site::fresh();
    site.add_links();
    let _ = unpack(&site.inside, &script(input).map_or_else(|| vec![mended(input)], encode), LIMITS);

    site.assert_contained();
    let mut tree = walk(&site.inside);
    for (path, metadata) in &tree {
        assert!(!is_special(metadata) && !is_set_id(metadata), "{path:?}");
    }
    // The root and its two links were there before.
    assert!(tree.len() as u64 <= LIMITS.files + 3);
    tree.sort_by_key(|(_, metadata)| metadata.ino());
    tree.dedup_by_key(|(_, metadata)| metadata.ino());
    let sizes = tree.iter().filter(|(_, metadata)| metadata.is_file()).map(|(_, metadata)| metadata.len());
    assert!(sizes.sum::<u64>() <= LIMITS.bytes);
});
