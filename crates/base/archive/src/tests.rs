use std::fs;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::process::Command;

use super::*;

fn sh(directory: &Path, script: &str) -> String {
    let ran = Command::new("sh").args(["-ec", script]).current_dir(directory).output().unwrap();
    assert!(ran.status.success(), "{ran:?}");
    String::from_utf8_lossy(&ran.stdout).into()
}

fn pack(top: &Path, fidelity: Fidelity) -> Vec<u8> {
    let mut bytes = Vec::new();
    Packer::write(&mut bytes, fidelity, |packer| packer.add(File::open(top)?, "a".as_ref(), "a".as_ref()))
        .unwrap();
    bytes
}

fn into(top: &Path, unpacker: Unpacker<&[u8]>) -> io::Result<Vec<PathBuf>> {
    unpacker.run(|_| Ok((File::open(top)?.into(), "b".into())))
}

#[test]
fn an_exact_copy_keeps_links_holes_modes_and_times() {
    let top = tempfile::tempdir().unwrap();
    sh(
        top.path(),
        "mkdir -p a/d; cd a; echo x > d/f; ln d/f g; ln -s /etc l; mkfifo p; chmod 4751 g; chmod 500 d
        truncate -s 1G s; echo end >> s; touch -d 2001-01-01 $(printf '\\377')",
    );
    let bytes = pack(top.path(), Fidelity::Exact);
    assert!(bytes.len() < 1 << 20);
    into(top.path(), Unpacker::new(&bytes, Fidelity::Exact, 1 << 20)).unwrap();
    let list = |name| {
        sh(&top.path().join(name), "find . -printf '%p %y %m %n %T@ %l\\n' | sort; tail -c 4 s; chmod 700 d")
    };
    assert_eq!(list("a"), list("b"));
    assert_eq!(top.path().join("b/s").metadata().unwrap().size(), (1 << 30) + 4);
}

#[test]
fn a_plain_copy_skips_what_could_harm() {
    let top = tempfile::tempdir().unwrap();
    sh(
        top.path(),
        "mkdir -p a/d; cd a; touch f; chmod 4755 f; mkfifo p; ln -s ../f d/in; ln -s .. d/up
        ln -s ../x out; ln -s /etc root; ln -s d/up/.. chain",
    );
    let bytes = pack(top.path(), Fidelity::Content);
    let mut skipped =
        into(top.path(), Unpacker::new(&bytes[..], Fidelity::Content, 1 << 20).keeping_links_within())
            .unwrap();
    skipped.sort();
    assert_eq!(skipped, ["a/chain", "a/out", "a/p", "a/root"].map(PathBuf::from));
    assert_eq!(sh(top.path(), "stat -Lc %a b/d/in"), "755\n");
}

#[test]
fn nothing_is_written_through_a_link_that_was_there() {
    let top = tempfile::tempdir().unwrap();
    sh(
        top.path(),
        "mkdir -p a/d b out; echo new | tee a/d/canary > a/f; echo canary > out/canary; ln -s ../out b/d; ln -s ../out/canary b/f",
    );
    let bytes = pack(top.path(), Fidelity::Content);
    let unpack = || into(top.path(), Unpacker::new(&bytes, Fidelity::Content, 1 << 20));
    assert!(unpack().unwrap_err().to_string().starts_with("a/d: "));
    sh(top.path(), "rm b/d");
    unpack().unwrap();
    assert_eq!(sh(top.path(), "cat out/canary b/f b/d/canary"), "canary\nnew\nnew\n");
}

#[test]
fn a_hostile_stream_stays_in_its_place_and_within_its_limit() {
    let top = tempfile::tempdir().unwrap();
    let attributes = || Attributes { mode: 0o755, uid: 0, gid: 0, modified: (0, 0), extended: Vec::new() };
    for (name, is_fine) in
        [("x", true), ("../x", false), ("..", false), ("/x", false), ("", false), ("x/", false)]
    {
        let mut bytes = MAGIC.to_vec();
        let entries = ["a", name].map(|name| Record::Entry(name.into(), Kind::Directory, attributes()));
        for record in entries.into_iter().chain([Record::Close, Record::Close, Record::End]) {
            record.write(&mut bytes).unwrap();
        }
        assert_eq!(
            into(top.path(), Unpacker::new(&bytes, Fidelity::Content, 1 << 20)).is_ok(),
            is_fine,
            "{name}"
        );
    }
    sh(top.path(), "head -c 100000 /dev/urandom > a; rm -r b; echo old > b");
    let bytes = pack(top.path(), Fidelity::Content);
    assert!(
        into(top.path(), Unpacker::new(&bytes, Fidelity::Content, 50_000))
            .unwrap_err()
            .to_string()
            .contains("limit")
    );
    for length in (0..bytes.len()).step_by(997) {
        assert!(into(top.path(), Unpacker::new(&bytes[..length], Fidelity::Content, 1 << 20)).is_err());
    }
    assert_eq!(
        (sh(top.path(), "ls -A"), fs::read(top.path().join("b")).unwrap()),
        ("a\nb\n".into(), b"old\n".into())
    );
}
