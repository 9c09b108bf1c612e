//! A guest's changes, applied to a share that has links out of it and paths of each verdict.

#![no_main]

use std::ffi::OsStr;
use std::fs;
use std::io::Cursor;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use cofferdam_fuzz::{Line, Site, is_set_id, is_special, script, snapshot, walk};
use cofferdam_workspace::changes::{Baseline, Operation, Verdict, Writer};

fn encode<'a>(share: &Path, lines: impl Iterator<Item = Line<'a>>) -> Vec<u8> {
    let mut stream = Vec::new();
    for Line { kind, mode, path, text } in lines {
        let operation = match kind {
            b'd' => Operation::Directory { mode },
            b'f' => Operation::File { mode, modified: (0, 0), size: text.len() as u64 },
            b'l' => Operation::Symlink(OsStr::from_bytes(text).into()),
            b'r' => Operation::Remove,
            _ => Operation::Special,
        };
        Writer::new(&mut stream).change(&share.join(path), operation).unwrap();
        stream.extend(if kind == b'f' { text } else { &[] });
    }
    Writer::new(&mut stream).finish().unwrap();
    stream
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let site = Site::fresh();
    let (share, kept) = (&site.inside, site.top.join("kept"));
    let [pinned, protected, file_only, edited] =
        ["pinned", "pinned/protected", "file-only", "edited"].map(|name| share.join(name));
    site.add_links();
    fs::create_dir_all(&protected).unwrap();
    for file in [&protected.join("hook"), &file_only, &edited, &share.join("file")] {
        fs::write(file, "old").unwrap();
    }
    let mut baseline = Baseline::default();
    baseline.add(share, true).unwrap();
    fs::write(&edited, "the host's edit").unwrap();

    let judge = |path: &Path| match path {
        _ if !path.starts_with(share) => Verdict::Foreign,
        _ if path.starts_with(&protected) => Verdict::Protected,
        _ if path == share || path == pinned => Verdict::Pinned,
        _ if path == file_only => Verdict::FileOnly,
        _ => Verdict::Free,
    };
    let stream = script(input).map_or_else(|| input.into(), |lines| encode(share, lines));
    let guarded = || [&protected, &edited].map(|path| snapshot(path));
    let (before, guarded_before) = (snapshot(share), guarded());
    let outcome = baseline.apply(Cursor::new(stream), judge, &kept);

    site.assert_contained();
    assert!(outcome.is_ok() || snapshot(share) == before, "a stream that was refused changed the share");
    assert_eq!(guarded(), guarded_before);
    assert!(file_only.symlink_metadata().unwrap().is_file());
    for (path, metadata) in walk(share) {
        assert!(!is_special(&metadata) && !is_set_id(&metadata), "{path:?}");
    }
    for (path, metadata) in walk(&kept) {
        assert!(metadata.is_dir() || metadata.is_file() && metadata.mode() & 0o7111 == 0, "{path:?}");
    }
});
