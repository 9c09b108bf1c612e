//! A stream of files, unpacked as `cp` does on the host, and then as a snapshot is.

#![no_main]

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;

use cofferdam_archive::{Fidelity, Unpacker, destination};
use cofferdam_fuzz::{Line, Site, is_set_id, is_special, script, walk};
use postcard::to_stdvec;

const MAX_BYTES: u64 = 256 << 10;

/// The archive's records, as tuples that start with the variant's number. `c` closes a directory.
fn encode<'a>(lines: impl Iterator<Item = Line<'a>>) -> Vec<u8> {
    let framed = |record: &[u8]| [&u32::try_from(record.len()).unwrap().to_le_bytes(), record].concat();
    let (mut stream, close, end) = (b"cofferdam archive 1\n".to_vec(), framed(&[2]), framed(&[3]));
    for Line { kind, mode, path, text } in lines {
        let variant = match kind {
            b'd' => to_stdvec(&0u8),
            b'f' => to_stdvec(&(1u8, text.len())),
            b'l' => to_stdvec(&(2u8, OsStr::from_bytes(text))),
            b'h' => to_stdvec(&(3u8, OsStr::from_bytes(text))),
            b'n' => to_stdvec(&4u8),
            _ => {
                stream.extend(&close);
                continue;
            }
        };
        let parts = [to_stdvec(&(0u8, path)), variant, to_stdvec(&(mode, [0u8; 5]))];
        stream.extend(framed(&parts.map(Result::unwrap).concat()));
        if kind == b'f' {
            if !text.is_empty() {
                stream.extend(framed(&to_stdvec(&(1u8, 0u64, text.len())).unwrap()));
                stream.extend(text);
            }
            stream.extend(&close);
        }
    }
    [stream, end].concat()
}

fn unpack(site: &Site, unpacker: Unpacker<&[u8]>) {
    let _ = unpacker.run(|label| destination(&site.inside, label, |path| Ok(File::open(path)?.into())));
    site.assert_contained();
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let stream = script(input).map_or_else(|| input.into(), encode);
    let site = Site::fresh();
    unpack(&site, Unpacker::new(&stream[..], Fidelity::Content, MAX_BYTES).keeping_links_within());
    let tree = walk(&site.inside);
    for (path, metadata) in &tree {
        assert!(!is_special(metadata) && !is_set_id(metadata), "{path:?}");
        if metadata.is_symlink() {
            assert!(path.canonicalize().ok().is_none_or(|end| end.starts_with(&site.inside)), "{path:?}");
        }
    }
    assert!(tree.iter().map(|(_, metadata)| metadata.blocks() * 512).sum::<u64>() <= 2 * MAX_BYTES);

    let site = Site::fresh();
    site.add_links();
    unpack(&site, Unpacker::new(&stream[..], Fidelity::Exact, MAX_BYTES));
});
