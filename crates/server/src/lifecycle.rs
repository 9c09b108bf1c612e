//! A sandbox's end, its pauses, and its rules.

use std::time::{Duration, SystemTime};

use cofferdam_runtime::{Depth, Handle};
use serde::Deserialize;
use serde_json::json;

use crate::fleet::{Facts, Fleet, Sandbox, State, lock};
use crate::narrow::Wishes;
use crate::reply::{self, Answer, Call, Refusal};

/// The snapshot of a sandbox that is paused without its memory.
pub(crate) const STORED: &str = "paused";
const USUAL_SECONDS: u32 = 300;

#[derive(Deserialize)]
struct Asked {
    timeout: Option<u32>,
    memory: Option<bool>,
}

impl Facts {
    pub fn check_running(&self) -> Answer<()> {
        (self.state == State::Running)
            .then_some(())
            .ok_or_else(|| Refusal(409, "the sandbox is paused; connect to it first".into()))
    }
}

/// No later than its warden will end it.
fn end_after(sandbox: &Sandbox, seconds: u32) -> Answer<SystemTime> {
    Ok(Handle::find(sandbox.handle.id())?
        .expires()
        .min(SystemTime::now() + Duration::from_secs(seconds.into())))
}

impl Fleet {
    /// Waits for the sandbox's turn, by which it may have gone.
    pub fn take_turn<'a>(&self, sandbox: &'a Sandbox) -> Answer<std::sync::MutexGuard<'a, ()>> {
        let turn = lock(&sandbox.turn);
        self.by_id(sandbox.handle.id()).map(|_| turn).ok_or_else(|| Refusal::missing("sandbox"))
    }

    pub fn kill(&self, sandbox: &Sandbox) -> Answer {
        let _turn = self.take_turn(sandbox)?;
        Ok(self.forget(sandbox).map(|()| reply::done())?)
    }

    pub fn set_timeout(&self, call: &Call, sandbox: &Sandbox) -> Answer {
        let (asked, _turn) = (call.parse::<Asked>()?, self.take_turn(sandbox)?);
        let ends = end_after(sandbox, asked.timeout.ok_or_else(|| Refusal::bad("timeout is missing"))?)?;
        Ok(self.change(sandbox, |facts| facts.ends = ends).map(|()| reply::done())?)
    }

    pub fn pause(&self, call: &Call, sandbox: &Sandbox) -> Answer {
        let (asked, _turn) = (call.parse::<Asked>()?, self.take_turn(sandbox)?);
        sandbox.facts().check_running()?;
        self.rest(sandbox, if asked.memory == Some(false) { State::Stored } else { State::Paused })
            .map(|()| reply::done())
    }

    fn rest(&self, sandbox: &Sandbox, state: State) -> Answer<()> {
        let handle = &sandbox.handle;
        check_not_frozen(handle)?;
        if state == State::Paused {
            handle.set_paused(true)?;
            return Ok(self
                .change(sandbox, |facts| facts.state = state)
                .inspect_err(|_| drop(handle.set_paused(false)))?);
        }
        let _ = handle.remove_snapshot(STORED);
        handle.snapshot(STORED, Depth::FilesOnly)?;
        self.change(sandbox, |facts| facts.state = state)?;
        Ok(handle.stop().map(drop)?)
    }

    pub fn connect(&self, call: &Call, sandbox: &Sandbox) -> Answer {
        let was_resumed = self.wake(sandbox, call.parse::<Asked>()?.timeout.unwrap_or(USUAL_SECONDS))?;
        Ok(reply::json(if was_resumed { 201 } else { 200 }, &self.brief(&sandbox.facts())))
    }

    pub fn wake_for_traffic(&self, sandbox: &Sandbox) -> Answer<()> {
        self.wake(sandbox, USUAL_SECONDS).map(drop)
    }

    /// The end of one that is running is only ever put off.
    fn wake(&self, sandbox: &Sandbox, seconds: u32) -> Answer<bool> {
        let (_turn, handle) = (self.take_turn(sandbox)?, &sandbox.handle);
        let Facts { state, build, ends, .. } = sandbox.facts();
        let _promise = match state {
            State::Running => None,
            State::Paused => {
                check_not_frozen(handle).and_then(|()| Ok(handle.set_paused(false)?)).map(|()| None)?
            }
            State::Stored => {
                let promise = self.promise_memory(&build)?;
                handle.roll_back(STORED, Depth::FilesOnly)?;
                self.enforce_ceiling(sandbox)
                    .and_then(|()| self.start_service(handle, &build))
                    .inspect_err(|_| drop(handle.stop()))?;
                Some(promise)
            }
        };
        let asked = end_after(sandbox, seconds)?;
        self.change(sandbox, |facts| {
            (facts.state, facts.ends) =
                (State::Running, if state == State::Running { ends.max(asked) } else { asked })
        })?;
        let _ = (state == State::Stored).then(|| handle.remove_snapshot(STORED));
        Ok(state != State::Running)
    }

    pub fn set_network(&self, call: &Call, sandbox: &Sandbox) -> Answer {
        let (mut wishes, _turn) = (call.parse::<Wishes>()?, self.take_turn(sandbox)?);
        let facts = sandbox.facts();
        facts.check_running()?;
        wishes.allow_public_traffic = wishes.allow_public_traffic.or(facts.wishes.allow_public_traffic);
        sandbox
            .handle
            .set_lists(&wishes.narrow(&self.ceiling(&call.tenant, &facts.build.origin)?.network)?)?;
        Ok(self.change(sandbox, |facts| facts.wishes = wishes).map(|()| reply::done())?)
    }

    /// The operator may have changed the lists since the sandbox got them.
    pub fn enforce_ceiling(&self, sandbox: &Sandbox) -> Answer<()> {
        let Facts { build, wishes, .. } = sandbox.facts();
        // A template that has been taken away allows nothing.
        let network = self
            .ceiling(&build.tenant, &build.origin)
            .and_then(|ceiling| wishes.narrow(&ceiling.network))
            .unwrap_or_default();
        let policy = sandbox.handle.inspect()?["policy"]["network"].take();
        let list = |name: &str| policy.get(name).cloned().unwrap_or(json!([]));
        if list("allow") != json!(network.allow) || list("deny") != json!(network.deny) {
            sandbox.handle.set_lists(&network)?;
        }
        Ok(())
    }

    pub fn is_due(sandbox: &Sandbox) -> bool {
        sandbox.look(|facts| facts.state == State::Running && facts.ends <= SystemTime::now())
    }

    /// One that cannot be paused is killed.
    pub fn end_if_due(&self, sandbox: &Sandbox) {
        let Some(_turn) = sandbox.turn.try_lock().ok().filter(|_| Self::is_due(sandbox)) else { return };
        if sandbox.look(|facts| facts.rests_as).is_none_or(|state| self.rest(sandbox, state).is_err()) {
            self.forget(sandbox).unwrap_or_else(|failure| (self.tell)(failure.to_string()));
        }
    }
}

/// A tenant must not end an alert's freeze by pausing and connecting, or by a fork.
pub(crate) fn check_not_frozen(handle: &Handle) -> Answer<()> {
    let state = handle.inspect()?["state"].take();
    (state == "running" || state == "paused").then_some(()).ok_or_else(|| {
        Refusal(409, format!("the sandbox is {state}; one that an alert has frozen waits for the operator"))
    })
}
