//! A real gate and a real guest's mirror, over two directories.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::thread::JoinHandle;

use cofferdam_mirror::guest::{Directory, FINISH, SETTLE, serve};
use cofferdam_mirror::{Begin, Item, Refusal, forged};
use cofferdam_workspace::tree::Tree;

use crate::mirror::{Order, into_directory};
use crate::replay::Report;
use crate::tests::sh;

/// Each path with its kind, mode, number of names and target, and each file's content.
const LISTING: &str = r"find . -mindepth 1 \( -type d -printf '%p %m\n' \) -o -printf '%p %y %m %n %l\n' -type f -exec cksum {} \; | sort";

struct Scene {
    top: PathBuf,
    _directory: tempfile::TempDir,
}

struct Session {
    requests: UnixStream,
    host: JoinHandle<(std::io::Result<bool>, Report)>,
    stream: UnixStream,
}

impl Scene {
    /// The share is `host/0`, with `canary` beside it, and the guest's copy is `guest/0`.
    fn new(content: &str) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let top = directory.path().canonicalize().unwrap();
        sh(
            &top,
            &format!(
                "mkdir -p host/0 store state; echo canary > canary; (cd host/0; {content}); cp -a host guest"
            ),
        );
        Self { top, _directory: directory }
    }

    fn host(&self, script: &str) -> String {
        sh(&self.top.join("host/0"), script)
    }

    fn guest(&self, script: &str) -> String {
        sh(&self.top.join("guest/0"), script)
    }

    fn kept(&self, script: &str) -> String {
        sh(&self.top, &format!("cd kept$PWD/host/0; {script}"))
    }

    fn start_gate(&self, begin: Begin, stream: UnixStream) -> JoinHandle<(std::io::Result<bool>, Report)> {
        let path = |name: &str| self.top.join(name).into_os_string();
        let (shares, hidden) = (vec![(path("host/0"), true)], vec![path("host/0/secret")]);
        let order = Order {
            tree: path("host"),
            shares,
            hidden,
            begin,
            state: path("state"),
            kept: path("kept"),
            disk_bytes: 1 << 30,
        };
        let store = self.top.join("store");
        std::thread::spawn(move || {
            // The gate has a working directory of its own.
            cofferdam_sys::process::unshare_directories().unwrap();
            into_directory(&store, order, stream.into())
        })
    }

    fn start(&self, begin: Begin) -> Session {
        let ((ours, theirs), (requests, asked)) = (UnixStream::pair().unwrap(), UnixStream::pair().unwrap());
        let owner = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
        let files = Directory::new(Tree::open(&self.top.join("guest")).unwrap(), owner);
        let stream = theirs.try_clone().unwrap();
        std::thread::spawn(move || serve(files, theirs.into(), asked, || Ok(())));
        let mut session = Session { requests, host: self.start_gate(begin, ours), stream };
        if begin != Begin::Recover {
            session.settle();
        }
        session
    }

    fn fresh(&self) -> Session {
        self.start(Begin::Fresh(i128::MAX))
    }

    /// Runs the two scripts while no mirror does, and then has the guest look at everything.
    fn cross(&self, on_host: &str, in_guest: &str) -> Report {
        self.fresh().kill();
        self.host(on_host);
        self.guest(&format!("sleep 0.03; {in_guest}"));
        let (ended, report) = self.start(Begin::Recover).finish();
        ended.unwrap();
        report
    }

    #[track_caller]
    fn assert_alike(&self, story: &str) {
        assert_eq!(self.host(LISTING), self.guest(LISTING), "{story}");
    }
}

impl Session {
    fn settle(&mut self) {
        self.requests.write_all(&[SETTLE]).unwrap();
        self.requests.read_exact(&mut [0]).unwrap();
    }

    fn finish(mut self) -> (std::io::Result<bool>, Report) {
        self.requests.write_all(&[FINISH]).unwrap();
        self.host.join().unwrap()
    }

    fn kill(self) {
        self.stream.shutdown(std::net::Shutdown::Both).unwrap();
        assert!(self.host.join().unwrap().0.is_err());
    }
}

fn random_edit(random: &mut fastrand::Rng, step: usize) -> String {
    let mut path =
        || (0..random.usize(1..=3)).map(|_| ["a", "b", "c"][random.usize(..3)]).collect::<Vec<_>>().join("/");
    let (one, other) = (path(), path());
    let edit = match random.usize(..12) {
        0 | 1 => format!("echo {step} > {one}"),
        2 => format!("echo {step} >> {one}"),
        3 | 4 => format!("mkdir -p {one}"),
        5 => format!("rm -r {one}"),
        6 | 7 => format!("mv -T {one} {other}"),
        8 => format!("test -f {one} && ln -fT {one} {other}"),
        9 => format!("ln -sfT nowhere/{step} {one}"),
        10 => format!("chmod {} {one}", ["700", "755", "750"][random.usize(..3)]),
        _ => format!("rm -r {one}; echo {step} > {one}"),
    };
    format!("({edit}) 2> /dev/null || :")
}

#[test]
fn edits_on_either_side_give_what_they_would_in_one_directory() {
    for seed in 0..12 {
        let (scene, mut random) = (Scene::new("mkdir a; echo old > a/b"), fastrand::Rng::with_seed(seed));
        sh(&scene.top, "cp -a host/0 control");
        let (mut session, mut story) = (scene.fresh(), format!("seed {seed}"));
        for turn in 0..12 {
            let script: Vec<_> =
                (0..random.usize(1..8)).map(|step| random_edit(&mut random, 10 * turn + step)).collect();
            let (script, side) = (script.join("\n"), ["host/0", "guest/0"][random.usize(..2)]);
            for place in [side, "control"] {
                sh(&scene.top.join(place), &script);
            }
            story += &format!("\n# {side}\n{script}");
            session.settle();
            scene.assert_alike(&story);
            assert_eq!(scene.host(LISTING), sh(&scene.top.join("control"), LISTING), "{story}");
            if turn % 5 == 4 {
                let (ended, report) = session.finish();
                assert_eq!((ended.unwrap(), report.refused), (true, Vec::new()), "{story}");
                session = scene.start(Begin::Resume);
            }
        }
    }
}

#[test]
fn edits_on_both_sides_at_once_come_to_agree() {
    for seed in 0..12 {
        let (scene, mut random) = (Scene::new("mkdir a; echo old > a/b"), fastrand::Rng::with_seed(seed));
        let (mut session, mut story) = (scene.fresh(), format!("seed {seed}"));
        for turn in 0..8 {
            let mut script = |side: usize| {
                (0..5)
                    .map(|step| random_edit(&mut random, 100 * turn + 10 * side + step))
                    .collect::<Vec<_>>()
                    .join("\n")
            };
            let both = format!("(cd host/0\n{}) & (cd guest/0\n{}); wait", script(0), script(1));
            sh(&scene.top, &both);
            story += &format!("\n{both}");
            session.settle();
            // Each side has made links of its own.
            let listing = LISTING.replace("%n", "");
            assert_eq!(scene.host(&listing), scene.guest(&listing), "{story}");
        }
        session.finish().0.unwrap();
    }
}

#[test]
fn an_edit_on_both_sides_keeps_both() {
    let scene = Scene::new("mkdir d e; echo old | tee both same gone left d/f > e/f");
    let report = scene.cross(
        "echo host | tee both made gone d/new; echo alike > same; rm -r left e",
        "echo guest | tee both made left e/f; echo alike > same; rm -r gone d",
    );
    let names: Vec<_> = report
        .refused
        .iter()
        .map(|(path, why)| (Path::new(path).file_name().unwrap().to_str().unwrap(), why))
        .collect();
    assert_eq!(
        names,
        [("both", &Refusal::Conflict), ("made", &Refusal::Conflict), ("f", &Refusal::Conflict)]
    );
    assert_eq!(scene.host("cat both made gone d/new left same"), "host\nhost\nhost\nhost\nguest\nalike");
    assert_eq!(scene.kept("cat both made e/f"), "guest\nguest\nguest");
}

#[test]
fn a_refreshed_index_gives_way_to_one_that_is_staged() {
    let make = || Scene::new("git init -q; echo 1 | tee a > b; git add a");
    let scene = make();
    assert_eq!(scene.cross("touch -d 2020-01-01 a; git status", "git add b").refused, []);
    assert_eq!(scene.host("git ls-files"), "a\nb");
    let scene = make();
    assert_eq!(scene.cross("git rm -qf a", "git add b").refused.len(), 1);
    assert_eq!(scene.host("git ls-files"), "");
}

#[test]
fn a_disk_that_lags_takes_nothing_back() {
    let scene = Scene::new("echo old | tee edited removed");
    let mut session = scene.fresh();
    // As a disk would be that had none of what follows.
    sh(&scene.top, "cp -a guest lagging; sleep 0.03");
    scene.guest("echo new | tee edited made; rm removed");
    session.settle();
    session.kill();
    sh(&scene.top, "rm -r guest; mv lagging guest");
    scene.start(Begin::Recover).finish().0.unwrap();
    assert_eq!(scene.host("ls; cat edited made"), "edited\nmade\nnew\nnew");
}

#[test]
fn holes_stay_holes_and_a_log_stays_the_same_file() {
    let scene = Scene::new("echo first > log; seq 99999 > dense");
    let (mut session, before) = (scene.fresh(), scene.host("stat -c %i log"));
    scene.guest("echo second >> log; truncate -s 1T huge; echo end >> huge; : > dense; truncate -s 1G dense");
    session.settle();
    assert_eq!(scene.host("stat -c %i log"), before);
    assert_eq!(
        scene.host("cat log; tail -c 4 huge; stat -c %s huge dense; du -s . | awk '{ print $1 < 100 }'"),
        "first\nsecond\nend\n1099511627780\n1073741824\n1"
    );
}

#[test]
fn a_guest_that_lies_reaches_nothing_outside_its_share() {
    let file = |name: &str| {
        (name.as_bytes().to_vec(), Item::File { mode: 0o6755, modified: 0, size: 4 }, b"mine".to_vec())
    };
    let link = (b"0/out".to_vec(), Item::Symlink(b"../..".to_vec()), Vec::new());
    for name in [
        "0/../../canary",
        "../canary",
        "1",
        "00/plain",
        "0//plain",
        "0/out/canary",
        "0/old/canary",
        "0/secret",
    ] {
        let (scene, (ours, theirs)) =
            (Scene::new("ln -s ../.. old; echo hush > secret"), UnixStream::pair().unwrap());
        let gate = scene.start_gate(Begin::Fresh(0), ours);
        let received = forged::play(theirs.into(), &[file("0/control"), link.clone(), file(name)]);
        let (ended, report) = gate.join().unwrap();
        assert!(ended.is_err() || !report.refused.is_empty(), "{name}");
        assert_eq!(
            scene.host("cat ../../canary secret control; stat -c :%a control"),
            "canary\nhush\nmine:755",
            "{name}"
        );
        assert!(
            received.iter().any(|(name, _)| name == b"0/old")
                && received.iter().all(|(name, _)| name != b"0/secret")
        );
    }
}
