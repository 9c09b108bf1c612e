//! The supervisor's own view of a workload's attempts. A guest's kernel sees its own, and sends them as events.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use cofferdam_jail::{Debugging, Jail, Listener, Waiting};
use cofferdam_policy::{Action, AlertRule, Trigger};
use cofferdam_sys::lease;
use cofferdam_wire::init::Call;
use cofferdam_wire::{Failure, Result, Step};
use serde::Serialize;

use super::AuditFeed;

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Attempt {
    Call(Call),
    Decoy(String),
    File { path: String, access: String },
}

/// Which sorts of attempt can be seen in one sandbox.
#[derive(Clone, Copy, Serialize)]
pub(crate) struct Coverage {
    pub syscalls: bool,
    pub decoys: bool,
    pub file_denials: bool,
    /// Whether every refusal of a process or thread is counted.
    #[serde(skip)]
    pub pids: bool,
    #[serde(skip)]
    pub debugging: Debugging,
    #[serde(skip)]
    pub is_nested: bool,
}

impl Coverage {
    /// What cannot be seen although the policy counts on it, and why.
    fn gap(self, rule: &AlertRule, wants_decoys: bool) -> Option<&'static str> {
        match rule.on {
            Trigger::Decoy => (wants_decoys && !self.decoys).then_some(
                "the decoys cannot be watched, as fs.leases-enable is 0 or all their places are shared",
            ),
            Trigger::File => (!self.file_denials).then_some(
                "file denials cannot be seen without root, Linux 6.15 and the kernel's audit feed",
            ),
            on if on.is_about_calls() && self.is_nested => {
                Some("system calls are not filtered with --nested")
            }
            on if on.is_about_calls() && self.debugging == Debugging::ExceptCalls => {
                Some("refused system calls cannot be seen on gVisor with --debugger")
            }
            on => (on.is_about_calls() && !self.syscalls)
                .then_some("refused system calls cannot be seen, as something else listens to seccomp"),
        }
    }

    /// Refuses rules that should stop a sandbox and never could. Returns what a rule that only logs will miss.
    pub fn check(self, rules: &[AlertRule], wants_decoys: bool) -> Result<Option<&'static str>> {
        let gaps = || rules.iter().filter_map(|rule| Some((rule, self.gap(rule, wants_decoys)?)));
        match gaps().find(|(rule, _)| rule.action != Action::Log) {
            Some((AlertRule { name, action, .. }, cause)) => {
                Err(Failure::new(format_args!("{action} on the alert `{name}`"), cause).remedy(format!(
                    "set `watch.rules.{name}.action = \"log\"` in a policy, or see docs/alerts.md"
                )))
            }
            None => Ok(gaps().find(|(rule, _)| rule.on != Trigger::File).map(|(_, cause)| cause)),
        }
    }
}

pub(crate) struct Sensors {
    calls: Option<Listener>,
    decoys: Vec<(String, OwnedFd)>,
    feed: Option<(AuditFeed, i32)>,
    /// These keep the workload waiting until [`Sensors::release`].
    waiting_call: Option<Waiting>,
    waiting_opens: Vec<OwnedFd>,
}

impl Sensors {
    /// SIGIO must be blocked. It then comes when a decoy is opened.
    pub fn take_from(jail: &mut Jail, decoys: &[String], feed: Option<AuditFeed>) -> Result<Self> {
        let cofferdam_jail::Sensors { calls, decoys: leases } = std::mem::take(&mut jail.sensors);
        leases.iter().try_for_each(|file| lease::adopt(file.as_fd())).step("watch the decoys")?;
        Ok(Self {
            calls,
            decoys: decoys.iter().cloned().zip(leases).collect(),
            feed: feed.map(|feed| (feed, jail.layers().pid)),
            waiting_call: None,
            waiting_opens: Vec::new(),
        })
    }

    /// For a jail that replaces another.
    pub fn take_feed_from(&mut self, old: &mut Self, jail: &Jail) {
        self.feed = old.feed.take().map(|(feed, _)| (feed, jail.layers().pid));
    }

    pub fn sources(&self) -> [Option<BorrowedFd<'_>>; 2] {
        [self.calls.as_ref().map(AsFd::as_fd), self.feed.as_ref().map(|(feed, _)| feed.as_fd())]
    }

    /// Never waits. Follow it with [`Sensors::release`], unless the sandbox is to stop.
    pub fn attempts(&mut self) -> Vec<Attempt> {
        let mut attempts: Vec<_> = self.feed.iter_mut().flat_map(|(feed, pid)| feed.denials(*pid)).collect();
        for (path, file) in self.decoys.extract_if(.., |(_, file)| lease::is_broken(file.as_fd())) {
            attempts.push(Attempt::Decoy(path));
            self.waiting_opens.push(file);
        }
        match self.calls.as_ref().filter(|_| self.waiting_call.is_none()).map(Listener::next_call) {
            Some(Ok(Some(waiting))) => attempts.push(Attempt::Call(self.waiting_call.insert(waiting).call)),
            Some(Err(_)) => self.calls = None,
            _ => {}
        }
        attempts
    }

    /// Lets a refused call return its error, and a decoy be read.
    pub fn release(&mut self) {
        self.waiting_opens.clear();
        if let (Some(calls), Some(waiting)) = (&self.calls, self.waiting_call.take()) {
            calls.refuse(waiting);
        }
    }
}
