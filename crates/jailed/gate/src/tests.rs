//! Streams from honest and hostile guests, applied to real directories.

use std::path::{Path, PathBuf};
use std::process::Command;

use cofferdam_tree::Stamp;
use cofferdam_tree::changes::{Operation, Writer, read_change};
use cofferdam_workspace::tree::Tree;

use crate::replay::{Order, Refusal, Report, into_directory};

struct Scene {
    top: PathBuf,
    order: Order,
    _directory: tempfile::TempDir,
}

/// The gate sets the umask of the whole process.
pub(crate) fn sh(directory: &Path, script: &str) -> String {
    let ran = Command::new("sh")
        .current_dir(directory)
        .args(["-ec", &format!("umask 022; {script}")])
        .output()
        .unwrap();
    assert!(ran.status.success(), "{ran:?}");
    String::from_utf8_lossy(&ran.stdout).trim_end().into()
}

impl Scene {
    /// `host` is the share, and `canary` lies beside it.
    fn new(content: &str) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let top = directory.path().canonicalize().unwrap();
        sh(&top, &format!("echo canary > canary; mkdir host store; cd host; {content}"));
        let (host, mut order) =
            (top.join("host"), Order { kept: top.join("kept").into(), ..Order::default() });
        order.stamps.insert(host.clone().into(), Stamp::of(&rustix::fs::stat(&host).unwrap()));
        Tree::open(&host).unwrap().walk("".as_ref(), |above, name, stat| {
            order.stamps.insert(host.join(above).join(name).into(), Stamp::of(stat));
        });
        Self { top, order, _directory: directory }
    }

    /// Every file of the edited copy counts as changed, since none is the same inode.
    fn edited(&self, edits: &str) -> Vec<u8> {
        sh(&self.top, &format!("cp -a host old; cp -a host new; cd new; {edits}"));
        let mut stream = Vec::new();
        let mut writer = Writer::new(&mut stream);
        writer.compare(&self.top.join("host"), &self.top.join("old"), &self.top.join("new"), None).unwrap();
        writer.finish().unwrap();
        stream
    }

    fn forged(&self, changes: Vec<(&str, Operation)>) -> Vec<u8> {
        let mut stream = Vec::new();
        let mut writer = Writer::new(&mut stream);
        for (path, operation) in changes {
            writer.change(&self.top.join(path), operation).unwrap();
        }
        writer.finish().unwrap();
        stream
    }

    fn apply(&mut self, stream: Vec<u8>) -> std::io::Result<Report> {
        let report = into_directory(
            &self.top.join("host"),
            &self.top.join("store"),
            std::mem::take(&mut self.order),
            &stream,
        );
        assert_eq!(sh(&self.top, "cat canary; stat -c %a canary"), "canary\n644");
        report
    }
}

fn empty_file(mode: u32) -> Operation {
    Operation::File { mode, modified: (0, 0), size: 0 }
}

#[test]
fn applying_equals_editing_directly() {
    let mut scene =
        Scene::new("mkdir -p a/b d; echo 1 > a/b/f; echo 2 > g; ln g h; echo 3 > d/x; ln -s g l; echo 4 > t");
    let edits = r#"mv a z; rm -r d; echo file > d; rm t l; mkdir t; ln -s z l; chmod 700 z; printf '\0\377' > "$(printf '\377')"; chmod 755 g"#;
    let stream = scene.edited(edits);
    assert_eq!(scene.apply(stream).unwrap().refused, []);
    let listing = r"find . -printf '%p %y %m %l\n' -type f -exec cksum {} \; | sort";
    assert_eq!(sh(&scene.top.join("host"), listing), sh(&scene.top.join("new"), listing));
}

#[test]
fn an_edit_on_the_host_is_never_overwritten() {
    let mut scene = Scene::new("mkdir d; echo old | tee both gone free > d/f");
    let stream = scene.edited("echo guest | tee both made free > /dev/null; rm -r gone d");
    sh(&scene.top, "cd host; echo host-edit | tee both made gone d/new");
    let report = scene.apply(stream).unwrap();
    assert_eq!(
        report.refused,
        ["both", "d", "gone", "made"]
            .map(|name| (scene.top.join("host").join(name).into(), Refusal::Conflict))
    );
    assert_eq!(
        sh(&scene.top, "cd host; cat both made gone d/new | uniq; cat free ../kept$PWD/both"),
        "host-edit\nguest\nguest"
    );
}

#[test]
fn nothing_is_written_through_a_link() {
    let mut scene = Scene::new("ln -s .. old; ln -s ../canary file; ln ../canary hard");
    let stream = scene.forged(vec![
        ("host/new", Operation::Symlink("..".into())),
        ("host/new/canary", empty_file(0o777)),
        ("host/old/canary", Operation::Remove),
        ("host/file", Operation::Directory { mode: 0o777 }),
        ("host/file", empty_file(0o6755)),
        ("host/hard", empty_file(0o777)),
    ]);
    assert_eq!(scene.apply(stream).unwrap().refused_count, 2);
    assert_eq!(sh(&scene.top, "stat -c %a host/file"), "755");
}

#[test]
fn a_bad_stream_changes_nothing() {
    let huge = Operation::File { mode: 0, modified: (0, 0), size: u64::MAX };
    for (path, operation) in
        [("canary", Operation::Remove), ("host/../canary", Operation::Remove), ("host/huge", huge)]
    {
        let mut scene = Scene::new("");
        let stream = scene.forged(vec![("host/first", empty_file(0o644)), (path, operation)]);
        assert!(scene.apply(stream).is_err());
        assert_eq!(sh(&scene.top, "ls host; ls kept$PWD/host").trim(), "first");
    }
    let mut scene = Scene::new("");
    let whole = scene.edited("echo content > file");
    (0..whole.len()).for_each(|cut| assert!(scene.apply(whole[..cut].to_vec()).is_err()));
    assert_eq!(sh(&scene.top, "ls host"), "");
}

#[test]
fn a_pipe_is_reported_and_not_copied_back() {
    let mut scene = Scene::new("echo old > was-file");
    let stream = scene.edited("rm was-file; mkfifo new was-file");
    let mut rest = &stream[..];
    let changes = std::iter::from_fn(|| read_change(&mut rest).unwrap());
    assert_eq!(changes.filter(|(_, operation)| matches!(operation, Operation::Special)).count(), 2);
    assert_eq!(scene.apply(stream).unwrap().refused, []);
    assert_eq!(sh(&scene.top, "ls -A host"), "");
}

#[test]
fn a_tree_that_changes_while_it_is_read_gives_a_whole_stream() {
    /// Runs the workload once the first record has begun.
    struct Racing<'a>(Vec<u8>, &'a Path);

    impl std::io::Write for Racing<'_> {
        fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
            if self.0.is_empty() {
                sh(self.1, "cd new/d; printf x > a; rm b c; mkfifo c; cd ..; mv d e; ln -s .. d");
            }
            self.0.write(bytes)
        }

        fn flush(&mut self) -> std::io::Result<()> {
            Ok(())
        }
    }

    let mut scene = Scene::new("mkdir d");
    sh(&scene.top, "cp -a host old; cp -a host new; cd new/d; echo long | tee a b c canary");
    let mut stream = Racing(Vec::new(), &scene.top);
    let mut writer = Writer::new(&mut stream);
    writer.compare(&scene.top.join("host"), &scene.top.join("old"), &scene.top.join("new"), None).unwrap();
    writer.finish().unwrap();
    let stream = stream.0;
    assert_eq!(scene.apply(stream).unwrap().refused, []);
    assert_eq!(sh(&scene.top, "ls host/d; cat host/d/a"), "a\nx\0\0\0\0");
}
