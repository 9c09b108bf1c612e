//! Starting, signalling and collecting children.
//!
//! All of it happens on the event loop's thread, so a pid is never signalled after it has been collected.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::process::Command;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use cofferdam_sys::signal::{Signal, Signals};
use rustix::process::{
    Pid, WaitOptions, WaitStatus, geteuid, kill_process_group, test_kill_process_group, wait,
};
use tokio::sync::watch;

use crate::accounts::Account;
use crate::{lock, register};

#[derive(Default)]
pub(crate) struct Children(Mutex<HashMap<Pid, watch::Sender<Option<WaitStatus>>>>);

pub(crate) struct Child {
    pub pid: Pid,
    status: watch::Receiver<Option<WaitStatus>>,
}

impl Children {
    /// Starts `command` as `account`, in a session of its own that `terminal` controls.
    pub fn spawn(
        &self,
        mut command: Command,
        account: &Account,
        terminal: Option<OwnedFd>,
    ) -> io::Result<Child> {
        cofferdam_sys::process::start_as_session(&mut command, terminal);
        if geteuid().is_root() {
            cofferdam_sys::service::start_as_user(&mut command, account.uid, account.gid, account.groups());
        }
        let pid = Pid::from_child(&command.spawn()?);
        let (sender, status) = watch::channel(None);
        lock(&self.0).insert(pid, sender);
        Ok(Child { pid, status })
    }

    /// Collects children for as long as `signals`, which has SIGCHLD, can be watched.
    pub async fn reap(&self, signals: &Signals) -> io::Result<()> {
        let ready = register(signals.as_fd().try_clone_to_owned()?)?;
        loop {
            ready.readable().await?.clear_ready();
            while signals.take().is_some() {}
            while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
                if let Some(sender) = lock(&self.0).remove(&pid) {
                    sender.send_replace(Some(status));
                }
            }
        }
    }
}

impl Child {
    pub fn is_running(&self) -> bool {
        self.status.borrow().is_none()
    }

    pub async fn ended(&self) -> Option<WaitStatus> {
        *self.status.clone().wait_for(Option::is_some).await.ok()?
    }

    /// Sends SIGTERM to its group, and SIGKILL to what is left of that after the `grace`. A group's id is not reused
    /// while it has a member, even once the child is collected.
    pub async fn terminate(&self, grace: Duration) {
        self.signal(Signal::TERM);
        let deadline = Instant::now() + grace;
        while test_kill_process_group(self.pid).is_ok() {
            if Instant::now() >= deadline {
                let _ = kill_process_group(self.pid, Signal::KILL);
                return;
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }

    /// Signals the whole group, because the child is usually a shell.
    pub fn signal(&self, signal: Signal) {
        if self.is_running() {
            let _ = kill_process_group(self.pid, signal);
        }
    }
}
