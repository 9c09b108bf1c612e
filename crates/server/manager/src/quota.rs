//! What each tenant may use at once.

use std::collections::BTreeMap;

use cofferdam_api::reply::{Answer, Refusal};
use cofferdam_api::{Usage, lock};
use cofferdam_policy::Isolation;

use crate::ledger::QuotaLedger;
use crate::records::{Build, State};
use crate::state::Server;

/// Room for something, until it is dropped.
pub struct Reservation<'a>(&'a Server, u64);

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        lock(&self.0.ledger).promised.remove(&self.1);
    }
}

/// A tenant whose key has been checked.
#[derive(Clone, Default)]
pub struct Account {
    pub tenant: String,
    /// The hash of the caller's key.
    pub key: String,
    pub key_id: String,
    /// What it has on the fleet's other nodes.
    pub elsewhere: Usage,
    /// In a fleet, the only tier that it may start a sandbox on.
    pub isolation: Option<Isolation>,
}

impl Account {
    pub fn of(tenant: &str) -> Self {
        Self { tenant: tenant.into(), ..Self::default() }
    }
}

impl Server {
    /// By tenant.
    pub fn usage(&self, ledger: &QuotaLedger) -> BTreeMap<String, Usage> {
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
                        ..facts.build.usage()
                    },
                )
            });
        }
        lock(&self.snapshots).iter().for_each(|snapshot| {
            add(&snapshot.build.tenant, Usage { disk: snapshot.bytes, ..Usage::default() })
        });
        ledger.promised.values().for_each(|(tenant, usage)| add(tenant, *usage));
        all
    }

    /// Also refuses a new sandbox on a host that is tainted, draining or full.
    pub fn promise(&self, account: &Account, more: Usage) -> Answer<Reservation<'_>> {
        let (is_tainted, quota) = (self.is_tainted(), self.terms(&account.tenant).quota);
        let mut ledger = lock(&self.ledger);
        // A removal revokes the keys, and then waits for what has been promised.
        if !account.key.is_empty() && !self.has_key(&account.tenant, &account.key) {
            return Err(Refusal::unknown_key(""));
        }
        if more.memory > 0 && (is_tainted || ledger.is_draining()) {
            return Err(Refusal(
                503,
                format!(
                    "this host starts and resumes no sandbox: it is {}",
                    if is_tainted { "tainted" } else { "draining" }
                ),
            ));
        }
        let is_suited = self.member.as_ref().is_none_or(|member| member.is_for(&account.tenant))
            && account.isolation.is_none_or(|tier| tier == self.settings.policy.isolation);
        if more.memory > 0 && !is_suited {
            return Err(Refusal(503, "this host is not one of yours now, or not of your tier".into()));
        }
        let usage = self.usage(&ledger);
        let own = usage.get(&account.tenant).copied().unwrap_or_default();
        if let Some(what) = (own + account.elsewhere).excess(more, quota) {
            return Err(Refusal(
                429,
                format!("that would pass your quota of {what}; free some, or ask the operator"),
            ));
        } else if usage.into_values().sum::<Usage>().excess(more, self.capacity).is_some() {
            return Err(Refusal(503, "this host is full".into()));
        }
        Ok(self.reserve(&mut ledger, &account.tenant, more))
    }

    /// A promise of nothing, for which a removal of the tenant waits.
    pub(crate) fn hold_off_removal(&self, tenant: &str) -> Reservation<'_> {
        self.reserve(&mut lock(&self.ledger), tenant, Usage::default())
    }

    fn reserve(&self, ledger: &mut QuotaLedger, tenant: &str, usage: Usage) -> Reservation<'_> {
        ledger.last_promise += 1;
        ledger.promised.insert(ledger.last_promise, (tenant.into(), usage));
        Reservation(self, ledger.last_promise)
    }
}

impl Build {
    pub fn usage(&self) -> Usage {
        Usage { sandboxes: 1, memory: self.memory_bytes, disk: self.disk_bytes }
    }
}
