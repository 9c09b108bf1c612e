//! What has been promised to tenants, and whether the host promises any more.

use std::collections::BTreeMap;
use std::time::SystemTime;

use cofferdam_api::Usage;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Drain {
    /// Each sandbox has its own time.
    Patient,
    Until(SystemTime),
    /// As `cofferdam drain` orders. Those that are left by then are paused, and none is ended.
    Saving(SystemTime),
    /// The host is suspect, so nothing on it is worth keeping.
    AtOnce,
}

#[derive(Default)]
pub struct QuotaLedger {
    /// For what is starting or being built, with its tenant.
    pub promised: BTreeMap<u64, (String, Usage)>,
    pub last_promise: u64,
    /// What the host's age, its taint or its Node calls for.
    pub rotation: Option<Drain>,
    /// The deadline of the operator's own drain.
    pub ordered: Option<SystemTime>,
    /// The server has been told to stop.
    pub is_closing: bool,
}

impl QuotaLedger {
    pub fn drain(&self) -> Option<Drain> {
        match (self.rotation, self.ordered) {
            (Some(Drain::AtOnce), _) | (_, None) => self.rotation,
            (_, Some(deadline)) => Some(Drain::Saving(deadline)),
        }
    }

    /// No new sandbox is promised.
    pub fn is_draining(&self) -> bool {
        self.is_closing || self.drain().is_some()
    }

    /// How many sandboxes are starting, or building a template.
    pub fn starting(&self) -> usize {
        self.promised.values().filter(|(_, usage)| usage.memory > 0).count()
    }
}
