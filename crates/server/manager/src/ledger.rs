//! What has been promised to tenants, and whether the host promises any more.

use std::collections::BTreeMap;
use std::time::SystemTime;

use cofferdam_api::Usage;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Drain {
    /// Each sandbox has its own time.
    Patient,
    Until(SystemTime),
    /// The host is suspect, so nothing on it is worth keeping.
    AtOnce,
}

#[derive(Default)]
pub struct QuotaLedger {
    /// For what is starting or being built, with its tenant.
    pub promised: BTreeMap<u64, (String, Usage)>,
    pub last_promise: u64,
    pub drain: Option<Drain>,
    /// The server has been told to stop.
    pub is_closing: bool,
}

impl QuotaLedger {
    /// No new sandbox is promised.
    pub fn is_draining(&self) -> bool {
        self.is_closing || self.drain.is_some()
    }

    /// How many sandboxes are starting, or building a template.
    pub fn starting(&self) -> usize {
        self.promised.values().filter(|(_, usage)| usage.memory > 0).count()
    }
}
