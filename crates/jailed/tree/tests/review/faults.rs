//! Bad streams, swapped directories, damaged state, runs that were cut short, and full disks.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Command;

use cofferdam_tree::changes::{Operation, Writer};
use cofferdam_tree::{Hold, Review, Scope};

use cofferdam_tree::{Form, Request};

use crate::scene::{LISTING, Scene, Tier, can_mount, held, paths, sh, streamed, tiers};

fn forged(scene: &Scene, changes: Vec<(&str, Operation)>) -> Vec<u8> {
    let mut stream = Vec::new();
    let mut writer = Writer::new(&mut stream);
    changes
        .into_iter()
        .for_each(|(path, operation)| writer.change(&scene.top.join(path), operation).unwrap());
    writer.finish().unwrap();
    stream
}

fn file(size: u64) -> Operation {
    Operation::File { mode: 0o644, modified: (0, 0), size }
}

#[test]
fn a_bad_stream_changes_nothing() {
    let mut scene = Scene::new(Tier::Stream, ":");
    scene.edit("echo content > file");
    let whole = scene.stream();
    let bad = [
        ("host/../outside/canary", Operation::Remove),
        ("host/huge", file(u64::MAX)),
        ("host/short", file(1000)),
        ("host/link", Operation::Symlink("a\0b".into())),
    ];
    let bad = bad.map(|change| forged(&scene, vec![("host/first", file(0)), change]));
    for stream in (0..whole.len()).map(|cut| whole[..cut].to_vec()).chain(bad) {
        assert!(scene.open().apply(streamed(stream), &[], false).is_err());
    }
    assert_eq!(sh(&scene.top, "find host state/blobs -mindepth 1"), "");
    assert_eq!(scene.apply(&[]).applied, paths(&["file"]));
}

#[test]
fn a_damaged_stream_never_panics() {
    let mut scene = Scene::new(Tier::Stream, "mkdir d; touch d/gone");
    scene.edit("rm d/gone; mkdir e; echo content > e/file; ln -s e link");
    let (whole, mut random) = (scene.stream(), fastrand::Rng::with_seed(1));
    for _ in 0..200 {
        let mut stream = whole.clone();
        stream[random.usize(..whole.len())] = random.u8(..);
        for form in [Form::Patch, Form::Stat] {
            let diff = scene.open().diff(streamed(stream.clone()), &Request { form, ..Request::default() });
            diff.iter().for_each(|diff| diff.write(&mut Vec::new()).unwrap());
        }
    }
}

#[test]
fn a_stream_reaches_nothing_outside() {
    let scene =
        Scene::new(Tier::Stream, "ln -s ../outside old; ln -s ../outside other; ln ../outside/canary hard");
    let deep = format!("host/{}", "d/".repeat(200));
    let stream = forged(
        &scene,
        vec![
            ("outside/canary", Operation::Remove),
            ("host", Operation::Remove),
            ("host/new", Operation::Symlink("../outside".into())),
            ("host/new/canary", file(0)),
            ("host/old/canary", Operation::Remove),
            ("host/other/canary", file(0)),
            ("host/hard", file(0)),
            (&deep, file(0)),
        ],
    );
    let applied = scene.open().apply(streamed(stream), &[], false).unwrap();
    assert_eq!(applied.applied, paths(&["hard", "other", "other/canary"]));
    assert!(matches!(applied.held[..], [(_, Hold::Unreadable), (_, Hold::LeavesTree)]));
}

#[test]
fn a_directory_swapped_for_a_link_is_not_written_through() {
    for tier in tiers() {
        let mut scene = Scene::new(tier, "mkdir d; echo old > d/canary");
        scene.edit("rm d/canary; touch d/new");
        scene.diff(&[]);
        scene.host("rm -r d; ln -s ../outside d");
        assert_eq!(scene.overwrite(&["d"]).held, held(Hold::Conflict, &["d/new"]));
    }
}

#[test]
fn content_is_bounded_before_it_is_read() {
    for tier in tiers() {
        let mut scene = Scene::new(tier, ":");
        scene.edit("truncate -s 600 a b");
        scene.scope.max_bytes = 1199;
        // A stream cannot be skipped through, so it fails whole.
        match scene.with(|review, source| review.diff(source, &Request::default())) {
            Ok(diff) => assert_eq!(
                diff.changes
                    .iter()
                    .filter(|change| change.held == Some(cofferdam_tree::Hold::TooLarge))
                    .count(),
                1
            ),
            Err(error) => assert!(error.to_string().contains("limit of 1199 bytes"), "{error}"),
        }
        scene.scope.max_bytes = 1200;
        scene.diff(&[]);
        assert_eq!(scene.apply(&[]).applied.len(), 2);
    }
}

#[test]
fn state_that_is_newer_or_corrupt_is_refused() {
    for name in ["ledger.json", "manifest.json"] {
        let scene = Scene::new(Tier::Stream, ":");
        scene.open();
        for (content, cause) in [(r#"{"version":2}"#, "version 2"), (r#"{"version":1,"st"#, "corrupt")] {
            std::fs::write(scene.top.join("state").join(name), content).unwrap();
            let error =
                Review::open(&scene.top.join("state"), scene.scope.clone()).err().unwrap().to_string();
            assert!(error.contains(name) && error.contains(cause), "{error}");
        }
    }
}

#[test]
fn a_scope_survives_json() {
    let odd = Path::new(OsStr::from_bytes(b"/\xff%41\n"));
    let scope =
        Scope { top: odd.into(), fixed: vec![odd.into()], ..Scene::new(Tier::Stream, ":").scope.clone() };
    let read: Scope = serde_json::from_str(&serde_json::to_string(&scope).unwrap()).unwrap();
    assert_eq!((read.top, read.fixed, read.since), (scope.top, scope.fixed, scope.since));
}

/// Runs a test of this module again, alone, at the end of `script`. Returns whether it passed.
fn again(test: &str, wrapper: &[&str], script: &str, directory: &Path) -> bool {
    let script = format!("{script}; exec \"$0\" --exact faults::{test} --nocapture");
    let mut command = Command::new("env");
    command.args(wrapper).args(["sh", "-ec", &script]).arg(std::env::current_exe().unwrap());
    let ran = command.env(INNER, directory).current_dir(directory).output().unwrap();
    eprintln!("{}", String::from_utf8_lossy(&ran.stderr));
    ran.status.success()
}

const INNER: &str = "COFFERDAM_REVIEW_INNER";

#[test]
fn an_apply_that_is_killed_can_be_run_again() {
    if std::env::var_os(INNER).is_some() {
        let scope = serde_json::from_slice(&std::fs::read("scope").unwrap()).unwrap();
        let source = streamed(std::fs::read("stream").unwrap());
        Review::open(Path::new("state"), scope).unwrap().apply(source, &[], false).unwrap();
        return;
    }
    let mut scene = Scene::new(Tier::Stream, "mkdir d; echo old | tee a d/big gone > z");
    scene.edit("echo new | tee a > z; seq 100000 > d/big; rm gone; chmod 700 d");
    scene.diff(&[]);
    std::fs::write(scene.top.join("scope"), serde_json::to_vec(&scene.scope).unwrap()).unwrap();
    std::fs::write(scene.top.join("stream"), scene.stream()).unwrap();
    // The kernel kills it in the middle of the big file, while the first still waits beside its place.
    assert!(!again(
        "an_apply_that_is_killed_can_be_run_again",
        &[],
        "ulimit -c 0; ulimit -f 100",
        &scene.top
    ));
    assert_eq!(scene.host("cat a d/big gone z; ls -A d | wc -l"), "old\nold\nold\nold\n2");
    assert_eq!(scene.apply(&[]).applied, paths(&["a", "d/big", "gone", "z"]));
    assert_eq!(scene.host(LISTING), sh(&scene.top.join("view"), LISTING));
}

#[test]
fn only_a_full_workspace_stops_an_apply_and_it_leaves_files_whole() {
    const TMPFS: &str = "-t tmpfs -o size=256k tmpfs";
    let Some(small) = std::env::var_os(INNER).map(|inner| Path::new(&inner).join("small")) else {
        let (test, directory) =
            ("only_a_full_workspace_stops_an_apply_and_it_leaves_files_whole", tempfile::tempdir().unwrap());
        let script = format!("mkdir small; mount {TMPFS} small");
        assert!(!can_mount(TMPFS) || again(test, &["unshare", "-Urm"], &script, directory.path()));
        return;
    };
    for full in ["host", "state"] {
        let mut scene = Scene::new(Tier::Stream, "echo old | tee big > gone");
        scene.edit("seq 20000 > big; rm gone");
        let mount = format!("mkdir -p state; cp -a {full} {0}/x; mount --bind {0}/x {full}", small.display());
        sh(&scene.top, &mount);
        scene.scope.since = std::time::SystemTime::now();
        sh(&small, "head -c 200k /dev/zero > filler");
        if full == "host" {
            let error = scene.with(|review, source| review.apply(source, &[], false)).unwrap_err();
            assert!(
                error.kind() == std::io::ErrorKind::StorageFull && error.to_string().contains("big"),
                "{error}"
            );
            assert_eq!(scene.host("ls -A; cat big"), "big\ngone\nold");
            sh(&small, "rm filler");
        }
        assert_eq!(scene.apply(&[]).applied, paths(&["big", "gone"]));
        sh(&scene.top, &format!("umount {full}; rm -r {}/x", small.display()));
    }
}
