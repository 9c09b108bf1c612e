//! A host's directory with a canary beside it, and a sandbox that edits its own view of it.

use std::io::{BufRead, BufReader, Cursor, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, SystemTime};

use cofferdam_tree::changes::Writer;
use cofferdam_tree::{Applied, Diff, Form, Hold, Request, Review, Scope, Source};

/// Names, types, modes, targets and content.
pub const LISTING: &str = r"find . -mindepth 1 -printf '%p %y %m %l\n' -type f -exec cksum {} + | sort";

pub fn sh(directory: &Path, script: &str) -> String {
    let mut command = Command::new("sh");
    command.current_dir(directory).env("LC_ALL", "C").env("GIT_CONFIG_GLOBAL", "/dev/null");
    let ran = command.args(["-ec", &format!("umask 022; {script}")]).output().unwrap();
    assert!(ran.status.success(), "{script}: {}", String::from_utf8_lossy(&ran.stderr));
    ran.stdout.trim_ascii_end().escape_ascii().to_string().replace(r"\n", "\n")
}

/// Whether this machine lets a test mount `what` in namespaces of its own.
pub fn can_mount(what: &str) -> bool {
    let directory = tempfile::tempdir().unwrap();
    let script = format!("mkdir host upper work view && mount {what} view");
    let ran = Command::new("unshare").current_dir(&directory).args(["-Urm", "sh", "-c", &script]).output();
    sh(directory.path(), "chmod -R u+rwx .");
    let can = ran.is_ok_and(|ran| ran.status.success());
    if !can {
        eprintln!("skipped: `unshare -Urm` cannot mount {what} here");
    }
    can
}

const OVERLAY: &str = "-t overlay overlay -o userxattr,lowerdir=host,upperdir=upper,workdir=work";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tier {
    Layer,
    Stream,
}

pub fn tiers() -> impl Iterator<Item = Tier> {
    can_mount(OVERLAY).then_some(Tier::Layer).into_iter().chain([Tier::Stream])
}

pub struct Scene {
    pub top: PathBuf,
    pub scope: Scope,
    /// A shell in the overlay, which stays mounted while changes are applied beneath it.
    overlay: Option<Child>,
    _directory: tempfile::TempDir,
}

impl Scene {
    pub fn new(tier: Tier, content: &str) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let top = directory.path().canonicalize().unwrap();
        sh(&top, &format!("mkdir host outside; echo canary > outside/canary; cd host; {content}"));
        let overlay = (tier == Tier::Layer).then(|| {
            let script = format!("mkdir upper work view && mount {OVERLAY} view && cd view && exec sh");
            let mut command = Command::new("unshare");
            command.current_dir(&top).args(["-Urm", "sh", "-c", &script]);
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap()
        });
        if tier == Tier::Stream {
            sh(&top, "cp -a host old; cp -a host view");
        }
        let since = SystemTime::now();
        // Change times come from a clock that may be a tick behind.
        std::thread::sleep(Duration::from_millis(12));
        let (protect, release, fixed) = Default::default();
        let scope = Scope { top: top.join("host"), since, protect, release, fixed, max_bytes: 64 << 20 };
        let mut scene = Self { top, scope, overlay, _directory: directory };
        scene.edit(":");
        scene
    }

    pub fn edit(&mut self, script: &str) {
        let Some(shell) = &mut self.overlay else { return drop(sh(&self.top.join("view"), script)) };
        writeln!(shell.stdin.as_mut().unwrap(), "(set -e; umask 022; {script}\n) >&2; echo $?").unwrap();
        let mut status = String::new();
        BufReader::new(shell.stdout.as_mut().unwrap()).read_line(&mut status).unwrap();
        assert_eq!(status, "0\n", "{script}");
    }

    pub fn host(&self, script: &str) -> String {
        sh(&self.scope.top, script)
    }

    pub fn stream(&self) -> Vec<u8> {
        let mut stream = Vec::new();
        let mut writer = Writer::new(&mut stream);
        writer.compare(&self.scope.top, &self.top.join("old"), &self.top.join("view"), None).unwrap();
        writer.finish().unwrap();
        stream
    }

    pub fn open(&self) -> Review {
        Review::open(&self.top.join("state"), self.scope.clone()).unwrap()
    }

    pub fn with<T>(&self, step: impl FnOnce(&mut Review, Source) -> T) -> T {
        let upper = self.top.join("upper");
        let source = if self.overlay.is_some() { Source::Layer(&upper) } else { streamed(self.stream()) };
        step(&mut self.open(), source)
    }

    pub fn pending(&self) -> usize {
        self.with(|review, source| review.pending(source)).unwrap()
    }

    pub fn diff(&self, names: &[&str]) -> Diff {
        self.diff_as(names, Form::Patch)
    }

    pub fn diff_as(&self, names: &[&str], form: Form) -> Diff {
        self.with(|review, source| review.diff(source, &Request { form, ..request(names) })).unwrap()
    }

    pub fn patch(&self, names: &[&str]) -> String {
        String::from_utf8_lossy(&written(&self.diff(names))).into()
    }

    pub fn apply(&self, names: &[&str]) -> Applied {
        self.with(|review, source| review.apply(source, &paths(names), false)).unwrap()
    }

    pub fn overwrite(&self, names: &[&str]) -> Applied {
        self.with(|review, source| review.apply(source, &paths(names), true)).unwrap()
    }
}

impl Drop for Scene {
    fn drop(&mut self) {
        if let Some(shell) = &mut self.overlay {
            shell.wait().unwrap();
        }
        if !std::thread::panicking() {
            assert_eq!(
                sh(&self.top, "ls -A outside; cat outside/canary; chmod -R u+rwx ."),
                "canary\ncanary"
            );
        }
    }
}

pub fn streamed(stream: Vec<u8>) -> Source<'static> {
    Source::Stream(Box::new(Cursor::new(stream)), tempfile::tempfile().ok())
}

pub fn paths(names: &[&str]) -> Vec<PathBuf> {
    names.iter().map(PathBuf::from).collect()
}

pub fn held(hold: Hold, names: &[&str]) -> Vec<(PathBuf, Hold)> {
    names.iter().map(|name| (name.into(), hold.clone())).collect()
}

pub fn request(names: &[&str]) -> Request {
    Request { paths: paths(names), ..Request::default() }
}

pub fn written(diff: &Diff) -> Vec<u8> {
    let mut patch = Vec::new();
    diff.write(&mut patch).unwrap();
    patch
}
