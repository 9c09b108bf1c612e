//! A sandbox's turns, its end, and its rules.

use std::sync::atomic::Ordering;
use std::sync::{Arc, MutexGuard};
use std::time::{Duration, Instant, SystemTime};

use cofferdam_api::reply::{Answer, Refusal};
use cofferdam_api::{NetworkRequest, lock, log, reply};
use cofferdam_events::{Access, Activity};
use cofferdam_policy::Network;
use cofferdam_supervisor::Handle;
use serde_json::{Value, json};

use crate::counters::EndCause;
use crate::quota::Account;
use crate::records::{Facts, State};
use crate::state::{BRIEF, Sandbox, Server};

/// How long one request waits for another about the same sandbox.
pub(crate) const MAX_TURN: Duration = Duration::from_mins(2);
pub(crate) const USUAL_SECONDS: u32 = 300;

impl Facts {
    pub fn check_running(&self) -> Answer<()> {
        (self.state == State::Running)
            .then_some(())
            .ok_or_else(|| Refusal(409, "the sandbox is paused; connect to it first".into()))
    }
}

fn busy() -> Refusal {
    Refusal(409, "the sandbox is busy with an earlier request".into())
}

impl Sandbox {
    /// For a call to the control plane, which the server's log has too. A kill must not wait on a warden that hangs.
    pub fn record_call(&self, account: &Account, call: &str) {
        record_call(&self.handle, account, call);
    }
}

pub(crate) fn record_call(handle: &Handle, account: &Account, call: &str) {
    let (key, request) = (Some(account.key_id.clone()), log::request().unwrap_or_default());
    let _ = handle.record(Access { key, request, activity: Activity::Call(call.into()) }, BRIEF);
}

pub(crate) fn end_after(sandbox: &Sandbox, seconds: u32) -> SystemTime {
    sandbox.look(|facts| facts.expires).min(SystemTime::now() + Duration::from_secs(seconds.into()))
}

impl Server {
    /// Waits for the sandbox's turn, by which it may have gone.
    pub fn take_turn<'a>(&self, sandbox: &'a Sandbox) -> Answer<MutexGuard<'a, ()>> {
        self.wait_for_turn(sandbox, MAX_TURN, false)?.ok_or_else(busy)
    }

    /// Requests that are not `urgent` let its end go first, or a stream of them could put that off.
    pub fn wait_for_turn<'a>(
        &self,
        sandbox: &'a Sandbox,
        time: Duration,
        urgent: bool,
    ) -> Answer<Option<MutexGuard<'a, ()>>> {
        let deadline = Instant::now() + time;
        loop {
            let may_try = urgent || !sandbox.is_ending.load(Ordering::Relaxed);
            let turn = may_try.then(|| sandbox.turn.try_lock().ok()).flatten();
            self.by_id(sandbox.handle.id()).ok_or_else(|| Refusal::missing("sandbox"))?;
            if turn.is_some() || Instant::now() > deadline {
                return Ok(turn);
            }
            std::thread::sleep(Duration::from_millis(5));
        }
    }

    /// Whoever has the turn may be waiting for the workload, which must not put off its own end.
    pub fn seize_turn<'a>(&self, sandbox: &'a Sandbox, patience: Duration) -> Answer<MutexGuard<'a, ()>> {
        let Some(turn) = self.wait_for_turn(sandbox, patience, true)? else {
            sandbox.handle.kill()?;
            return self.wait_for_turn(sandbox, MAX_TURN, true)?.ok_or_else(busy);
        };
        Ok(turn)
    }

    pub fn kill(&self, sandbox: &Sandbox) -> Answer {
        let _turn = self.seize_turn(sandbox, Duration::from_secs(2))?;
        self.withdraw(&sandbox.look(|facts| self.public_id(facts)))?;
        Ok(self.forget(sandbox, EndCause::Killed).map(|()| reply::done())?)
    }

    pub fn set_timeout(&self, sandbox: &Sandbox, seconds: u32) -> Answer {
        let _turn = self.take_turn(sandbox)?;
        let ends = end_after(sandbox, seconds);
        self.withdraw_sandbox(sandbox)?;
        match self.change(sandbox, |facts| facts.ends = ends) {
            Err(failure) if failure.kind() == cofferdam_wire::ErrorKind::Stopped => {
                Err(Refusal::missing("sandbox"))
            }
            changed => Ok(changed.map(|()| reply::done())?),
        }
    }

    pub fn set_network(&self, account: &Account, sandbox: &Sandbox, mut network: NetworkRequest) -> Answer {
        let _turn = self.take_turn(sandbox)?;
        let facts = sandbox.facts();
        facts.check_running()?;
        network.allow_public_traffic = network.allow_public_traffic.or(facts.network.allow_public_traffic);
        network.mask_request_host = network.mask_request_host.or(facts.network.mask_request_host);
        sandbox
            .handle
            .set_lists(&network.narrow(&self.ceiling(&account.tenant, &facts.build.origin)?.network)?)?;
        Ok(self.change(sandbox, |facts| facts.network = network).map(|()| reply::done())?)
    }

    /// What it may reach now. A template that has been taken away allows nothing.
    pub(crate) fn lists_for(&self, Facts { build, network, .. }: &Facts) -> Network {
        let ceiling = self.ceiling(&build.tenant, &build.origin);
        ceiling.and_then(|ceiling| network.narrow(&ceiling.network)).unwrap_or_default()
    }

    /// The operator may have changed the lists since the sandbox got them.
    pub(crate) fn enforce_ceiling(&self, sandbox: &Sandbox) -> Answer<()> {
        let facts = sandbox.facts();
        let (network, build) = (self.lists_for(&facts), facts.build);
        let live = sandbox.handle.inspect()?;
        let list = |name: &str| live["policy"]["network"].get(name).cloned().unwrap_or(json!([]));
        let is_within = |grant: &Value| {
            grant["rule"]
                .as_str()
                .and_then(|rule| rule.parse().ok())
                .is_some_and(|rule| self.check_grant(&build, &rule).is_ok())
        };
        let has_fit_grants = live["grants"].as_array().is_some_and(|grants| grants.iter().all(is_within));
        if !has_fit_grants || list("allow") != json!(network.allow) || list("deny") != json!(network.deny) {
            sandbox.handle.set_lists(&network)?;
        }
        Ok(())
    }

    pub fn enforce_ceiling_or_end(&self, sandbox: &Sandbox) {
        let Ok(_turn) = self.seize_turn(sandbox, MAX_TURN) else { return };
        if self.note_any_stop(sandbox)
            && sandbox.look(|facts| facts.state != State::Stored)
            && let Err(Refusal(_, cause)) = self.enforce_ceiling(sandbox)
        {
            log::error(format_args!(
                "stopping {}, which did not take its rules: {cause}",
                sandbox.handle.id()
            ));
            // What a pause has saved gets the new rules when it is resumed.
            sandbox.handle.kill().unwrap_or_else(log::error);
            self.note_any_stop(sandbox);
        }
    }

    /// Gives the sandboxes of these tenants their new lists, each on a thread of its own, since one can make it wait.
    pub(crate) fn enforce_new_terms(self: &Arc<Self>, is_outdated: impl Fn(&str) -> bool) {
        for sandbox in self.all() {
            if sandbox.look(|facts| facts.state != State::Stored && is_outdated(&facts.build.tenant)) {
                let (server, own) = (Arc::clone(self), Arc::clone(&sandbox));
                if std::thread::Builder::new().spawn(move || server.enforce_ceiling_or_end(&own)).is_err() {
                    self.enforce_ceiling_or_end(&sandbox);
                }
            }
        }
    }

    /// Reads the tenants file again. If it cannot be used, the old terms stay.
    pub fn reload_tenants(self: &Arc<Self>) -> cofferdam_wire::Result<()> {
        let old = std::mem::replace(&mut *lock(&self.tenancy), (self.settings.tenancy)()?);
        self.warn_of_unused_terms();
        if self.member.is_none() {
            self.enforce_new_terms(|tenant| old.of(tenant).allow != self.terms(tenant).allow);
        }
        Ok(())
    }

    /// A misspelt name would leave the tenant that was meant with the defaults.
    pub(crate) fn warn_of_unused_terms(&self) {
        let keys = cofferdam_api::Keys::keys(&*lock(&self.keys)).unwrap_or_default();
        for name in lock(&self.tenancy).names().filter(|name| keys.iter().all(|key| key.tenant != *name)) {
            log::warn(
                "host",
                format_args!("the tenants file has terms for {name}, which has no key"),
                json!({}),
            );
        }
    }

    /// For a sandbox that has just started, in case its tenant's terms changed meanwhile.
    pub(crate) fn catch_up_with_terms(&self, sandbox: &Sandbox, given: &Network) {
        let now = self.lists_for(&sandbox.facts());
        if (&now.allow, &now.deny) != (&given.allow, &given.deny) {
            self.enforce_ceiling_or_end(sandbox);
        }
    }
}

/// The warden would refuse too, but as a failure. One that is busy cannot be asked, and is left to do so.
pub(crate) fn check_not_frozen(handle: &Handle) -> Answer<()> {
    let state = handle.inspect()?["state"].take();
    (state == "running" || state == "paused" || state == "busy").then_some(()).ok_or_else(|| {
        Refusal(409, format!("the sandbox is {state}; one that an alert has frozen waits for the operator"))
    })
}
