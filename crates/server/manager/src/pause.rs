//! A pause saves a sandbox on the disk, and a resume starts it from there.

use std::sync::atomic::Ordering;
use std::time::SystemTime;

use cofferdam_api::reply::{Answer, Refusal};
use cofferdam_api::{Sizing, Usage, lock, log, reply};
use cofferdam_policy::Network;
use cofferdam_state::Depth;
use cofferdam_state::registry::{End, EndAction};
use serde_json::json;

use crate::lifecycle::{MAX_TURN, USUAL_SECONDS, check_not_frozen, end_after};
use crate::quota::Account;
use crate::records::{Facts, State};
use crate::state::{PATIENCE, Sandbox, Server};
use crate::trail::Trail;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Pause {
    pub depth: Depth,
    /// If its memory cannot be saved, its processes end, and are not held still.
    pub must_stop: bool,
    /// Its tenant has not asked for it.
    pub is_displacing: bool,
}

fn depth(keeps_memory: bool) -> Depth {
    if keeps_memory { Depth::Whole } else { Depth::FilesOnly }
}

impl Server {
    pub fn pause(&self, sandbox: &Sandbox, keeps_memory: bool) -> Answer {
        let _turn = self.take_turn(sandbox)?;
        // Its tenant takes it to be running, and from now on it is kept as any other that is paused.
        if sandbox.look(|facts| facts.is_displaced && facts.state != State::Running) {
            self.withdraw_sandbox(sandbox)?;
            self.change(sandbox, |facts| {
                (facts.is_displaced, facts.retained_since) = (false, Some(SystemTime::now()))
            })?;
            return Ok(reply::done());
        }
        sandbox.facts().check_running()?;
        self.rest(sandbox, Pause { depth: depth(keeps_memory), must_stop: false, is_displacing: false })?;
        Ok(reply::done())
    }

    /// Hold its turn. After an error it is as it was.
    pub(crate) fn rest(&self, sandbox: &Sandbox, pause: Pause) -> Answer<()> {
        let handle = &sandbox.handle;
        check_not_frozen(handle)?;
        // The next server must know whose pause this was, even if this one dies during the save.
        if sandbox.look(|facts| facts.state == State::Running && facts.is_displaced != pause.is_displacing) {
            self.change(sandbox, |facts| facts.is_displaced = pause.is_displacing)?;
        }
        let has_stopped =
            self.save(sandbox, pause).inspect_err(|_| self.counters.failures.add("pause", 1))?;
        if pause.must_stop && !has_stopped {
            handle.stop().map(drop).or_else(|_| handle.kill())?;
        }
        let state = if has_stopped || pause.must_stop { State::Stored } else { State::Paused };
        let noted = self.change(sandbox, |facts| facts.state = state);
        if noted.is_err() && state == State::Paused && sandbox.look(|facts| facts.state == State::Running) {
            let _ = handle.set_paused(false).and_then(|()| handle.remove_paused_snapshots());
        }
        noted?;
        sandbox.is_unsaved.store(false, Ordering::Relaxed);
        *lock(&sandbox.last_failure) = None;
        let has_memory = handle.paused_snapshot().is_some_and(|saved| saved.has_memory);
        let fields = json!({ "memory": has_memory, "held": state == State::Paused });
        log::info("sandbox.pause", "the sandbox is saved", sandbox.about(fields));
        Ok(())
    }

    /// Returns whether it has stopped.
    fn save(&self, sandbox: &Sandbox, pause: Pause) -> Answer<bool> {
        let (handle, is_held) = (&sandbox.handle, sandbox.look(|facts| facts.state == State::Paused));
        // A guest must run to be saved, and its tenant takes it to be doing nothing.
        let is_thawed = is_held && handle.tier().has_own_kernel;
        if is_thawed {
            handle.set_lists(&Network::default())?;
        }
        // A guest's save cuts its connections, and their callers should hear why.
        if handle.tier().has_own_kernel {
            (self.on_pause)(handle.id());
        }
        let saved = handle.suspend(pause.depth);
        if is_thawed && saved != Ok(true) && handle.is_alive()? {
            handle.set_paused(true)?;
            self.enforce_ceiling(sandbox)?;
        }
        // On a full disk, what its pause saved will do.
        let was_saved =
            is_held && !sandbox.is_unsaved.load(Ordering::Relaxed) && handle.paused_snapshot().is_some();
        Ok(saved.or_else(|failure| if was_saved { Ok(false) } else { Err(failure) })?)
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
            self.rest(sandbox, Pause { depth: Depth::FilesOnly, must_stop: true, is_displacing: false })?;
        }
        let was = self.wake(sandbox, account, timeout.unwrap_or(USUAL_SECONDS), depth(keeps_memory))?;
        // It had no log to record this in when the request came.
        if was == State::Stored {
            sandbox.record_call(account, "connect");
        }
        let tokens = self.tokens_for(sandbox, account)?;
        Ok(reply::json(if was == State::Running { 200 } else { 201 }, &self.brief(&sandbox.facts(), &tokens)))
    }

    pub fn wake_for_traffic(&self, sandbox: &Sandbox) -> Answer<()> {
        let _turn = self.take_turn(sandbox)?;
        let facts = sandbox.facts();
        if !facts.wakes_for_traffic() {
            return Ok(());
        }
        let seconds = if facts.is_displaced && SystemTime::now() < facts.ends { 0 } else { USUAL_SECONDS };
        self.wake(sandbox, &Account::of(&facts.build.tenant), seconds, Depth::Whole).map(drop)
    }

    /// Hold its turn. Returns the state that it was in. The end of one whose time has run on is only ever put off.
    pub(crate) fn wake(
        &self,
        sandbox: &Sandbox,
        account: &Account,
        seconds: u32,
        depth: Depth,
    ) -> Answer<State> {
        if !self.note_any_stop(sandbox) {
            return Err(Refusal::missing("sandbox"));
        }
        let handle = &sandbox.handle;
        // Its warden may have finished a pause after the last server died.
        if sandbox.look(|facts| facts.state == State::Running)
            && handle.paused_snapshot().is_some()
            && handle.inspect()?["state"] == "paused"
        {
            self.change(sandbox, |facts| facts.state = State::Paused)?;
        }
        let facts = sandbox.facts();
        let lists = self.lists_for(&facts);
        if facts.state != State::Running {
            self.check_trusted(&self.public_id(&facts), &facts.build)?;
        }
        let _promise = match facts.state {
            State::Running => None,
            // It would be ended at once, as a running one.
            State::Paused if self.overdue_drain().is_some() => {
                return Err(Refusal(
                    503,
                    "the host is being drained; connect to the sandbox once it is back".into(),
                ));
            }
            State::Paused => {
                check_not_frozen(handle).and_then(|()| self.withdraw_sandbox(sandbox))?;
                handle.set_paused(false).map(|()| None)?
            }
            State::Stored => {
                let id = self.public_id(&facts);
                let promise = self
                    .promise(account, Usage { memory: facts.build.memory_bytes, ..Usage::default() })
                    .map_err(|refusal| self.unless_moving(&id, refusal))?;
                self.withdraw(&id)?;
                self.start_saved(sandbox, &facts, &lists, depth).map(|()| Some(promise))?
            }
        };
        let (asked, has_run_on) =
            (end_after(sandbox, seconds), facts.state == State::Running || facts.is_displaced);
        let ends = if has_run_on { facts.ends.max(asked) } else { asked };
        let noted = self.change(sandbox, |facts| {
            (facts.state, facts.ends, facts.is_displaced) = (State::Running, ends, false)
        });
        match (noted, facts.state) {
            (Ok(()), State::Running) => {}
            (Ok(()), _) => {
                sandbox.is_unsaved.store(false, Ordering::Relaxed);
                *lock(&sandbox.last_failure) = None;
                handle.remove_paused_snapshots().unwrap_or_else(log::error);
                // Its tenant's terms may have changed while it was starting.
                let now = self.lists_for(&facts);
                if (&now.allow, &now.deny) != (&lists.allow, &lists.deny) {
                    handle.set_lists(&now).inspect_err(|_| drop(handle.kill()))?;
                }
                log::info("sandbox.resume", "the sandbox runs again", sandbox.about(json!({})));
            }
            (Err(failure), state) => {
                let _ = match state {
                    State::Running => Ok(()),
                    State::Paused => handle.set_paused(true),
                    State::Stored => handle.kill(),
                };
                return Err(failure.into());
            }
        }
        Ok(facts.state)
    }

    /// It gets the lists that it may have now before any of its processes runs.
    fn start_saved(&self, sandbox: &Sandbox, facts: &Facts, lists: &Network, depth: Depth) -> Answer<()> {
        let handle = &sandbox.handle;
        if handle.isolation() != self.settings.policy.isolation {
            let cause =
                format!("it was paused on the tier {}, which this server no longer runs", handle.isolation());
            return Err(Refusal(409, cause));
        }
        if let Some(cause) = handle.resume_saved(depth, lists)? {
            self.counters.failures.add("resume-memory", 1);
            let message = format_args!("the sandbox has its files, but not its processes: {cause}");
            log::warn("sandbox.memory-lost", message, sandbox.about(json!({})));
        }
        *lock(&sandbox.trail) = handle.open_log().map(Trail::new);
        // This end stands if the server dies before it has set the real one.
        let end = End { at: facts.expires.min(SystemTime::now() + 3 * MAX_TURN), action: EndAction::TimeOut };
        let started = handle.set_end(end, PATIENCE).map_err(Refusal::from);
        started.and_then(|()| self.start_service(handle, &facts.build)).inspect_err(|_| drop(handle.kill()))
    }
}
