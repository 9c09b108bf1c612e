//! The warden supervises one sandbox, and obeys its owner over a control socket. Under `run` it is the caller's own
//! process, and for a long-lived sandbox it is a daemon. `lifecycle.rs` has its states.

mod clients;
mod copy_in;
pub(crate) mod daemon;
mod desktop;
mod foreground;
mod grants;
mod inspect;
mod jobs;
mod lifecycle;
mod questions;
mod requests;
mod run;
mod served;
mod snapshots;
mod transitions;

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant, SystemTime};

use cofferdam_policy::{Action, Entry};
use cofferdam_state::registry::Claim;
use cofferdam_sys::signal::Signal;
use cofferdam_wire::init::{Event, Request};
use cofferdam_wire::job::JobId;
use cofferdam_wire::{Failure, Result};

use self::clients::Clients;
use self::foreground::Foreground;
use self::jobs::Job;
use self::lifecycle::{Phase, Trigger};
pub use self::run::Sandbox;
use crate::journal::Outcome;
use crate::launch::Launch;
use crate::protocol::ControlResponse;
use crate::supervise::Supervisor;

struct Warden {
    supervisor: Supervisor,
    claim: Claim,
    phase: Phase,
    /// When the grace after SIGTERM ends, or the time for stopping in order.
    phase_deadline: Option<Instant>,
    /// Since the SIGTERM, init has said that no process is left.
    is_workload_gone: bool,
    /// The command of a `run`.
    foreground: Option<Foreground>,
    /// A `run` is yet to be listed, so that other commands can reach it.
    awaits_listing: bool,
    clients: Clients,
    queue: VecDeque<requests::Queued>,
    /// The slow work that the queue waits for, as `inspect` names it.
    task: Option<&'static str>,
    jobs: BTreeMap<JobId, Job>,
    /// Requests for a sandbox that is held still.
    postponed: Vec<Request>,
    grants: Vec<Entry>,
    questions: questions::Questions,
    /// When alerts lately caused a rollback.
    rollbacks: Vec<Instant>,
}

impl Warden {
    fn new(supervisor: Supervisor, launch: &Launch, claim: Claim) -> Self {
        let view = &launch.blueprint.view;
        let mut questions = questions::Questions::default();
        if claim.record.policy.network.on_deny == cofferdam_policy::OnDeny::Ask {
            questions.watched = cofferdam_state::allowed::has_watcher().then(Instant::now);
            questions.desktop = desktop::find(&view.untrusted);
        }
        Self {
            questions,
            supervisor,
            claim,
            phase: Phase::Running,
            phase_deadline: None,
            is_workload_gone: false,
            foreground: None,
            awaits_listing: false,
            queue: VecDeque::new(),
            task: None,
            clients: Clients::default(),
            jobs: BTreeMap::new(),
            postponed: Vec::new(),
            grants: Vec::new(),
            rollbacks: Vec::new(),
        }
    }

    fn attend(&mut self, launch: &mut Launch) -> Result<()> {
        while self.supervisor.is_alive() {
            match self.supervisor.journal.verdict() {
                Action::Rollback => self.roll_back_for_alert(launch),
                Action::Freeze if self.phase != Phase::Frozen => self.apply(Trigger::Alert)?,
                _ => {
                    // Each request has a turn before it, so that none is served ahead of an alert or the timeout.
                    self.turn()?;
                    let may_serve =
                        self.supervisor.is_alive() && self.supervisor.journal.verdict() <= Action::Freeze;
                    if let Some(queued) = self.queue.pop_front_if(|_| may_serve) {
                        self.serve_queued(launch, queued);
                    } else if may_serve {
                        self.pause_if_due(launch)?;
                    }
                }
            }
        }
        Ok(())
    }

    /// Waits for something to happen, and deals with it. Returns an event that is not about a job.
    fn turn(&mut self) -> Result<Option<Event>> {
        if self.supervisor.journal.verdict() == Action::Log && !self.supervisor.progress.is_frozen {
            self.supervisor.release();
        }
        self.attend_questions()?;
        let is_free = self.task.is_none();
        let control = self.clients.source().filter(|_| self.has_room_in_queue());
        let deadline = match (is_free, self.queue.is_empty()) {
            (true, true) => self.next_deadline(),
            (true, false) => Some(Instant::now()),
            (false, _) => None,
        };
        let turn = self.supervisor.turn(control, deadline, self.next_chore())?;
        let event = turn.event.map(|(event, fds)| self.on_event(event, fds)).transpose()?.flatten();
        match (&event, &mut self.foreground) {
            (Some(Event::Finishing), _) => self.apply(Trigger::GuestDone)?,
            (Some(Event::Terminated), _) => self.is_workload_gone = self.phase == Phase::Terminating,
            (Some(Event::Suspended), Some(foreground)) => foreground.on_suspended(&self.supervisor)?,
            _ => {}
        }
        self.tell_denials();
        // An alert is answered before any time, signal or request.
        let verdict = self.supervisor.journal.verdict();
        if verdict == Action::Freeze && is_free {
            self.apply(Trigger::Alert)?;
        }
        if turn.has_ticked {
            self.on_tick()?;
        }
        if verdict > Action::Freeze || !self.supervisor.is_alive() {
            return Ok(event);
        }
        for signal in turn.signals {
            self.on_signal(signal)?;
        }
        if is_free {
            self.watch_time()?;
        } else if self.time_left().is_zero() {
            // A guest that is parked for a snapshot takes no request, so its SIGTERM must wait.
            self.supervisor.close_egress();
        }
        if turn.is_called && self.supervisor.is_alive() {
            self.take_request();
        }
        Ok(event)
    }

    /// Whoever waits for a command hears of each new denial at once.
    fn tell_denials(&mut self) {
        let journal = &mut self.supervisor.journal;
        match &self.foreground {
            Some(foreground) if foreground.tells_denials => {
                for line in journal.take_denials() {
                    journal.notifier.notes.say(line);
                }
            }
            Some(_) => {}
            None => self.tell_commands_of_denials(),
        }
    }

    fn on_signal(&mut self, signal: Signal) -> Result<()> {
        let is_held = matches!(self.phase, Phase::Paused | Phase::Frozen);
        match &mut self.foreground {
            Some(foreground) if !is_held => foreground.forward(signal, &self.supervisor),
            Some(_) if signal == Signal::USR1 => self.apply(Trigger::Resume),
            _ if [Signal::TERM, Signal::INT, Signal::HUP, Signal::QUIT].contains(&signal) => self.stop(),
            _ => Ok(()),
        }
    }

    fn stop(&mut self) -> Result<()> {
        self.supervisor.journal.is_stopped |= !self.phase.is_ending();
        self.apply(Trigger::Stop)
    }

    /// When a tick is next needed, even if nothing happens until then.
    fn next_chore(&self) -> Option<Instant> {
        let is_polling = self.task.is_some()
            || self.questions.are_live()
            || !self.clients.sinks.is_empty()
            || self.foreground.as_ref().is_some_and(|foreground| foreground.relays.awaits_terminal());
        let ends = self
            .grants
            .iter()
            .filter_map(|grant| grant.expires)
            .chain(self.claim.record.end.map(|end| end.at));
        let left = ends.map(|end| end.duration_since(SystemTime::now()).unwrap_or_default());
        let times = left
            .chain(is_polling.then_some(Duration::ZERO))
            .filter_map(|left| Instant::now().checked_add(left));
        times.chain(self.jobs.values().filter_map(|job| job.deadline)).min()
    }

    fn on_tick(&mut self) -> Result<()> {
        if let Some(foreground) = &mut self.foreground {
            if !self.supervisor.progress.is_frozen {
                foreground.take_terminal()?;
            }
            self.list_run();
        }
        self.clients.sinks.drain();
        self.end_late_jobs()?;
        self.expire_grants()
    }

    fn check_awake(&self, step: &str) -> Result<()> {
        if self.supervisor.progress.is_frozen {
            let remedy = format!("run `cofferdam resume {}` first", self.claim.record.title());
            return Err(Failure::new(step, "the sandbox is paused")
                .of_kind(cofferdam_wire::ErrorKind::Paused)
                .remedy(remedy));
        }
        Ok(())
    }

    /// Destroys the sandbox, closes its log, and tells every client. Returns what they were told too.
    fn conclude(self, mut launch: Launch, attended: Result<()>) -> (Outcome, ControlResponse) {
        let Self { supervisor, mut claim, clients, foreground, .. } = self;
        let (is_run, coverage) = (foreground.is_some(), supervisor.coverage);
        let (mut journal, escape) = launch.conclude(supervisor, &mut claim, attended);
        let hints = foreground.map(|foreground| run::close(foreground, &launch, &mut journal, coverage));
        let reached = journal.reached.take().unwrap_or_default();
        let mut news = journal.take_alerts();
        let mut outcome =
            journal.close(&launch.blueprint.id, &launch.blueprint.spec.command, hints.unwrap_or_default());
        outcome.errors.extend(escape.map(|escape| launch.keep_evidence(&escape)));
        if !is_run {
            claim.folder.linger();
        }
        claim.close(outcome.reason);
        news.retain(|line| !outcome.errors.contains(line));
        let last = match outcome.reason {
            // How the command of a `run` ended is for its own caller.
            "stopped" | "exited" | "signalled" | "not-started" if is_run => {
                ControlResponse::Over { status: 0, lines: news }
            }
            _ => ControlResponse::Over {
                status: outcome.status,
                lines: [&news[..], &outcome.errors, &outcome.summary].concat(),
            },
        };
        clients.answer_all(&last);
        if let Some(observer) = launch.observer {
            observer.ended(&launch.blueprint, reached);
        }
        (outcome, last)
    }
}
