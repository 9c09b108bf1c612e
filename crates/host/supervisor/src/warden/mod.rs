//! The warden supervises one sandbox, and obeys its owner over a control socket. Under `run` it is the caller's own
//! process, and for a long-lived sandbox it is a daemon. `lifecycle.rs` has its states.

mod clients;
pub(crate) mod daemon;
mod foreground;
mod grants;
mod inspect;
mod jobs;
mod lifecycle;
mod run;
mod snapshots;
mod transitions;

use std::collections::BTreeMap;
use std::time::Instant;

use cofferdam_policy::{Action, Entry};
use cofferdam_state::name_full_disk;
use cofferdam_state::registry::Claim;
use cofferdam_sys::signal::Signal;
use cofferdam_wire::init::{Event, Request, Stream, Streams};
use cofferdam_wire::job::{JobId, JobRequest};
use cofferdam_wire::{Failure, Result};

use self::clients::{ClientId, Clients};
use self::foreground::Foreground;
use self::jobs::Job;
use self::lifecycle::{Phase, Trigger};
pub use self::run::Sandbox;
use crate::journal::Outcome;
use crate::launch::Launch;
use crate::protocol::{ControlRequest, ControlResponse};
use crate::supervise::Supervisor;

pub(crate) const PIPES: Streams =
    Streams { input: Stream::Pipe, output: Stream::Pipe, error: Some(Stream::Pipe), terminal: None };

struct Warden {
    supervisor: Supervisor,
    launch: Launch,
    claim: Claim,
    phase: Phase,
    /// When the grace after SIGTERM ends, or the time for stopping in order.
    phase_deadline: Option<Instant>,
    /// Since the SIGTERM, init has said that no process is left.
    is_workload_gone: bool,
    /// The command of a `run`.
    foreground: Option<Foreground>,
    has_tried_listing: bool,
    clients: Clients,
    jobs: BTreeMap<JobId, Job>,
    /// Requests for a sandbox that is held still.
    postponed: Vec<Request>,
    grants: Vec<Entry>,
    /// When alerts lately caused a rollback.
    rollbacks: Vec<Instant>,
}

impl Warden {
    fn new(supervisor: Supervisor, launch: Launch, claim: Claim) -> Self {
        Self {
            supervisor,
            launch,
            claim,
            phase: Phase::Running,
            phase_deadline: None,
            is_workload_gone: false,
            foreground: None,
            has_tried_listing: false,
            clients: Clients::default(),
            jobs: BTreeMap::new(),
            postponed: Vec::new(),
            grants: Vec::new(),
            rollbacks: Vec::new(),
        }
    }

    fn attend(&mut self) -> Result<()> {
        while self.supervisor.is_alive() {
            match self.supervisor.journal.verdict() {
                Action::Rollback => self.roll_back_for_alert(),
                Action::Freeze if self.phase != Phase::Frozen => self.apply(Trigger::Alert)?,
                _ => drop(self.turn(true)?),
            }
        }
        Ok(())
    }

    /// Waits a tick at most, and deals with what has happened. Returns an event that is not about a job.
    fn turn(&mut self, takes_requests: bool) -> Result<Option<Event>> {
        if self.supervisor.journal.verdict() == Action::Log && !self.supervisor.progress.is_frozen {
            self.supervisor.release();
        }
        let (control, deadline) =
            if takes_requests { (self.clients.source(), self.next_deadline()) } else { (None, None) };
        let turn = self.supervisor.turn(control, deadline)?;
        let event = turn.event.map(|(event, fds)| self.on_event(event, fds)).transpose()?.flatten();
        match (&event, &mut self.foreground) {
            (Some(Event::Finishing), _) => self.apply(Trigger::GuestDone)?,
            (Some(Event::Terminated), _) => self.is_workload_gone = self.phase == Phase::Terminating,
            (Some(Event::Suspended), Some(foreground)) => foreground.on_suspended(&self.supervisor)?,
            _ => {}
        }
        // An alert is answered before any time, signal or request.
        let verdict = self.supervisor.journal.verdict();
        if verdict == Action::Freeze && takes_requests {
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
        if takes_requests {
            self.watch_time()?;
        } else if self.time_left().is_zero() {
            // A guest that is parked for a snapshot takes no request, so its SIGTERM must wait.
            self.supervisor.close_egress();
        }
        if turn.is_called && self.supervisor.is_alive() {
            self.serve_client();
        }
        Ok(event)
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

    fn serve_client(&mut self) {
        match self.clients.next() {
            Some((client, Some(request))) => match self.obey(client, request) {
                Ok(Some(response)) => self.clients.answer(client, &response, &[]),
                Ok(None) => {}
                Err(failure) => {
                    self.clients.answer(client, &ControlResponse::Failed(name_full_disk(failure)), &[])
                }
            },
            Some((client, None)) => self.abandon(client),
            None => {}
        }
    }

    /// With no response, one follows later.
    fn obey(&mut self, client: ClientId, request: ControlRequest) -> Result<Option<ControlResponse>> {
        use ControlRequest as Asked;
        let done = |lines| Some(ControlResponse::Done(lines));
        let (later, silent) = (|()| None, |()| done(Vec::new()));
        match request {
            Asked::Stop => self.stop().map(later),
            Asked::TimeOut => self.apply(Trigger::TimeUp).map(later),
            Asked::MendRecord => self.claim.folder.write(&self.claim.record, true).map(silent),
            Asked::UnlessFrozen(_) if self.phase == Phase::Frozen => {
                Err(Failure::new("use the sandbox", "an alert has frozen it").remedy("ask its owner"))
            }
            Asked::UnlessFrozen(request) => self.obey(client, *request),
            Asked::Discard => Ok(None),
            Asked::Inspect => Ok(Some(ControlResponse::Text(self.inspect()?.to_string()))),
            Asked::Pause => self.apply(Trigger::Pause).and_then(|()| self.await_keeper()).map(silent),
            Asked::Resume => self.apply(Trigger::Resume).and_then(|()| self.await_keeper()).map(silent),
            Asked::Signal(_) | Asked::Resize(_) if self.phase.is_ending() => Ok(None),
            _ if self.phase.is_ending() => Err(transitions::stopping()),
            Asked::Extend(by) => Ok(Some(ControlResponse::Expires(self.extend(by)?))),
            Asked::Exec(exec, streams) => self.exec(client, exec, streams).map(later),
            Asked::Transfer(transfer) => self.start_transfer(client, transfer).map(later),
            Asked::Dial(port) => self.dial(client, port).map(later),
            Asked::SetLists(lists) => self.set_lists(&lists).map(silent),
            Asked::Signal(number) => Ok(self.steer(client, JobRequest::Signal(number))),
            Asked::Resize(size) => Ok(self.steer(client, JobRequest::Resize(size))),
            Asked::Snapshot(name, depth) => {
                Ok(Some(ControlResponse::Text(self.snapshot(client, name, depth)?)))
            }
            Asked::Rollback(name, depth) => self.roll_back(&name, depth, "asked").map(silent),
            Asked::Grant(rule, time) => self.grant(&rule, time).map(done),
            Asked::Revoke(rule) => self.revoke(&rule).map(done),
            Asked::Environment => Ok(Some(ControlResponse::Environment(std::env::vars_os().collect()))),
        }
    }

    /// The keeper takes its requests in order, so its answer shows that a freeze or a thaw is done.
    fn await_keeper(&self) -> Result<()> {
        self.supervisor.guest.jail.measure().map(drop)
    }

    fn check_awake(&self, step: &str) -> Result<()> {
        if self.supervisor.progress.is_frozen {
            let remedy = format!("run `cofferdam resume {}` first", self.claim.record.title());
            return Err(Failure::new(step, "the sandbox is paused").remedy(remedy));
        }
        Ok(())
    }

    /// Destroys the sandbox, closes its log, and tells every client. Returns what they were told too.
    fn conclude(self, attended: Result<()>) -> (Outcome, ControlResponse) {
        let Self { supervisor, mut launch, mut claim, clients, foreground, .. } = self;
        let is_run = foreground.is_some();
        let (mut journal, escape) = launch.conclude(supervisor, &mut claim, attended);
        let hints = foreground.map(|foreground| run::close(foreground, &launch, &mut journal));
        let learnt = launch.learner.take().zip(journal.reached.take());
        let lessons = learnt.and_then(|(learner, reached)| learner.finish(reached, &launch.blueprint));
        let mut news = journal.take_alerts();
        let mut outcome = journal.close(&launch.blueprint.spec.command, hints.unwrap_or_default());
        outcome.lessons = lessons;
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
        (outcome, last)
    }
}
