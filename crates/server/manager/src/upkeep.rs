//! The host's own upkeep: its advisories, its age, and the file that asks for its reboot.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use cofferdam_api::{RepeatedError, lock};
use cofferdam_state::audit::Retention;
use cofferdam_state::{audit, state_path};
use cofferdam_wire::{Result, Step};

use crate::ledger::Drain;
use crate::state::Server;

const TICK: Duration = Duration::from_millis(200);
const DOUBT_TIME: Duration = Duration::from_mins(1);
const FEED_TIME: Duration = Duration::from_hours(1);
const PRUNE_TIME: Duration = Duration::from_mins(1);

fn read_taint() -> Result<bool> {
    Ok(!cofferdam_advisory::taint::list(&state_path()?)?.is_empty())
}

impl Server {
    /// Or it cannot be told.
    pub fn is_tainted(&self) -> bool {
        read_taint().unwrap_or(true)
    }

    /// What cannot be undone waits for this, since a passing shortage of descriptors can also hide the record.
    pub fn is_surely_tainted(&self) -> bool {
        let (record, mut since) = (read_taint(), lock(&self.taint_unreadable_since));
        *since = record.is_err().then(|| since.unwrap_or_else(Instant::now));
        record.unwrap_or_else(|_| since.is_some_and(|since| since.elapsed() > DOUBT_TIME))
    }

    fn tidy(&self) -> Result<()> {
        cofferdam_state::registry::sweep(&cofferdam_state::State::locate()?);
        crate::backup::sweep()?;
        self.forget_old_answers()?;
        self.prune_steps(|_| false)
    }

    fn every(
        self: &Arc<Self>,
        time: Duration,
        mut work: impl FnMut(&Arc<Self>) + Send + 'static,
    ) -> Result<()> {
        let server = Arc::clone(self);
        let repeat = move || {
            loop {
                work(&server);
                std::thread::sleep(time);
            }
        };
        std::thread::Builder::new().spawn(repeat).step("watch the time").map(drop)
    }

    /// Starts the threads that watch the time.
    pub fn keep_up(self: &Arc<Self>) -> Result<()> {
        self.warn_of_unused_terms();
        let upkeep = &self.settings.upkeep;
        if let Some(age) = upkeep.max_age {
            let due = UNIX_EPOCH + Duration::from_secs(upkeep.standing()?.boot_time) + age;
            // Each sandbox has its time, even on a host that was old before it had a limit. No restart puts this off.
            let newest = self
                .all()
                .iter()
                .map(|sandbox| sandbox.look(|facts| facts.started))
                .fold(due, SystemTime::max);
            let (deadline, mut complaint) = (newest + upkeep.drain_time, RepeatedError::default());
            complaint.of(self.rotate_alone(due, deadline));
            self.every(TICK, move |server| _ = complaint.of(server.rotate_alone(due, deadline)))?;
        }
        let mut complaints = <[RepeatedError; 3]>::default();
        // What was ordered while no server ran comes before any request.
        complaints[0].of(self.obey_drain());
        complaints[1].of(self.carry_out_removals());
        let [mut of_drain, mut of_removals, mut of_tidying] = complaints;
        self.every(TICK, move |server| _ = of_drain.of(server.obey_drain()))?;
        self.every(TICK, move |server| _ = of_removals.of(server.carry_out_removals()))?;
        self.every(PRUNE_TIME, move |server| _ = of_tidying.of(server.tidy()))?;
        let mut counted = SystemTime::now();
        self.every(5 * TICK, move |server| {
            server.look_after_sandboxes();
            server.count_cached_boots(&mut counted);
        })?;
        if self.publisher().is_some() {
            let mut retries = Default::default();
            self.every(2 * TICK, move |server| server.hand_over(&mut retries))?;
        }
        if upkeep.feed.is_some() {
            self.every(FEED_TIME, |server| server.settings.upkeep.follow_feed())?;
        }
        self.every(5 * TICK, |server| server.end_unfinished())?;
        let mut complaint = RepeatedError::default();
        self.every(PRUNE_TIME, move |server| _ = complaint.of(server.prune_logs()))?;
        self.every(TICK, Self::end_those_due)
    }

    /// Each tenant's logs have their own age and size, so that none can push out another's.
    fn prune_logs(&self) -> Result<()> {
        let logs = audit::Store::open(None)?;
        let usual = logs.retention()?;
        // A mistake in a Tenant must not shorten what it asked for.
        let is_known = |tenant: &str| {
            tenant.contains(audit::RETIRED) || self.member.as_ref().is_none_or(|member| member.knows(tenant))
        };
        for (tenant, own) in logs.tenants().into_iter().filter(|(tenant, _)| is_known(tenant)) {
            let terms = self.terms(&tenant);
            own.prune(Retention {
                age: terms.log_age.unwrap_or(usual.age),
                size: terms.log_size.unwrap_or(usual.size),
            });
        }
        logs.prune_if_due()
    }

    /// A reboot does not make a tainted host fit again, so it asks for none.
    fn rotate_alone(&self, due: SystemTime, deadline: SystemTime) -> Result<()> {
        let (upkeep, is_tainted) = (&self.settings.upkeep, self.is_surely_tainted());
        self.set_drain(match () {
            () if is_tainted => Some(Drain::AtOnce),
            () => due.elapsed().is_ok().then_some(Drain::Until(deadline)),
        });
        upkeep.ask_for_reboot(!is_tainted && self.is_drained())
    }
}
