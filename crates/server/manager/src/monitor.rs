//! Looks after the sandboxes between requests, and makes the page of metrics.

use std::sync::atomic::Ordering;
use std::time::SystemTime;

use cofferdam_api::metrics::Family::{Counter, Gauge};
use cofferdam_api::metrics::Page;
use cofferdam_api::{Usage, lock};
use cofferdam_tiers::cached_boots;

use crate::records::State;
use crate::state::Server;

/// A field of a file in `/proc` that gives sizes in KiB.
fn bytes_in(path: &str, field: &str) -> u64 {
    let text = std::fs::read_to_string(path).unwrap_or_default();
    let kib = text
        .lines()
        .find_map(|line| line.strip_prefix(field)?.trim_end_matches("kB").trim().parse::<u64>().ok());
    kib.unwrap_or_default() << 10
}

/// No bound is `+Inf`, so that a share of it is 0.
fn bound(value: u64) -> String {
    if value == u64::MAX { "+Inf".into() } else { value.to_string() }
}

impl Server {
    /// Reads what is new in each sandbox's log, and finds those that have ended by themselves.
    pub(crate) fn look_after_sandboxes(&self) {
        for sandbox in self.all() {
            self.follow_log(&sandbox);
            self.is_there(&sandbox);
        }
    }

    /// Counts the boots that were cached after `since`, and moves that on.
    pub(crate) fn count_cached_boots(&self, since: &mut SystemTime) {
        let new: Vec<_> = cached_boots().into_iter().flatten().filter(|boot| boot.created > *since).collect();
        self.counters.boot_cache_builds.fetch_add(new.len() as u64, Ordering::Relaxed);
        *since = new.iter().map(|boot| boot.created).fold(*since, SystemTime::max);
    }

    pub fn metrics_page(&self) -> Page {
        let (all, counters, boots) = (self.all(), &self.counters, cached_boots().unwrap_or_default());
        let running =
            all.iter().filter(|sandbox| sandbox.look(|facts| facts.state == State::Running)).count();
        let (promised, is_draining) = {
            let ledger = lock(&self.ledger);
            (self.usage(&ledger).into_values().sum::<Usage>(), ledger.is_draining())
        };
        let disk = cofferdam_state::state_path().ok().and_then(|state| rustix::fs::statvfs(state).ok());
        let (disk_bytes, disk_free_bytes) =
            disk.map_or((0, 0), |disk| (disk.f_blocks * disk.f_frsize, disk.f_bavail * disk.f_frsize));
        let backlog = self.publisher().map_or(0, |publisher| publisher.backlog.load(Ordering::Relaxed));
        let host = |field| bytes_in("/proc/meminfo", field);
        Page::default()
            .each(
                Gauge("sandboxes", "Tenants' sandboxes."),
                "state",
                [("running", running), ("paused", all.len() - running)],
            )
            .one(Gauge("snapshots", "Tenants' snapshots and built templates."), lock(&self.snapshots).len())
            .one(Gauge("host_tainted", "1 after a suspected escape."), u8::from(self.is_tainted()))
            .one(Gauge("host_draining", "1 while no new sandbox is taken."), u8::from(is_draining))
            .one(Gauge("capacity_sandboxes", "The most sandboxes."), bound(self.capacity.sandboxes))
            .one(Gauge("capacity_memory_bytes", "The most memory to promise."), bound(self.capacity.memory))
            .one(Gauge("promised_sandboxes", "Sandboxes, with those that are starting."), promised.sandboxes)
            .one(Gauge("promised_memory_bytes", "The sum of their limits."), promised.memory)
            .one(Gauge("host_memory_bytes", "The host's memory."), host("MemTotal:"))
            .one(Gauge("host_memory_available_bytes", "What of that is not in use."), host("MemAvailable:"))
            .one(Gauge("server_memory_bytes", "The broker's own."), bytes_in("/proc/self/status", "RssAnon:"))
            .one(Gauge("state_disk_bytes", "The disk of the state directory."), disk_bytes)
            .one(Gauge("state_disk_available_bytes", "What of that is free."), disk_free_bytes)
            .each(Counter("sandbox_starts_total", "Starts, by what from."), "from", counters.starts.rows())
            .each(Counter("sandbox_ends_total", "Sandboxes that are no more."), "cause", counters.ends.rows())
            .each(
                Counter("denials_total", "What workloads tried and were refused."),
                "kind",
                counters.denials.rows(),
            )
            .each(
                Counter("alerts_total", "Alerts that sandboxes raised."),
                "severity",
                counters.alerts.rows(),
            )
            .each(
                Counter("limit_hits_total", "Sandboxes that have hit a limit."),
                "limit",
                counters.limits.rows(),
            )
            .each(
                Counter("save_failures_total", "Failures to save or to restore."),
                "step",
                counters.failures.rows(),
            )
            .one(Gauge("unpublished", "Saved things that the object store lacks."), backlog)
            .one(Gauge("boot_cache_entries", "Cached boots of microVMs."), boots.len())
            .one(Gauge("boot_cache_bytes", "Their size."), boots.iter().map(|boot| boot.bytes).sum::<u64>())
            .one(
                Counter("boot_cache_misses_total", "Boots that were made to be cached."),
                counters.boot_cache_builds.load(Ordering::Relaxed),
            )
            .one(
                Counter("front_end_restarts_total", "Ends of the jailed front end."),
                counters.restarts.load(Ordering::Relaxed),
            )
            .one(
                Gauge("reload_failed", "1 if the last SIGHUP left old settings in place."),
                u8::from(counters.has_reload_failed.load(Ordering::Relaxed)),
            )
    }
}
