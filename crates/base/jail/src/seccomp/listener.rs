//! Hears of the calls that a filter refuses. It can delay a refusal, but never turn one into an approval.

use std::cell::OnceCell;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use cofferdam_sys::confine::{fail_notification, next_notification};
use cofferdam_wire::init::{Call, Class};
use syscalls::Sysno;

use super::rules::{Action, Rules};
use super::{Profile, sources};

/// Tells how a filter refuses a call.
pub struct Refusals {
    profile: Profile,
    /// Most sandboxes never need these.
    rules: OnceCell<Option<Rules>>,
}

impl Refusals {
    pub fn new(profile: Profile) -> Self {
        Self { profile, rules: OnceCell::new() }
    }

    /// The `errno` for a call that was reported.
    pub fn explain(&self, number: u32, arguments: [u64; 6]) -> (i32, Call) {
        let rules = self.rules.get_or_init(|| Rules::parse(&sources(self.profile)).ok());
        match rules.as_ref().map(|rules| rules.decide(number, arguments)) {
            Some(Action::Report(errno, class)) => (errno, Call { number, class }),
            // A filter of the workload's own sent it.
            _ => (libc::ENOSYS, Call { number, class: Class::Other }),
        }
    }
}

/// It is readable when a call is waiting, and once the filter's processes are gone.
pub struct Listener {
    fd: OwnedFd,
    refusals: Refusals,
}

/// A refused call whose thread waits for [`Listener::refuse`].
pub struct Waiting {
    pub call: Call,
    id: u64,
    errno: i32,
}

impl Listener {
    pub fn new(fd: OwnedFd, profile: Profile) -> Self {
        Self { fd, refusals: Refusals::new(profile) }
    }

    /// Never waits. After an error there is nothing more to hear.
    pub fn next_call(&self) -> io::Result<Option<Waiting>> {
        Ok(next_notification(self.fd.as_fd())?.map(|notification| {
            let (errno, call) = self.refusals.explain(notification.number, notification.arguments);
            Waiting { call, id: notification.id, errno }
        }))
    }

    pub fn refuse(&self, waiting: Waiting) {
        // It fails only if the caller has been killed.
        let _ = fail_notification(self.fd.as_fd(), waiting.id, waiting.errno);
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// Numbers that no kernel knows share one name, so that there are few names to record.
pub fn call_name(number: u32) -> &'static str {
    Sysno::new(number as usize).map_or("unknown", |call| call.name())
}

/// The classes under which a workload's filter may report a call of this name.
pub fn reported_as(name: &str) -> Vec<Class> {
    let profile = Profile { filter: crate::Filter::Workload, refuse_set_id: true, refuse_root: true };
    let (Ok(call), Ok(rules)) = (name.parse::<Sysno>(), Rules::parse(&sources(profile))) else {
        return Vec::new();
    };
    let mut actions: Vec<_> =
        rules.rules.iter().filter(|rule| rule.calls.contains(&call)).map(|rule| rule.action).collect();
    actions.extend(actions.is_empty().then_some(rules.default));
    actions
        .into_iter()
        .filter_map(|action| if let Action::Report(_, class) = action { Some(class) } else { None })
        .collect()
}
