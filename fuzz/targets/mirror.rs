//! A microVM's stream, or a script of its claims, before a gate whose share has links out of it and protected paths.

#![no_main]

use std::fs;
use std::io::{Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;

use cofferdam_fuzz::{Line, Site, is_set_id, is_special, script, snapshot, walk};
use cofferdam_gate::mirror::{Order, into_directory};
use cofferdam_mirror::forged::{Claim, play};
use cofferdam_mirror::{Begin, Item};

fn claim(Line { kind, mode, path, text }: Line<'_>) -> Claim {
    let item = match kind {
        b'd' => Item::Directory { mode },
        b'f' => Item::File { mode, modified: 0, size: text.len() as u64 },
        b'l' => Item::Symlink(text.into()),
        _ => Item::Absent,
    };
    ([b"0/", path.as_bytes()].concat(), item, text.into())
}

/// Returns all that the host has sent.
fn guest(mut stream: UnixStream, input: &[u8]) -> Vec<u8> {
    if let Some(lines) = script(input) {
        let received = play(stream.into(), &lines.take(20).map(claim).collect::<Vec<_>>());
        return received.into_iter().flat_map(|(_, content)| content).collect();
    }
    let mut received = Vec::new();
    let _ = stream.write_all(input).and_then(|()| stream.shutdown(std::net::Shutdown::Write));
    let _ = stream.read_to_end(&mut received);
    received
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    // As in a real gate, a stream that has closed is only an error.
    cofferdam_sys::signal::block(&[cofferdam_sys::signal::Signal::PIPE]).unwrap();
    let site = Site::fresh();
    site.add_links();
    let (share, own) = (site.inside.join("0"), |name: &str| site.top.join("kept").join(name));
    let [protected, hidden] = [".vscode", "hidden"].map(|name| share.join(name));
    [&protected, &own("store"), &own("state"), &share.join("directory")]
        .into_iter()
        .try_for_each(fs::create_dir_all)
        .unwrap();
    for file in [&protected.join("tasks.json"), &share.join("file"), &share.join("directory/file")] {
        fs::write(file, "old").unwrap();
    }
    fs::write(&hidden, "not for the guest").unwrap();
    std::os::unix::fs::symlink("../..", share.join("out")).unwrap();
    let guarded = || {
        [&protected, &hidden].map(|path| {
            snapshot(path).into_iter().map(|(path, (.., content))| (path, content)).collect::<Vec<_>>()
        })
    };
    let before = guarded();
    let order = Order {
        tree: site.inside.clone().into(),
        shares: vec![(share.clone().into(), true)],
        hidden: vec![hidden.clone().into()],
        begin: Begin::Fresh(0),
        state: own("state").into(),
        kept: own("files").into(),
        disk_bytes: 1 << 20,
    };

    // The gate changes the working directory, in which the fuzzer finds its corpus.
    let (directory, (ours, theirs)) = (std::env::current_dir().unwrap(), UnixStream::pair().unwrap());
    let received = std::thread::scope(|scope| {
        let guest = scope.spawn(|| guest(theirs, input));
        let _ = into_directory(&own("store"), order, ours.into());
        guest.join().unwrap()
    });
    std::env::set_current_dir(directory).unwrap();

    site.assert_contained();
    assert_eq!(guarded(), before);
    assert!(!received.windows(17).any(|part| part == b"not for the guest"));
    for (path, metadata) in walk(&share) {
        assert!(!is_special(&metadata) && !is_set_id(&metadata), "{path:?}");
        assert!(!path.ends_with(".envrc") || path.iter().any(|name| name == "node_modules"), "{path:?}");
    }
    for (path, metadata) in walk(&own("files")) {
        assert!(metadata.is_dir() || metadata.is_file() && metadata.mode() & 0o7111 == 0, "{path:?}");
    }
});
