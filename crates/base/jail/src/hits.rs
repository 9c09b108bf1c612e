//! Watches a jail's limits, and reports each the first time that it is hit.
//!
//! The kernel tells an ordinary user of no growth in a process or a tmpfs, so these are read on a timer. Where the kernel
//! enforces the limits, a reading only reports, and an idle jail *rests*: it is read less often. A jail whose memory is
//! polled never rests, since with huge pages it could pass its limit several times over in a second.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use cofferdam_wire::Channel;

use crate::cgroup::Cgroups;
use crate::memory::MemoryWatch;
use crate::report::{KeeperRequest, Report, Resource};
use crate::usage;

/// How often the limits of a jail that is at work are read.
pub(crate) const TICK: Duration = Duration::from_millis(250);
/// This bounds how late a hit that a cgroup has counted is reported.
const LONGEST_REST: Duration = Duration::from_secs(4);
/// How fast a jail is taken to fill its private directories.
const BYTES_PER_MILLISECOND: u64 = 2 << 20;

pub(crate) struct Hits<'a> {
    owner: &'a Channel<Report, KeeperRequest>,
    cgroups: &'a Cgroups,
    /// The private directories, if the jail can write to any.
    scratch: Option<&'a OwnedFd>,
    memory: Option<MemoryWatch>,
    reported: Vec<Resource>,
    /// The free blocks of the private directories, and the bytes in the cgroup, at the last tick.
    seen: Option<(Option<u64>, u64)>,
    /// Until then, a jail in which nothing changes needs no tick.
    rests_until: Option<Instant>,
}

impl<'a> Hits<'a> {
    pub fn new(
        owner: &'a Channel<Report, KeeperRequest>,
        cgroups: &'a Cgroups,
        scratch: Option<&'a OwnedFd>,
        memory: Option<MemoryWatch>,
    ) -> Self {
        Self { owner, cgroups, scratch, memory, reported: Vec::new(), seen: None, rests_until: None }
    }

    pub fn check(&mut self) {
        let space = self.scratch.and_then(|scratch| rustix::fs::fstatvfs(scratch).ok());
        let full = space.is_some_and(|space| space.f_bfree == 0 || space.f_ffree == 0);
        let polled =
            self.memory.as_mut().map(|memory| memory.check(usage::scratch_bytes(self.scratch), TICK));
        let others = polled.into_iter().flatten().chain(full.then_some(Resource::Scratch));
        for resource in self.cgroups.limits_hit().chain(others) {
            self.report(resource);
        }
    }

    pub fn report(&mut self, resource: Resource) {
        if !self.reported.contains(&resource) {
            self.reported.push(resource);
            let _ = self.owner.send(&Report::LimitHit(resource));
        }
    }

    /// Decides whether the jail is at rest.
    pub fn tick(&mut self) {
        let space = self.scratch.and_then(|scratch| rustix::fs::fstatvfs(scratch).ok());
        let now = (space.as_ref().map(|space| space.f_bfree), self.cgroups.memory_bytes());
        let room = space.map_or(u64::MAX, |space| space.f_bfree.min(space.f_ffree) * space.f_frsize);
        let rest = Duration::from_millis(room / BYTES_PER_MILLISECOND).clamp(TICK, LONGEST_REST);
        self.rests_until = (self.seen.replace(now) == Some(now)).then(|| Instant::now() + rest);
    }

    /// Ends a rest, since the jail may be about to work.
    pub fn stir(&mut self) {
        (self.seen, self.rests_until) = (None, None);
    }

    /// When to look again. `None` is never: nothing in the jail is limited by a count that could change.
    pub fn due(&self, next_tick: Instant) -> Option<Instant> {
        match (self.rests_until, &self.memory) {
            (_, Some(memory)) => Some(memory.due),
            (Some(_), None) if self.scratch.is_none() && self.cgroups.is_empty() => None,
            (rests_until, None) => rests_until.or(Some(next_tick)),
        }
    }
}
