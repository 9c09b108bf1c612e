//! The warden: the process that supervises one long-lived sandbox, and obeys its owner over a control socket.

mod clients;
mod grants;
mod inspect;
mod jobs;
pub(crate) mod protocol;
mod snapshots;
mod timeout;

use std::collections::BTreeMap;
use std::io;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use cofferdam_blueprint::{Origin, Spec};
use cofferdam_policy::{Action, Entry};
use cofferdam_state::name_full_disk;
use cofferdam_state::registry::{Claim, Folder};
use cofferdam_state::snapshot::Restoring;
use cofferdam_sys::signal::Signal;
use cofferdam_wire::init::{Event, Request, Stream, Streams};
use cofferdam_wire::job::JobId;
use cofferdam_wire::{Channel, Failure, Result, Step};
use serde_json::json;

use self::clients::{ClientId, Clients};
use self::jobs::Job;
use self::protocol::{ControlRequest, ControlResponse, StartRequest};
use crate::launch::{Launch, RestoreSource};
use crate::supervise::Supervisor;

/// The first argument of the process that runs [`main`].
pub(crate) const ARGUMENT: &str = "__warden";
pub(crate) const PIPES: Streams =
    Streams { input: Stream::Pipe, output: Stream::Pipe, error: Some(Stream::Pipe), terminal: None };
/// How long a microVM may take to send its last changes.
const GRACE: Duration = Duration::from_mins(5);

struct Warden {
    supervisor: Supervisor,
    launch: Launch,
    claim: Claim,
    clients: Clients,
    jobs: BTreeMap<JobId, Job>,
    /// Requests for a frozen sandbox.
    postponed: Vec<Request>,
    grants: Vec<Entry>,
    /// When alerts lately caused a rollback.
    rollbacks: Vec<Instant>,
    /// Set once the sandbox has timed out.
    grace: Option<timeout::Grace>,
    /// Set once the sandbox has been told to finish.
    last_moment: Option<Instant>,
}

/// Standard input is the channel to whoever started it.
pub(crate) fn main() -> io::Result<()> {
    cofferdam_sys::process::close_inherited()?;
    rustix::process::setsid()?;
    cofferdam_sys::signal::reset_all()?;
    cofferdam_sys::signal::block(&[Signal::PIPE])?;
    let starter = Channel::<ControlResponse, StartRequest>::new(rustix::io::fcntl_dupfd_cloexec(
        rustix::stdio::stdin(),
        3,
    )?);
    rustix::stdio::dup2_stdin(std::fs::File::open("/dev/null")?)?;
    let request = starter.receive().map_err(io::Error::other)?;
    let is_recovering = matches!(request, StartRequest::Recover(_));
    let mut warden = match Warden::start(request) {
        Ok(warden) => warden,
        Err(failure) => {
            return starter.send(&ControlResponse::Failed(name_full_disk(failure))).map_err(io::Error::other);
        }
    };
    // It must not keep a filesystem of the caller's busy.
    let _ = std::env::set_current_dir("/");
    let notices = warden.launch.notices(&warden.supervisor.guest);
    // Nobody would know of a sandbox whose id was never heard.
    if is_recovering
        || starter.send(&ControlResponse::Ready(warden.claim.record.id.clone(), notices)).is_err()
    {
        warden.finish();
    }
    let starter = is_recovering.then_some(starter);
    warden.launch.do_chores(&mut warden.supervisor.journal);
    let attended = warden.attend();
    let last = warden.conclude(attended);
    starter.map_or(Ok(()), |starter| starter.send(&last)).map_err(io::Error::other)
}

fn read_request(request: StartRequest) -> Result<(Spec, Option<RestoreSource>)> {
    let (mut record, origin, claim, name) = match request {
        StartRequest::Create(spec) => {
            return Ok((serde_json::from_str(&spec).step("read the sandbox's policy")?, None));
        }
        StartRequest::Fork { parent, name, snapshot, depth, policy } => {
            let folder = Folder::find(&parent)?;
            let mut record = folder.read()?;
            if let Some(policy) = policy {
                record.policy = serde_json::from_str(&policy).step("read the fork's policy")?;
            }
            (record, Origin::Snapshot(Restoring::open(&folder, &snapshot, depth)?), None, name)
        }
        StartRequest::Revive { id, snapshot, depth } => {
            let claim = Claim::revive(Folder::find(&id)?)?;
            let (record, origin) = (claim.record.clone(), Restoring::open(&claim.folder, &snapshot, depth)?);
            (record.clone(), Origin::Snapshot(origin), Some(claim), record.name)
        }
        StartRequest::Recover(id) => {
            let claim = Claim::revive(Folder::find(&id)?)?;
            let mut record = claim.record.clone();
            // No workload runs.
            (record.policy.network, record.policy.watch, record.policy.host) = Default::default();
            record.policy.limits.timeout = None;
            (record.clone(), Origin::Remains, Some(claim), record.name)
        }
    };
    if claim.is_none() {
        // The parent has those ports.
        record.policy.network.publish.clear();
    }
    Ok((Spec { name, ..Spec::from_record(&record) }, Some(RestoreSource { record, origin, claim })))
}

impl Warden {
    fn start(request: StartRequest) -> Result<Self> {
        let (spec, source) = read_request(request)?;
        let (mut launch, mut supervisor, _) = Launch::start(spec, PIPES, source)?;
        let claim = launch.claim.take().ok_or("it has a command").step("keep the sandbox")?;
        let clients = Clients::listen(&claim.folder)?;
        launch.blueprint.origin.release();
        supervisor.journal.keep_news(claim.record.title());
        let (jobs, postponed, grants, rollbacks) = Default::default();
        Ok(Self {
            supervisor,
            launch,
            claim,
            clients,
            jobs,
            postponed,
            grants,
            rollbacks,
            grace: None,
            last_moment: None,
        })
    }

    fn attend(&mut self) -> Result<()> {
        while self.supervisor.is_alive() {
            match self.supervisor.journal.verdict() {
                Action::Rollback => self.roll_back_for_alert(),
                Action::Freeze if !self.supervisor.progress.is_frozen => {
                    self.supervisor.set_frozen(true);
                    self.supervisor.journal.record("sandbox.freeze", json!({}));
                    self.tell_jobs_of_freeze();
                }
                _ => drop(self.turn(true)?),
            }
        }
        Ok(())
    }

    /// Returns an event that is not about a job.
    fn turn(&mut self, takes_orders: bool) -> Result<Option<Event>> {
        if self.supervisor.journal.verdict() == Action::Log && !self.supervisor.progress.is_frozen {
            self.supervisor.release();
        }
        let turn = self.supervisor.turn(takes_orders.then(|| self.clients.as_fd()))?;
        let event = turn.event.map(|(event, fds)| self.on_event(event, fds)).transpose()?.flatten();
        // The guest has closed its own egress, and must now end.
        if event == Some(Event::Finishing) {
            self.last_moment.get_or_insert(Instant::now() + GRACE);
        }
        if let (Some(Event::Terminated), Some(grace)) = (&event, &mut self.grace) {
            grace.is_workload_gone = true;
        }
        // A guest that is parked for a snapshot takes no request.
        if takes_orders {
            self.watch_time();
        } else if self.claim.record.time_left().is_zero() {
            self.supervisor.close_egress();
        }
        if turn.has_ticked {
            self.on_tick()?;
        }
        if turn.signals.iter().any(|signal| [Signal::TERM, Signal::INT, Signal::HUP].contains(signal)) {
            self.finish();
        }
        // An alert is answered before any order.
        let verdict = self.supervisor.journal.verdict();
        let is_settled =
            verdict == Action::Log || verdict == Action::Freeze && self.supervisor.progress.is_frozen;
        match (turn.is_called && is_settled && self.supervisor.is_alive())
            .then(|| self.clients.next())
            .flatten()
        {
            Some((client, Some(order))) => match self.obey(client, order) {
                Ok(answer) => answer.iter().for_each(|answer| self.clients.answer(client, answer, &[])),
                Err(failure) => {
                    self.clients.answer(client, &ControlResponse::Failed(name_full_disk(failure)), &[])
                }
            },
            Some((client, None)) => self.abandon(client),
            None => {}
        }
        Ok(event)
    }

    fn on_tick(&mut self) -> Result<()> {
        if self.last_moment.is_some_and(|moment| Instant::now() >= moment) {
            return Err(Failure::new("stop the sandbox in order", "it took too long, and was killed"));
        }
        self.clients.sinks.drain();
        self.end_late_jobs()?;
        self.expire_grants()
    }

    /// With no answer, one follows later.
    fn obey(&mut self, client: ClientId, order: ControlRequest) -> Result<Option<ControlResponse>> {
        let done = |lines| Some(ControlResponse::Done(lines));
        Ok(match order {
            ControlRequest::Stop => {
                self.finish();
                None
            }
            ControlRequest::TimeOut => {
                self.time_out();
                None
            }
            ControlRequest::MendRecord => {
                done(self.claim.folder.write(&self.claim.record, true).map(|()| Vec::new())?)
            }
            ControlRequest::UnlessFrozen(_) if self.supervisor.journal.verdict() != Action::Log => {
                return Err(Failure::new("use the sandbox", "an alert has frozen it").remedy("ask its owner"));
            }
            ControlRequest::UnlessFrozen(order) => return self.obey(client, *order),
            ControlRequest::Discard => None,
            ControlRequest::Inspect => Some(ControlResponse::Text(self.inspect()?.to_string())),
            ControlRequest::Signal(_) | ControlRequest::Resize(_) if self.is_stopping() => None,
            _ if self.is_stopping() => return Err(Failure::new("use the sandbox", "it is stopping")),
            ControlRequest::Extend(by) => Some(ControlResponse::Expires(self.extend(by)?)),
            ControlRequest::Exec(exec, streams) => self.exec(client, exec, streams).map(|()| None)?,
            ControlRequest::Transfer(transfer) => self.start_transfer(client, transfer).map(|()| None)?,
            ControlRequest::Dial(port) => self.dial(client, port).map(|()| None)?,
            ControlRequest::SetLists(lists) => done(self.set_lists(&lists).map(|()| Vec::new())?),
            ControlRequest::Signal(number) => {
                self.steer(client, cofferdam_wire::job::JobRequest::Signal(number))
            }
            ControlRequest::Resize(size) => self.steer(client, cofferdam_wire::job::JobRequest::Resize(size)),
            ControlRequest::Pause => done(self.set_paused(true).map(|()| Vec::new())?),
            ControlRequest::Resume => done(self.set_paused(false).map(|()| Vec::new())?),
            ControlRequest::Snapshot(name, depth) => {
                Some(ControlResponse::Text(self.snapshot(client, name, depth)?))
            }
            ControlRequest::Rollback(name, depth) => {
                done(self.roll_back(&name, depth, "asked").map(|()| Vec::new())?)
            }
            ControlRequest::Grant(rule, time) => done(self.grant(&rule, time)?),
            ControlRequest::Revoke(rule) => done(self.revoke(&rule)?),
            ControlRequest::Environment => Some(ControlResponse::Environment(std::env::vars_os().collect())),
        })
    }

    fn is_stopping(&self) -> bool {
        self.grace.is_some() || self.last_moment.is_some()
    }

    fn set_paused(&mut self, is_paused: bool) -> Result<()> {
        if self.supervisor.progress.is_frozen != is_paused {
            self.supervisor
                .journal
                .record(if is_paused { "sandbox.pause" } else { "sandbox.resume" }, json!({}));
            self.supervisor.journal.settle(Action::Log);
            self.supervisor.set_frozen(is_paused);
        }
        if !is_paused {
            self.postponed.drain(..).for_each(|request| self.supervisor.tell(&request));
        }
        self.supervisor.guest.jail.measure().map(drop)
    }

    fn check_awake(&self, step: &str) -> Result<()> {
        let remedy = || format!("run `cofferdam resume {}` first", self.claim.record.title());
        (!self.supervisor.progress.is_frozen)
            .then_some(())
            .ok_or_else(|| Failure::new(step, "the sandbox is paused").remedy(remedy()))
    }

    /// Only a microVM has anything left to send. One that an alert has frozen never runs again.
    fn finish(&mut self) {
        if self.last_moment.is_some() {
            return;
        }
        self.last_moment = Some(Instant::now() + GRACE);
        self.supervisor.close_egress();
        let view = &self.launch.blueprint.view;
        let has_changes =
            self.supervisor.guest.copy_back.is_some() && (view.reviews || view.has_writable_share());
        if has_changes && self.supervisor.journal.verdict() == Action::Log && self.set_paused(false).is_ok() {
            self.supervisor.tell(&Request::Finish);
        } else {
            self.supervisor.guest.copy_back.take_if(|_| !has_changes);
            self.supervisor.journal.command_ended(cofferdam_wire::init::Ending::Exited(0));
            self.supervisor.progress.is_over = true;
        }
    }

    fn conclude(self, attended: Result<()>) -> ControlResponse {
        let Self { supervisor, mut launch, claim, clients, .. } = self;
        launch.claim = Some(claim);
        let (mut journal, escape) = launch.conclude(supervisor, attended);
        let news = journal.take_alerts();
        let outcome = journal.close(&[], Vec::new());
        let evidence = escape.map(|escape| launch.keep_evidence(&escape));
        launch.claim.take().into_iter().for_each(|claim| {
            claim.folder.linger();
            claim.close(outcome.reason);
        });
        let lines = news.into_iter().filter(|line| !outcome.errors.contains(line)).collect::<Vec<_>>();
        let last = ControlResponse::Over {
            status: outcome.status,
            lines: [lines, outcome.errors, outcome.summary, evidence.into_iter().collect()].concat(),
        };
        clients.answer_all(&last);
        last
    }
}
