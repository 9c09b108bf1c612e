//! What becomes of a sandbox whose time is up, or whose host is drained.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant, SystemTime};

use cofferdam_api::reply::{Answer, Refusal};
use cofferdam_api::{lock, log, reply};
use cofferdam_state::Depth;
use serde_json::json;

use crate::counters::EndCause;
use crate::ledger::Drain;
use crate::lifecycle::{MAX_TURN, USUAL_SECONDS};
use crate::pause::Pause;
use crate::quota::Account;
use crate::records::{Facts, State};
use crate::state::{PATIENCE, Sandbox, Server};

/// Between tries at saving a sandbox's files.
const RETRY_TIME: Duration = Duration::from_secs(30);
/// How many sandboxes a drain saves at once. Many more would starve each other of the disk, until a guest timed out.
const MAX_SAVES: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Due {
    Pause(Pause),
    End(EndCause),
}

/// What the host asks of its sandboxes.
#[derive(Clone, Copy)]
struct Demand {
    /// A drain whose deadline has passed.
    overdue: Option<Drain>,
    /// A sandbox that is held still is to give up its processes.
    frees_paused: bool,
}

fn due(facts: &Facts, Demand { overdue, frees_paused }: Demand, is_unsaved: bool) -> Option<Due> {
    let (now, is_running) = (SystemTime::now(), facts.state == State::Running);
    let depth =
        if is_running && facts.rests_as == Some(State::Stored) { Depth::FilesOnly } else { Depth::Whole };
    let pause = Pause { depth, must_stop: frees_paused, is_displacing: false };
    Some(match overdue {
        Some(Drain::AtOnce) => Due::End(EndCause::Tainted),
        _ if now >= facts.expires => Due::End(EndCause::Timeout),
        _ if !is_running && now >= facts.kept_until() => {
            Due::End(if facts.is_displaced { EndCause::Timeout } else { EndCause::Retention })
        }
        _ if facts.state == State::Paused && (frees_paused || is_unsaved) => Due::Pause(pause),
        _ if !is_running => return None,
        _ if now >= facts.ends && facts.rests_as.is_some() => Due::Pause(pause),
        _ if now >= facts.ends => Due::End(EndCause::Timeout),
        None => return None,
        Some(Drain::Saving(_)) => Due::Pause(Pause { depth: Depth::Whole, is_displacing: true, ..pause }),
        Some(_) if facts.rests_as.is_some() => Due::Pause(pause),
        Some(_) => Due::End(EndCause::Drain),
    })
}

pub(crate) fn check_retention(seconds: Option<u32>) -> Answer<Option<u32>> {
    (seconds != Some(0))
        .then_some(seconds)
        .ok_or_else(|| Refusal::bad("pausedRetentionSeconds is at least 1, or null"))
}

impl Server {
    /// For a sandbox that is paused, the time starts again.
    pub fn set_retention(&self, sandbox: &Sandbox, seconds: Option<u32>) -> Answer {
        let (seconds, _turn) = (check_retention(seconds)?, self.take_turn(sandbox)?);
        self.withdraw_sandbox(sandbox)?;
        self.change(sandbox, |facts| {
            (facts.retention_seconds, facts.retained_since) = (seconds, Some(SystemTime::now()))
        })?;
        Ok(reply::done())
    }

    /// One whose time is up is not said to run, so this waits for a pause that is being saved.
    pub fn settled_facts(&self, sandbox: &Sandbox) -> Answer<Facts> {
        let is_pausing = |facts: &Facts| {
            facts.state == State::Running && facts.rests_as.is_some() && facts.ends <= SystemTime::now()
        };
        if sandbox.look(is_pausing) {
            drop(self.wait_for_turn(sandbox, PATIENCE, false)?);
        }
        Ok(sandbox.facts())
    }

    fn demand(&self) -> Demand {
        let overdue = self.overdue_drain();
        // With an object store another node takes the files over, and this one must not resume them.
        let hands_over = self.publisher().is_some() && lock(&self.ledger).drain().is_some();
        Demand { overdue, frees_paused: overdue.is_some() || hands_over }
    }

    fn due(sandbox: &Sandbox, demand: Demand) -> Option<Due> {
        sandbox.look(|facts| due(facts, demand, sandbox.is_unsaved.load(Ordering::Relaxed)))
    }

    /// Ends or pauses each sandbox that is due, on a thread of its own, since it may have to wait.
    pub fn end_those_due(self: &Arc<Self>) {
        let demand = self.demand();
        for sandbox in self.all() {
            let is_for_drain = match Self::due(&sandbox, demand) {
                None => continue,
                Some(Due::End(cause)) => {
                    let is_overdue = cause == EndCause::Tainted
                        || sandbox.look(|facts| facts.expires + MAX_TURN < SystemTime::now());
                    // A save that is under way, or stuck, must not put this off.
                    if is_overdue && sandbox.is_ending.load(Ordering::Relaxed) {
                        let _ = sandbox.handle.kill();
                    }
                    false
                }
                Some(Due::Pause(_))
                    if lock(&sandbox.last_failure).is_some_and(|time| time.elapsed() < RETRY_TIME) =>
                {
                    continue;
                }
                Some(Due::Pause(_)) => {
                    sandbox.look(|facts| facts.state != State::Running || SystemTime::now() < facts.ends)
                }
            };
            if is_for_drain && self.saves.load(Ordering::Relaxed) >= MAX_SAVES
                || sandbox.is_ending.swap(true, Ordering::Relaxed)
            {
                continue;
            }
            self.saves.fetch_add(is_for_drain.into(), Ordering::Relaxed);
            let finish = move |server: &Self, sandbox: &Sandbox| {
                server.saves.fetch_sub(is_for_drain.into(), Ordering::Relaxed);
                sandbox.is_ending.store(false, Ordering::Relaxed);
            };
            let (server, own) = (Arc::clone(self), Arc::clone(&sandbox));
            let end = move || {
                server.end_if_due(&own);
                finish(&server, &own);
            };
            if std::thread::Builder::new().spawn(end).is_err() {
                finish(self, &sandbox);
            }
        }
    }

    fn end_if_due(&self, sandbox: &Sandbox) {
        let turn = match Self::due(sandbox, self.demand()) {
            None => None,
            Some(Due::End(EndCause::Tainted)) => self.seize_turn(sandbox, Duration::ZERO).ok(),
            Some(Due::End(_)) => self.seize_turn(sandbox, MAX_TURN).ok(),
            Some(Due::Pause(_)) => self.wait_for_turn(sandbox, MAX_TURN, true).ok().flatten(),
        };
        if turn.is_none() || !self.note_any_stop(sandbox) {
            return;
        }
        let (demand, facts) = (self.demand(), sandbox.facts());
        let Some(due) = Self::due(sandbox, demand) else { return };
        let live = sandbox.handle.inspect().map(|mut live| live["state"].take());
        let is = |wanted: &str| live.as_ref().is_ok_and(|state| state == wanted);
        let cause = match due {
            // The operator has resumed it, so it is not a paused one to delete.
            Due::End(EndCause::Retention)
                if facts.state == State::Paused && is("running") && demand.overdue.is_none() =>
            {
                let _ = self.wake(sandbox, &Account::of(&facts.build.tenant), USUAL_SECONDS, Depth::Whole);
                return;
            }
            // What an alert has frozen is not put away to be resumed.
            Due::Pause(_) if is("frozen") => EndCause::Alert,
            Due::Pause(pause) => {
                return self
                    .rest(sandbox, pause)
                    .unwrap_or_else(|Refusal(_, cause)| self.hold(sandbox, pause, &cause));
            }
            Due::End(cause) => cause,
        };
        if facts.state == State::Running && cause != EndCause::Tainted {
            let _ = sandbox.handle.time_out();
        }
        self.forget(sandbox, cause).unwrap_or_else(log::error);
    }

    /// Keeps a sandbox that could not be saved, and holds it still.
    fn hold(&self, sandbox: &Sandbox, pause: Pause, cause: &str) {
        if !self.note_any_stop(sandbox) || sandbox.look(|facts| facts.state == State::Stored) {
            return;
        }
        if lock(&sandbox.last_failure).replace(Instant::now()).is_none() {
            let id = sandbox.handle.id();
            let message = format_args!(
                "the sandbox {id} is kept, though it is not saved: {cause}. `cofferdam rm {id}` gives it up"
            );
            log::warn("sandbox.unsaved", message, sandbox.about(json!({})));
        }
        let held = sandbox.handle.set_paused(true).and_then(|()| {
            self.change(sandbox, |facts| {
                (facts.state, facts.is_displaced) = (State::Paused, facts.is_displaced || pause.is_displacing)
            })
        });
        match held {
            Ok(()) => sandbox.is_unsaved.store(true, Ordering::Relaxed),
            // It still runs, so the next try must not wait.
            Err(_) => {
                *lock(&sandbox.last_failure) = Instant::now().checked_sub(RETRY_TIME);
                std::thread::sleep(Duration::from_secs(1));
            }
        }
    }
}
