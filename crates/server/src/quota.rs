//! What each tenant may use at once.

use std::collections::BTreeMap;
use std::time::Instant;

use crate::fleet::{Build, Fleet, State, lock};
use crate::reply::{Answer, Refusal};

#[derive(Default)]
pub(crate) struct Books {
    /// Sandboxes that are starting.
    promised: BTreeMap<u64, Build>,
    last_promise: u64,
    /// How many requests each tenant could make at that moment.
    credit: BTreeMap<String, (f64, Instant)>,
}

/// Room for a sandbox, until it is dropped.
pub(crate) struct Promise<'a>(&'a Fleet, u64);

impl Drop for Promise<'_> {
    fn drop(&mut self) {
        lock(&self.0.books).promised.remove(&self.1);
    }
}

fn over(what: &str, quota: impl std::fmt::Display) -> Refusal {
    Refusal(
        429,
        format!("that would pass your quota of {what}, which is {quota}; free some, or ask the operator"),
    )
}

impl Fleet {
    pub fn count_request(&self, tenant: &str) -> Answer<()> {
        let (rate, now) = (f64::from(self.settings.tenancy.of(tenant).requests_per_minute), Instant::now());
        let mut books = lock(&self.books);
        let (credit, since) = books.credit.entry(tenant.into()).or_insert((rate, now));
        (*credit, *since) = (rate.min(*credit + (now - *since).as_secs_f64() * rate / 60.0), now);
        if *credit < 1.0 {
            return Err(Refusal(429, format!("that is over your {rate} requests a minute; wait a moment")));
        }
        *credit -= 1.0;
        Ok(())
    }

    pub fn promise(&self, build: &Build) -> Answer<Promise<'_>> {
        self.make_room(build, 0)
    }

    /// For a sandbox that is counted already, but for its memory.
    pub fn promise_memory(&self, build: &Build) -> Answer<Promise<'_>> {
        self.make_room(&Build { disk_bytes: 0, ..build.clone() }, 1)
    }

    /// Also refuses anything new on a host that is tainted, or a server that is closing.
    fn make_room(&self, build: &Build, counted_twice: u64) -> Answer<Promise<'_>> {
        if self.is_closing.load(std::sync::atomic::Ordering::Relaxed) || self.is_tainted() {
            return Err(Refusal(503, "this host takes no new sandbox".into()));
        }
        let (terms, mut books) = (self.settings.tenancy.of(&build.tenant), lock(&self.books));
        let mut builds: Vec<_> = books.promised.values().chain([build]).cloned().collect();
        let live = self.all().into_iter().map(|sandbox| sandbox.facts());
        builds.extend(live.map(|facts| Build {
            memory_bytes: if facts.state == State::Stored { 0 } else { facts.build.memory_bytes },
            ..facts.build
        }));
        builds.retain(|other| other.tenant == build.tenant);
        let snapshots: u64 = lock(&self.snapshots)
            .iter()
            .filter(|snapshot| snapshot.build.tenant == build.tenant)
            .map(|snapshot| snapshot.bytes)
            .sum();
        if builds.len() as u64 - counted_twice > terms.sandboxes {
            return Err(over("sandboxes", terms.sandboxes));
        } else if builds.iter().map(|build| build.memory_bytes).sum::<u64>() > terms.memory_bytes {
            return Err(over("memory", format_args!("{} MiB", terms.memory_bytes >> 20)));
        } else if builds.iter().map(|build| build.disk_bytes).sum::<u64>() + snapshots > terms.disk_bytes {
            return Err(over("disk", format_args!("{} MiB", terms.disk_bytes >> 20)));
        }
        books.last_promise += 1;
        let number = books.last_promise;
        books.promised.insert(number, build.clone());
        Ok(Promise(self, number))
    }

    /// For a snapshot that has just been added to the list.
    pub fn check_disk(&self, tenant: &str) -> Answer<()> {
        let quota = self.settings.tenancy.of(tenant).disk_bytes;
        let live: u64 = self
            .all()
            .iter()
            .map(|sandbox| {
                sandbox.look(|facts| if facts.build.tenant == tenant { facts.build.disk_bytes } else { 0 })
            })
            .sum();
        let saved: u64 = lock(&self.snapshots)
            .iter()
            .filter(|snapshot| snapshot.build.tenant == tenant)
            .map(|snapshot| snapshot.bytes)
            .sum();
        (live + saved <= quota).then_some(()).ok_or_else(|| over("disk", format_args!("{} MiB", quota >> 20)))
    }

    pub fn is_tainted(&self) -> bool {
        let marks = cofferdam_runtime::state_path().and_then(|state| cofferdam_advisory::taint::list(&state));
        !marks.is_ok_and(|marks| marks.is_empty())
    }
}
