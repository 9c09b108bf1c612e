//! A sandbox's turns, its pauses, and its rules.

use std::sync::MutexGuard;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant, SystemTime};

use cofferdam_api::reply::{Answer, Refusal};
use cofferdam_api::{NetworkRequest, Sizing, Usage, reply};
use cofferdam_state::Depth;
use cofferdam_supervisor::Handle;
use serde_json::{Value, json};

use crate::quota::Account;
use crate::records::{Facts, STORED, State};
use crate::state::{Sandbox, Server};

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

fn end_after(sandbox: &Sandbox, seconds: u32) -> SystemTime {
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
        Ok(self.forget(sandbox).map(|()| reply::done())?)
    }

    pub fn set_timeout(&self, sandbox: &Sandbox, seconds: u32) -> Answer {
        let _turn = self.take_turn(sandbox)?;
        let ends = end_after(sandbox, seconds);
        Ok(self.change(sandbox, |facts| facts.ends = ends).map(|()| reply::done())?)
    }

    pub fn pause(&self, sandbox: &Sandbox, keeps_memory: bool) -> Answer {
        let _turn = self.take_turn(sandbox)?;
        sandbox.facts().check_running()?;
        self.rest(sandbox, if keeps_memory { State::Paused } else { State::Stored }).map(|()| reply::done())
    }

    /// Hold its turn.
    pub fn rest(&self, sandbox: &Sandbox, state: State) -> Answer<()> {
        let handle = &sandbox.handle;
        check_not_frozen(handle)?;
        if state == State::Paused {
            handle.set_paused(true)?;
            return Ok(self
                .change(sandbox, |facts| facts.state = state)
                .inspect_err(|_| drop(handle.set_paused(false)))?);
        }
        let _ = handle.remove_snapshot(STORED);
        // Only a guest can read its own files, so it must run. It gets no egress meanwhile.
        let is_woken = handle.tier().has_own_kernel && sandbox.look(|facts| facts.state == State::Paused);
        if is_woken {
            handle.set_lists(&Default::default()).and_then(|()| handle.set_paused(false))?;
        }
        let saved = handle
            .snapshot(STORED, Depth::FilesOnly)
            .and_then(|()| self.change(sandbox, |facts| facts.state = state));
        if saved.is_err() && is_woken {
            handle.set_paused(true)?;
            self.enforce_ceiling(sandbox)?;
        }
        saved?;
        Ok(handle.stop().map(drop).or_else(|_| handle.kill())?)
    }

    pub fn connect(
        &self,
        account: &Account,
        sandbox: &Sandbox,
        timeout: Option<u32>,
        keeps_memory: bool,
        sizing: Sizing,
    ) -> Answer {
        sandbox.look(|facts| crate::ceiling::check_same(sizing, &facts.build))?;
        let _turn = self.take_turn(sandbox)?;
        if !keeps_memory && sandbox.look(|facts| facts.state == State::Paused) {
            self.rest(sandbox, State::Stored)?;
        }
        let was_resumed = self.wake(sandbox, account, timeout.unwrap_or(USUAL_SECONDS))?;
        let tokens = self.tokens_for(sandbox, account)?;
        Ok(reply::json(if was_resumed { 201 } else { 200 }, &self.brief(&sandbox.facts(), &tokens)))
    }

    pub fn wake_for_traffic(&self, sandbox: &Sandbox) -> Answer<()> {
        let _turn = self.take_turn(sandbox)?;
        self.wake(sandbox, &sandbox.look(|facts| Account::of(&facts.build.tenant)), USUAL_SECONDS).map(drop)
    }

    /// Hold its turn. The end of one that is running is only ever put off.
    pub fn wake(&self, sandbox: &Sandbox, account: &Account, seconds: u32) -> Answer<bool> {
        let handle = &sandbox.handle;
        let Facts { state, build, ends, .. } = sandbox.facts();
        let _promise = match state {
            State::Running => None,
            // It would be ended at once, as a running one.
            State::Paused if self.overdue_drain().is_some() => {
                return Err(Refusal(
                    503,
                    "the host is being drained; connect to the sandbox once it is back".into(),
                ));
            }
            State::Paused => {
                check_not_frozen(handle).and_then(|()| Ok(handle.set_paused(false)?)).map(|()| None)?
            }
            State::Stored => {
                let promise =
                    self.promise(account, Usage { memory: build.memory_bytes, ..Usage::default() })?;
                handle.roll_back(STORED, Depth::FilesOnly)?;
                self.enforce_ceiling(sandbox)
                    .and_then(|()| self.start_service(handle, &build))
                    .inspect_err(|_| drop(handle.stop()))?;
                Some(promise)
            }
        };
        let asked = end_after(sandbox, seconds);
        self.change(sandbox, |facts| {
            (facts.state, facts.ends) =
                (State::Running, if state == State::Running { ends.max(asked) } else { asked })
        })?;
        let _ = (state == State::Stored).then(|| handle.remove_snapshot(STORED));
        Ok(state != State::Running)
    }

    pub fn set_network(&self, account: &Account, sandbox: &Sandbox, mut network: NetworkRequest) -> Answer {
        let _turn = self.take_turn(sandbox)?;
        let facts = sandbox.facts();
        facts.check_running()?;
        network.allow_public_traffic = network.allow_public_traffic.or(facts.network.allow_public_traffic);
        sandbox
            .handle
            .set_lists(&network.narrow(&self.ceiling(&account.tenant, &facts.build.origin)?.network)?)?;
        Ok(self.change(sandbox, |facts| facts.network = network).map(|()| reply::done())?)
    }

    /// The operator may have changed the lists since the sandbox got them.
    fn enforce_ceiling(&self, sandbox: &Sandbox) -> Answer<()> {
        let Facts { build, network, .. } = sandbox.facts();
        // A template that has been taken away allows nothing.
        let network = self
            .ceiling(&build.tenant, &build.origin)
            .and_then(|ceiling| network.narrow(&ceiling.network))
            .unwrap_or_default();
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
        if sandbox.look(|facts| facts.state != State::Stored)
            && let Err(Refusal(_, cause)) = self.enforce_ceiling(sandbox)
        {
            cofferdam_api::tell(format_args!(
                "ending {}, which did not take its rules: {cause}",
                sandbox.handle.id()
            ));
            self.forget(sandbox).unwrap_or_else(cofferdam_api::tell);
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
