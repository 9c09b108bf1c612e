//! What the server has counted since it started.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use cofferdam_api::lock;

/// Counts by label.
pub(crate) struct Tally(Mutex<BTreeMap<&'static str, u64>>);

impl Tally {
    /// Each label is there from the start, so that an alert sees its first rise.
    fn of(labels: &[&'static str]) -> Self {
        Self(Mutex::new(labels.iter().map(|label| (*label, 0)).collect()))
    }

    /// A label that it does not have is not counted.
    pub fn add(&self, label: &str, count: u64) {
        if let Some(sum) = lock(&self.0).get_mut(label) {
            *sum = sum.saturating_add(count);
        }
    }

    pub fn rows(&self) -> BTreeMap<&'static str, u64> {
        lock(&self.0).clone()
    }
}

/// Why a sandbox is no more.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EndCause {
    Killed,
    Timeout,
    /// It was paused for as long as it may be.
    Retention,
    Drain,
    Tainted,
    Memory,
    Disk,
    Alert,
    /// The operator has stopped or removed it.
    Operator,
    /// Its warden has died, or the host has.
    Lost,
    Failed,
    /// Another node has taken it over.
    Moved,
}

impl EndCause {
    const NAMES: [&str; 12] = [
        "killed",
        "timeout",
        "retention",
        "drain",
        "tainted",
        "memory",
        "disk",
        "alert",
        "operator",
        "lost",
        "failed",
        "moved",
    ];

    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize]
    }

    /// From the reason in its record, if its warden wrote one.
    pub(crate) fn of_reason(reason: Option<&str>) -> Self {
        match reason {
            None => Self::Lost,
            Some("timeout") => Self::Timeout,
            Some("memory") => Self::Memory,
            Some("disk") => Self::Disk,
            Some("alert") => Self::Alert,
            Some("stopped") => Self::Operator,
            Some(_) => Self::Failed,
        }
    }

    pub(crate) fn is_trouble(self) -> bool {
        matches!(self, Self::Tainted | Self::Memory | Self::Disk | Self::Alert | Self::Lost | Self::Failed)
    }
}

pub struct Counters {
    pub(crate) starts: Tally,
    pub(crate) ends: Tally,
    pub(crate) denials: Tally,
    pub(crate) alerts: Tally,
    pub(crate) limits: Tally,
    pub(crate) failures: Tally,
    pub(crate) boot_cache_builds: AtomicU64,
    pub(crate) restarts: AtomicU64,
    pub(crate) has_reload_failed: AtomicBool,
}

impl Default for Counters {
    fn default() -> Self {
        Self {
            starts: Tally::of(&["boot", "boot-cache", "snapshot"]),
            ends: Tally::of(&EndCause::NAMES),
            denials: Tally::of(&cofferdam_events::DENIALS),
            alerts: Tally::of(&["low", "medium", "high", "critical"]),
            limits: Tally::of(&["memory", "pids", "cpus", "disk"]),
            failures: Tally::of(&["pause", "resume-memory", "object-store"]),
            boot_cache_builds: 0.into(),
            restarts: 0.into(),
            has_reload_failed: false.into(),
        }
    }
}

impl Counters {
    /// Of the front end.
    pub fn count_restart(&self) {
        self.restarts.fetch_add(1, Ordering::Relaxed);
    }

    pub fn set_reload_failed(&self, has_failed: bool) {
        self.has_reload_failed.store(has_failed, Ordering::Relaxed);
    }
}
