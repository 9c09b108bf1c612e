//! A finished command, and assertions on it.

use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command};
use std::sync::mpsc;

use rustix::process::Signal;

use super::{PATIENCE, kill};

#[derive(Debug)]
pub struct Ran {
    /// Negative after a signal.
    pub status: i32,
    pub out: String,
    pub err: String,
}

pub trait Finish {
    fn finish(self) -> Ran;
}

impl Finish for Child {
    #[track_caller]
    fn finish(self) -> Ran {
        let (pid, (sender, receiver)) = (self.id(), mpsc::channel());
        std::thread::spawn(move || sender.send(self.wait_with_output().unwrap()));
        let Ok(output) = receiver.recv_timeout(PATIENCE) else {
            let tree = Command::new("ps")
                .args(["-eo", "pid,etimes,pcpu,stat,wchan:16,args", "--forest", "--cols", "160"])
                .output();
            kill(pid, Signal::KILL);
            panic!(
                "the command {pid} hung, among these:\n{}",
                tree.map(|tree| String::from_utf8_lossy(&tree.stdout).into_owned()).unwrap_or_default()
            );
        };
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        let status = output.status.code().unwrap_or_else(|| -output.status.signal().unwrap());
        Ran {
            status,
            out: text(&output.stdout),
            err: text(&output.stderr)
                .split_inclusive('\n')
                .filter(|line| !line.contains("--emulate: "))
                .collect(),
        }
    }
}

impl Finish for &mut Command {
    #[track_caller]
    fn finish(self) -> Ran {
        self.spawn().unwrap().finish()
    }
}

impl Ran {
    #[track_caller]
    pub fn exits(self, status: i32) -> Self {
        assert_eq!(self.status, status, "{self:#?}");
        self
    }

    #[track_caller]
    pub fn succeeds(self) -> Self {
        self.exits(0)
    }

    /// The command ran, and failed by itself.
    #[track_caller]
    pub fn fails(self) -> Self {
        assert!(self.status > 0 && !(122..=127).contains(&self.status), "{self:#?}");
        self
    }

    #[track_caller]
    pub fn prints(self, text: &str) -> Self {
        assert_eq!((self.status, self.out.trim_end()), (0, text), "{self:#?}");
        self
    }

    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(self.err.contains(text), "expected {text:?} in {self:#?}");
        self
    }

    #[track_caller]
    pub fn never_says(self, text: &str) -> Self {
        assert!(!self.err.contains(text), "did not expect {text:?} in {self:#?}");
        self
    }
}
