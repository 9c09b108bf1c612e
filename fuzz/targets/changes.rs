//! A guest's changes, passed through the gate to a share that has links out of it and protected paths, and then undone.

#![no_main]

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use cofferdam_fuzz::{Line, Site, is_set_id, is_special, script, snapshot, walk};
use cofferdam_gate::replay::{Order, into_directory};
use cofferdam_tree::changes::{Operation, Writer};
use cofferdam_tree::{Stamp, Undo};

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
        let is_written = Writer::new(&mut stream).change(&share.join(path), operation).is_ok();
        stream.extend(if kind == b'f' && is_written { text } else { &[] });
    }
    Writer::new(&mut stream).finish().unwrap();
    stream
}

/// The mode and content of each path.
fn contents(top: &Path) -> Vec<(std::path::PathBuf, u32, Vec<u8>)> {
    snapshot(top).into_iter().map(|(path, (_, _, mode, _, content))| (path, mode, content)).collect()
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let site = Site::fresh();
    let (share, kept, store) = (&site.inside, site.top.join("kept/files"), site.top.join("kept/store"));
    let [protected, edited] = [".vscode", "edited"].map(|name| share.join(name));
    site.add_links();
    [&protected, &store, &share.join("directory")].into_iter().try_for_each(fs::create_dir_all).unwrap();
    for file in [&protected.join("tasks.json"), &edited, &share.join("file"), &share.join("directory/file")] {
        fs::write(file, "old").unwrap();
    }
    let stamp = |(path, _): (std::path::PathBuf, _)| {
        (path.clone().into(), Stamp::of(&rustix::fs::lstat(path).unwrap()))
    };
    let order = Order { stamps: walk(share).into_iter().map(stamp).collect(), kept: kept.clone().into() };
    fs::write(&edited, "the host's edit").unwrap();

    let stream = script(input).map_or_else(|| input.into(), |lines| encode(share, lines));
    let guarded = || [&protected, &edited].map(|path| contents(path));
    let (before, guarded_before) = (contents(share), guarded());
    // The gate changes the working directory, in which the fuzzer finds its corpus.
    let directory = std::env::current_dir().unwrap();
    let outcome = into_directory(share, &store, order, &stream);
    std::env::set_current_dir(directory).unwrap();

    site.assert_contained();
    assert!(outcome.is_ok() || contents(share) == before, "a stream that was refused changed the share");
    assert_eq!(guarded(), guarded_before);
    for (path, metadata) in walk(share) {
        assert!(!is_special(&metadata) && !is_set_id(&metadata), "{path:?}");
        assert!(!path.ends_with(".envrc") || path.iter().any(|name| name == "node_modules"), "{path:?}");
    }
    for (path, metadata) in walk(&kept) {
        assert!(metadata.is_dir() || metadata.is_file() && metadata.mode() & 0o7111 == 0, "{path:?}");
    }
    if let Some(journal) = fs::read_dir(store.join("undo")).unwrap().next() {
        Undo::open(share, &journal.unwrap().path()).unwrap().apply(&[], false, "undo").unwrap();
    }
    assert_eq!(contents(share), before);
});
