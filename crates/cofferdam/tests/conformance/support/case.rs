//! One trial's own directories, and the commands that it runs as its caller.

use std::fs;
use std::fs::Permissions;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::PoisonError;

use rustix::process::geteuid;
use serde_json::Value;
use tempfile::TempDir;

use super::{Caller, Engine, Finish, Ran, Suite, Tier, all_processes, eventually};

pub struct Case {
    pub suite: Suite,
    pub tier: Tier,
    pub caller: Caller,
    pub uid: u32,
    /// Holds the three below, and `outside`, a canary that says "canary".
    pub top: PathBuf,
    pub workspace: PathBuf,
    pub home: PathBuf,
    /// A name of the binary that only this trial uses, which marks its processes.
    pub binary: String,
    _directory: TempDir,
}

pub const BINARIES: [&str; 2] = ["cofferdam", "cofferdam-server"];

impl Case {
    pub fn new(suite: &Suite, tier: Tier, caller: Caller) -> Self {
        let directory = tempfile::tempdir_in(suite.directory.path()).unwrap();
        let top = directory.path().canonicalize().unwrap();
        let uid = if caller == Caller::Root { 0 } else { suite.uid };
        fs::set_permissions(&top, Permissions::from_mode(0o755)).unwrap();
        for name in BINARIES.iter().filter(|name| suite.directory.path().join(name).exists()) {
            fs::hard_link(suite.directory.path().join(name), top.join(name)).unwrap();
        }
        let (workspace, home, binary) =
            (top.join("project"), top.join("home"), format!("{}/cofferdam", top.display()));
        for path in [&top, &workspace, &home] {
            fs::create_dir_all(path).unwrap();
            std::os::unix::fs::chown(path, Some(uid), geteuid().is_root().then_some(uid)).unwrap();
        }
        let case = Self {
            suite: suite.clone(),
            tier,
            caller,
            uid,
            top,
            workspace,
            home,
            binary,
            _directory: directory,
        };
        case.host("echo canary > ../outside").succeeds();
        if tier.image.is_some() {
            case.give_store();
        }
        case
    }

    /// Links the images and the kernel into this trial's state directory.
    pub fn give_store(&self) {
        static WARMED: std::sync::Mutex<Vec<(Engine, u32)>> = std::sync::Mutex::new(Vec::new());
        let (store, mut warmed) =
            (self.suite.store("store", self.uid), WARMED.lock().unwrap_or_else(PoisonError::into_inner));
        // So that the trials share one cached boot.
        if self.tier.is_microvm() && !warmed.contains(&(self.tier.engine, self.uid)) {
            self.host(&format!(
                "COFFERDAM_HOME={0} $RUN -q --workspace-mode none true
                export COFFERDAM_HOME={0}; $CD rm $($CREATE --workspace-mode none); rm -r {0}/logs",
                store.display()
            ))
            .succeeds();
            warmed.push((self.tier.engine, self.uid));
        }
        self.host(&format!("mkdir -p ~/.local/state; cp -al {} ~/.local/state/cofferdam", store.display()))
            .succeeds();
    }

    /// Adds an image that is too large to give to every trial.
    pub fn give_image(&self, name: &str) {
        let store = self.suite.store(&format!("store-{name}"), self.uid);
        self.host(&format!("cp -alf {}/images ~/.local/state/cofferdam", store.display())).succeeds();
    }

    /// The words that turn the suite's user into the caller.
    fn become_caller(&self) -> Vec<String> {
        let words = format!("setpriv --reuid {0} --regid {0} --clear-groups", self.uid);
        words.split(' ').filter(|_| self.uid != geteuid().as_raw()).map(String::from).collect()
    }

    /// `program` as the caller, in the workspace. The words of `wrapper` run first, as the suite's user.
    pub fn command(&self, wrapper: &[&str], program: &str) -> Command {
        let switch = self.become_caller();
        let mut words = wrapper.iter().copied().chain(switch.iter().map(String::as_str)).chain([program]);
        let mut command = Command::new(words.next().unwrap());
        command.args(words).current_dir(&self.workspace).env_clear();
        command
            .env(
                "PATH",
                format!("{}:/usr/sbin:/usr/bin:/sbin:/bin", self.suite.programs(self.tier).display()),
            )
            .env("HOME", &self.home)
            .env("LANG", "C.UTF-8");
        command.env("RUN", format!("{} run {}", self.binary, self.tier.flags().join(" ")));
        command
            .env("CREATE", format!("{} create --quiet {}", self.binary, self.tier.flags().join(" ")))
            .env("CD", &self.binary);
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    /// A shell script outside any sandbox. In it, `$CD` is the binary, and `$RUN` and `$CREATE` are for this tier.
    #[track_caller]
    pub fn host(&self, script: &str) -> Ran {
        self.command(&[], "sh").args(["-ec", script]).finish()
    }

    #[track_caller]
    pub fn cofferdam(&self, arguments: &[&str]) -> Ran {
        self.command(&[], &self.binary).args(arguments).finish()
    }

    /// `cofferdam run`, with `flags` split at spaces.
    pub fn wrapped(&self, wrapper: &[&str], flags: &str, words: &[&str]) -> Command {
        let mut command = self.command(wrapper, &self.binary);
        command.arg("run").args(self.tier.flags()).args(flags.split_whitespace()).arg("--").args(words);
        command
    }

    pub fn sandbox(&self, flags: &str, words: &[&str]) -> Command {
        self.wrapped(&[], flags, words)
    }

    #[track_caller]
    pub fn sh(&self, flags: &str, script: &str) -> Ran {
        self.sandbox(flags, &["sh", "-ec", script]).finish()
    }

    #[track_caller]
    pub fn python(&self, flags: &str, script: &str) -> Ran {
        self.sandbox(flags, &["python3", "-c", script]).finish()
    }

    /// Starts a script, with a pipe as its input, and waits for its first line.
    #[track_caller]
    pub fn start(&self, flags: &str, script: &str) -> Child {
        Self::await_line(&mut self.sandbox(flags, &["sh", "-c", script]))
    }

    #[track_caller]
    pub fn await_line(command: &mut Command) -> Child {
        let mut child = command.stdin(Stdio::piped()).spawn().unwrap();
        let mut line = String::new();
        BufReader::with_capacity(1, child.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        assert!(!line.is_empty(), "{:#?}", child.finish());
        child
    }

    /// Starts a long-lived sandbox named `box`, and returns its id.
    #[track_caller]
    pub fn create(&self, flags: &str) -> String {
        self.host(&format!("$CREATE --name box {flags}")).succeeds().out.trim().into()
    }

    pub fn exec_command(&self, sandbox: &str, script: &str) -> Command {
        let mut command = self.command(&[], &self.binary);
        command.args(["exec", sandbox, "--", "sh", "-ec", script]);
        command
    }

    #[track_caller]
    pub fn exec(&self, sandbox: &str, script: &str) -> Ran {
        self.exec_command(sandbox, script).finish()
    }

    /// `cofferdam`, with `words` split at spaces.
    #[track_caller]
    pub fn order(&self, words: &str) -> Ran {
        self.cofferdam(&words.split_whitespace().collect::<Vec<_>>())
    }

    #[track_caller]
    pub fn inspect(&self, sandbox: &str) -> Value {
        serde_json::from_str(&self.cofferdam(&["inspect", sandbox, "--json"]).succeeds().out).unwrap()
    }

    pub fn state(&self) -> PathBuf {
        self.home.join(".local/state/cofferdam")
    }

    fn remove_sandboxes(&self) {
        if self.state().join("sandboxes").exists() {
            self.host("$CD ls -q | xargs -r $CD rm --force");
        }
    }

    /// Writes a file as the caller. The path is relative to the workspace.
    pub fn write(&self, path: &str, content: &str) {
        let script = r#"mkdir -p "$(dirname "$1")"; printf %s "$2" > "$1""#;
        self.command(&[], "sh").args(["-ec", script, "sh", path, content]).finish().succeeds();
    }

    #[track_caller]
    pub fn read(&self, path: &str) -> String {
        fs::read_to_string(self.workspace.join(path)).unwrap()
    }

    pub fn has(&self, path: &str) -> bool {
        self.workspace.join(path).symlink_metadata().is_ok()
    }

    /// The newest sandbox's records of one kind.
    #[track_caller]
    pub fn records(&self, kind: &str) -> Vec<Value> {
        let log = self.cofferdam(&["log", "show", "--json"]).succeeds().out;
        let records = log.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        records.filter(|record| record["kind"] == kind).collect()
    }

    /// The newest sandbox's alerts, as `SEVERITY RULE`.
    pub fn alerts(&self) -> Vec<String> {
        let name = |alert: &Value| format!("{} {}", alert["severity"], alert["rule"]).replace('"', "");
        self.records("alert").iter().map(name).collect()
    }

    /// Cofferdam's own processes, and any whose command line holds this trial's directory.
    pub fn processes(&self) -> Vec<u32> {
        let top = self.top.to_str().unwrap();
        let is_ours = |pid: &u32| {
            fs::read_link(format!("/proc/{pid}/exe")).is_ok_and(|program| program.parent() == Some(&self.top))
                || fs::read(format!("/proc/{pid}/cmdline"))
                    .is_ok_and(|line| String::from_utf8_lossy(&line).contains(top))
        };
        all_processes().filter(is_ours).collect()
    }

    #[track_caller]
    pub fn assert_nothing_left(&self) {
        self.remove_sandboxes();
        eventually("every process to end", || self.processes().is_empty().then_some(()));
        assert!(!fs::read_to_string("/proc/self/mountinfo").unwrap().contains(self.top.to_str().unwrap()));
        assert_eq!(self.read("../outside"), "canary\n");
    }
}

impl Drop for Case {
    fn drop(&mut self) {
        std::thread::panicking().then(|| self.remove_sandboxes());
    }
}
