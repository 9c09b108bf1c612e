//! What each tenant may use at once.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::reply::{Answer, Refusal};
use crate::state::{Build, Server, State, lock};

/// The sums of limits, and not of what is in use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Usage {
    pub sandboxes: u64,
    pub memory: u64,
    pub disk: u64,
}

impl std::ops::Add for Usage {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            sandboxes: self.sandboxes.saturating_add(other.sandboxes),
            memory: self.memory.saturating_add(other.memory),
            disk: self.disk.saturating_add(other.disk),
        }
    }
}

impl std::iter::Sum for Usage {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), std::ops::Add::add)
    }
}

impl Usage {
    pub fn of(build: &Build) -> Self {
        Self { sandboxes: 1, memory: build.memory_bytes, disk: build.disk_bytes }
    }

    /// The first part of `limit` that this would pass with `more`, among the parts that `more` adds to.
    pub fn excess(self, more: Self, limit: Self) -> Option<String> {
        let sum = self + more;
        Some(match () {
            () if more.sandboxes > 0 && sum.sandboxes > limit.sandboxes => {
                format!("sandboxes, which is {}", limit.sandboxes)
            }
            () if more.memory > 0 && sum.memory > limit.memory => {
                format!("memory, which is {} MiB", limit.memory >> 20)
            }
            () if more.disk > 0 && sum.disk > limit.disk => {
                format!("disk, which is {} MiB", limit.disk >> 20)
            }
            () => return None,
        })
    }
}

#[derive(Default)]
pub(crate) struct Books {
    /// For what is starting or being built, with its tenant.
    promised: BTreeMap<u64, (String, Usage)>,
    last_promise: u64,
    /// Nothing more is promised.
    pub is_draining: bool,
}

impl Books {
    pub fn promises(&self) -> usize {
        self.promised.len()
    }
}

/// Room for something, until it is dropped.
pub(crate) struct Promise<'a>(&'a Server, u64);

impl Drop for Promise<'_> {
    fn drop(&mut self) {
        lock(&self.0.books).promised.remove(&self.1);
    }
}

/// A tenant, and what it has on the fleet's other nodes.
#[derive(Clone)]
pub(crate) struct Account {
    pub tenant: String,
    pub elsewhere: Usage,
}

impl Server {
    /// By tenant, without the promises.
    pub fn usage(&self) -> BTreeMap<String, Usage> {
        let mut all = BTreeMap::<String, Usage>::new();
        let mut add = |tenant: &String, more: Usage| match all.get_mut(tenant) {
            Some(usage) => *usage = *usage + more,
            None => drop(all.insert(tenant.clone(), more)),
        };
        for sandbox in self.all() {
            sandbox.look(|facts| {
                add(
                    &facts.build.tenant,
                    Usage {
                        memory: if facts.state == State::Stored { 0 } else { facts.build.memory_bytes },
                        ..Usage::of(&facts.build)
                    },
                )
            });
        }
        lock(&self.snapshots).iter().for_each(|snapshot| {
            add(&snapshot.build.tenant, Usage { disk: snapshot.bytes, ..Usage::default() })
        });
        all
    }

    /// Also refuses a new sandbox on a host that is tainted, draining or full.
    pub fn promise(&self, account: &Account, more: Usage) -> Answer<Promise<'_>> {
        let (is_tainted, quota) = (self.is_tainted(), self.terms(&account.tenant).quota);
        let mut books = lock(&self.books);
        if more.memory > 0 && (is_tainted || books.is_draining) {
            return Err(Refusal(
                503,
                format!(
                    "this host takes no new sandbox: it is {}",
                    if is_tainted { "tainted" } else { "draining" }
                ),
            ));
        }
        let usage = self.usage();
        let all = || usage.iter().chain(books.promised.values().map(|(tenant, usage)| (tenant, usage)));
        let own: Usage =
            all().filter(|(tenant, _)| **tenant == account.tenant).map(|(_, usage)| *usage).sum();
        if let Some(what) = (own + account.elsewhere).excess(more, quota) {
            return Err(Refusal(
                429,
                format!("that would pass your quota of {what}; free some, or ask the operator"),
            ));
        } else if all().map(|(_, usage)| *usage).sum::<Usage>().excess(more, self.capacity).is_some() {
            return Err(Refusal(503, "this host is full".into()));
        }
        books.last_promise += 1;
        let number = books.last_promise;
        books.promised.insert(number, (account.tenant.clone(), more));
        Ok(Promise(self, number))
    }

    pub fn is_tainted(&self) -> bool {
        let marks = cofferdam_runtime::state_path().and_then(|state| cofferdam_advisory::taint::list(&state));
        !marks.is_ok_and(|marks| marks.is_empty())
    }
}
