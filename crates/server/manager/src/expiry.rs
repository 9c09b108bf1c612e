//! What becomes of a sandbox whose time is up, or whose host is drained.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant, SystemTime};

use cofferdam_api::reply::{Answer, Refusal};
use cofferdam_api::{lock, reply, tell};

use crate::ledger::Drain;
use crate::lifecycle::{MAX_TURN, USUAL_SECONDS};
use crate::quota::Account;
use crate::records::{Facts, State};
use crate::state::{Sandbox, Server};

/// Between tries at saving a sandbox's files.
const RETRY_TIME: Duration = Duration::from_secs(30);

impl Facts {
    /// When it is deleted, if it stays paused.
    pub fn kept_until(&self) -> SystemTime {
        let retained = self.retained_since.zip(self.retention_seconds);
        retained.map_or(self.expires, |(since, seconds)| {
            self.expires.min(since + Duration::from_secs(seconds.into()))
        })
    }

    fn is_due(&self) -> bool {
        SystemTime::now() >= if self.state == State::Running { self.ends } else { self.kept_until() }
    }

    /// The state in which it is kept past its end, if any.
    fn kept_as(&self, drain: Option<Drain>) -> Option<State> {
        let is_over =
            SystemTime::now() >= if self.state == State::Running { self.expires } else { self.kept_until() };
        match drain {
            _ if is_over => None,
            Some(drain) => drain.keeps_files_of(self).then_some(State::Stored),
            None => self.rests_as,
        }
    }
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
        self.change(sandbox, |facts| {
            (facts.retention_seconds, facts.retained_since) = (seconds, Some(SystemTime::now()))
        })?;
        Ok(reply::done())
    }

    /// Ends each sandbox whose time is up, on a thread of its own, since it may have to wait.
    pub fn end_those_due(self: &Arc<Self>) {
        let drain = self.overdue_drain();
        let is_due = |sandbox: &Sandbox| {
            let has_just_failed = lock(&sandbox.last_failure).is_some_and(|time| time.elapsed() < RETRY_TIME);
            sandbox.look(|facts| {
                (facts.is_due() || drain.is_some_and(|drain| drain.ends(facts)))
                    && !(has_just_failed && facts.kept_as(drain).is_some() && facts.state != State::Running)
            })
        };
        for sandbox in self.all() {
            if !is_due(&sandbox) || sandbox.is_ending.swap(true, Ordering::Relaxed) {
                continue;
            }
            let (server, own) = (Arc::clone(self), Arc::clone(&sandbox));
            let end = move || {
                server.end_if_due(&own, drain);
                own.is_ending.store(false, Ordering::Relaxed);
            };
            if std::thread::Builder::new().spawn(end).is_err() {
                sandbox.is_ending.store(false, Ordering::Relaxed);
            }
        }
    }

    fn end_if_due(&self, sandbox: &Sandbox, drain: Option<Drain>) {
        let turn = match drain {
            Some(Drain::AtOnce) => self.seize_turn(sandbox, Duration::ZERO).ok(),
            _ if sandbox.facts().kept_as(drain).is_some() => {
                self.wait_for_turn(sandbox, MAX_TURN, true).ok().flatten()
            }
            _ => self.seize_turn(sandbox, MAX_TURN).ok(),
        };
        let facts = sandbox.facts();
        if turn.is_none() || !facts.is_due() && !drain.is_some_and(|drain| drain.ends(&facts)) {
            return;
        }
        let live = sandbox.handle.inspect().map(|mut live| live["state"].take());
        let is = |wanted: &str| live.as_ref().is_ok_and(|state| state == wanted);
        // The operator has resumed it, so it is not a paused one to delete.
        if facts.state == State::Paused
            && is("running")
            && drain.is_none()
            && SystemTime::now() < facts.expires
        {
            let _ = self.wake(sandbox, &Account::of(&facts.build.tenant), USUAL_SECONDS);
            return;
        }
        // What an alert has frozen, or has ended, is not put away to be resumed.
        match facts.kept_as(drain).filter(|_| !is("frozen") && !is("stopped")) {
            Some(state) => {
                self.rest(sandbox, state).unwrap_or_else(|Refusal(_, cause)| self.hold(sandbox, &cause))
            }
            None => {
                if facts.state == State::Running && drain != Some(Drain::AtOnce) {
                    let _ = sandbox.handle.time_out();
                }
                self.forget(sandbox).unwrap_or_else(tell);
            }
        }
    }

    /// Keeps a sandbox that could not be put away, and holds it still.
    fn hold(&self, sandbox: &Sandbox, cause: &str) {
        let id = sandbox.handle.id();
        if lock(&sandbox.last_failure).replace(Instant::now()).is_none() {
            tell(format_args!(
                "the sandbox {id} is kept, though its time is up: {cause}. `cofferdam rm {id}` gives it up"
            ));
        }
        let held = sandbox.handle.set_paused(true);
        if held.and_then(|()| self.change(sandbox, |facts| facts.state = State::Paused)).is_err() {
            std::thread::sleep(Duration::from_secs(1));
        }
    }
}
