//! A long-lived sandbox's timeout: putting it off, and the grace between SIGTERM and the end.

use std::time::{Duration, Instant, SystemTime};

use cofferdam_policy::Action;
use cofferdam_state::registry::Record;
use cofferdam_wire::job::TERM_GRACE;
use cofferdam_wire::{Failure, Result};
use serde_json::json;

use super::Warden;
use crate::journal::Hit;

/// As for `--timeout`.
const MAX_TIME_LEFT: Duration = Duration::from_hours(365 * 24);

pub(super) struct Grace {
    end: Instant,
    /// init has said that no process is left.
    pub is_workload_gone: bool,
}

impl Warden {
    pub(super) fn extend(&mut self, by: Duration) -> Result<SystemTime> {
        let step = "put off the timeout";
        if self.claim.record.is_served {
            return Err(Failure::new(step, "the server's policy sets the longest that this sandbox lives")
                .remedy("its tenant can move its end within that, with `set_timeout`"));
        }
        if self.claim.record.time_left().saturating_add(by) > MAX_TIME_LEFT {
            return Err(Failure::new(step, "the end would be over 365 days away").remedy("ask for less"));
        }
        let record = Record { expires: self.claim.record.expires + by, ..self.claim.record.clone() };
        let until = humantime::format_rfc3339_seconds(record.expires).to_string();
        self.supervisor.journal.record_order("sandbox.extend", json!({ "until": until }))?;
        // A full disk must not cost the owner the time to free it. `inspect` has the end from the warden.
        let _ = self.claim.folder.write(&record, false);
        self.claim.record = record;
        self.supervisor.journal.extend_timeout(by);
        self.supervisor.guest.set_time_left(self.claim.record.time_left());
        Ok(self.claim.record.expires)
    }

    /// A paused workload goes on, for its SIGTERM. One that an alert has frozen never runs again.
    pub(super) fn time_out(&mut self) {
        if self.is_stopping() {
            return;
        }
        self.supervisor.close_egress();
        if self.supervisor.journal.verdict() == Action::Log && self.set_paused(false).is_ok() {
            self.supervisor.time_out();
            self.grace = Some(Grace { end: Instant::now() + TERM_GRACE, is_workload_gone: false });
        } else {
            self.supervisor.journal.hit(Hit::Time);
            self.finish();
        }
    }

    /// The grace ends early once the workload is gone and its commands' output has arrived.
    pub(super) fn watch_time(&mut self) {
        match &self.grace {
            None if self.claim.record.time_left().is_zero() => self.time_out(),
            Some(grace)
                if Instant::now() >= grace.end || grace.is_workload_gone && self.have_jobs_ended() =>
            {
                self.finish()
            }
            _ => {}
        }
    }
}
