//! The limits that a sandbox has hit.

use cofferdam_events::Event as LogEvent;
use cofferdam_jail::Resource;
use cofferdam_policy::{Limits, Trigger};
use cofferdam_wire::init::Limit;

use super::Journal;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Hit {
    Memory,
    Pids,
    Cpu,
    Time,
    /// The private directories are full.
    Scratch,
    Reservation,
    SharedDisk,
    GuestDisk,
}

impl From<Resource> for Hit {
    fn from(resource: Resource) -> Self {
        match resource {
            Resource::Memory => Self::Memory,
            Resource::Pids => Self::Pids,
            Resource::Cpu => Self::Cpu,
            Resource::Scratch => Self::Scratch,
            Resource::Time => Self::Time,
        }
    }
}

impl From<Limit> for Hit {
    fn from(limit: Limit) -> Self {
        match limit {
            Limit::Memory => Self::Memory,
            Limit::Pids => Self::Pids,
            Limit::Disk => Self::GuestDisk,
        }
    }
}

impl Journal {
    pub fn hit(&mut self, hit: Hit) {
        if !self.hits.contains(&hit) {
            self.hits.push(hit);
            let (limit, value, _) = self.describe(hit);
            self.record(LogEvent::LimitHit { limit, value });
            let line = self.explain(hit);
            self.news.iter_mut().for_each(|(_, lines)| lines.add(line.clone()));
            self.observe(Trigger::Limit, limit, limit, 1);
        }
    }

    pub fn has_hit(&self, hit: Hit) -> bool {
        self.hits.contains(&hit)
    }

    /// So that a later message names the time that the sandbox really had.
    pub fn extend_timeout(&mut self, by: std::time::Duration) {
        let total = self.limits.timeout.map(|timeout| format!("{}ms", (timeout.duration() + by).as_millis()));
        self.limits.timeout = total.and_then(|total| total.parse().ok()).or(self.limits.timeout);
    }

    pub(super) fn explain(&self, hit: Hit) -> String {
        let (limit, value, effect) = self.describe(hit);
        format!("{effect}: the {limit} limit is {value}; raise it with --{limit}")
    }

    /// The limit's name as a flag, its value, and what hitting it did.
    fn describe(&self, hit: Hit) -> (&'static str, String, &'static str) {
        fn text(limit: Option<impl ToString>) -> String {
            limit.map(|limit| limit.to_string()).unwrap_or_default()
        }
        let Limits { memory, cpus, pids, disk, timeout, .. } = self.limits;
        match hit {
            Hit::Memory => ("memory", text(memory), "memory ran out, and a process was killed"),
            Hit::Pids => ("pids", text(pids), "a new process or thread was refused"),
            Hit::Cpu => ("cpus", text(cpus), "the command was slowed for want of CPU"),
            Hit::Time if self.news.is_some() => ("timeout", text(timeout), "the sandbox's time is up"),
            Hit::Time => ("timeout", text(timeout), "the command timed out"),
            Hit::Scratch if memory < disk => {
                ("memory", text(memory), "the private directories, which are in memory, filled up")
            }
            Hit::Scratch => ("disk", text(disk), "the private directories filled up"),
            Hit::Reservation => ("disk", text(disk), "room on the disk could not be reserved"),
            Hit::GuestDisk => ("disk", text(disk), "the guest's disk filled up"),
            Hit::SharedDisk => {
                ("disk", text(disk), "the command wrote too much to the host's disk, and was killed")
            }
        }
    }
}
