//! The commands and copies that are under way, and the clients that wait for them.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::{Duration, Instant};

use cofferdam_blueprint::{Blueprint, narrowing};
use cofferdam_events::Event as LogEvent;
use cofferdam_policy::printable;
use cofferdam_sys::signal::Signal;
use cofferdam_wire::init::{Command, Ending, Event, Pipe, Purpose, Request, Streams};
use cofferdam_wire::job::{JobEvent, JobId, JobRequest, MAX_JOBS, TERM_GRACE, TERMINATE, Transfer};
use cofferdam_wire::{Failure, Result, Step, random_hex};

use super::Warden;
use super::clients::ClientId;
use crate::egress::OWNERS_TICKETS;
use crate::journal::status;
use crate::launch::Launch;
use crate::protocol::{ControlResponse, Exec};

/// For a frozen sandbox. Past these, only kills are kept.
const MAX_POSTPONED: usize = 256;
/// The end of a command follows its output, so this allows for a slow reader too.
const KILL_TIME: Duration = Duration::from_mins(5);

pub(super) struct Job {
    client: ClientId,
    /// Its start is all that will be heard of it.
    is_brief: bool,
    /// It is no copy and no dial.
    is_command: bool,
    /// When it goes on to its next stage.
    pub deadline: Option<Instant>,
    stage: Stage,
    /// What to say if it cannot be executed.
    hint: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Running,
    /// It has timed out, and has had SIGTERM.
    Terminated,
    Killed,
    /// It ended as the whole sandbox timed out, which its client is yet to hear.
    Over,
}

impl Job {
    fn brief(client: ClientId) -> Self {
        Self { client, is_brief: true, is_command: false, deadline: None, stage: Stage::Running, hint: None }
    }
}

fn label(id: JobId) -> String {
    format!("{id:016x}")
}

/// A relative path starts where commands do, and `~` is the sandbox's home.
fn path_inside(launch: &Launch, path: &OsStr) -> std::ffi::OsString {
    let in_home =
        path.as_bytes().strip_prefix(b"~").filter(|rest| rest.first().is_none_or(|byte| *byte == b'/'));
    match in_home {
        Some(rest) => [launch.blueprint.view.home.as_os_str(), OsStr::from_bytes(rest)].join(OsStr::new("")),
        None => Path::new(&launch.command.directory).join(path).into(),
    }
}

impl Warden {
    fn admit(&mut self, step: &str, job: Job) -> Result<JobId> {
        self.admit_as(JobId::from_str_radix(&random_hex(8)?, 16).step(step)?, step, job)
    }

    fn admit_as(&mut self, id: JobId, step: &str, job: Job) -> Result<JobId> {
        self.check_awake(step)?;
        if self.jobs.len() >= MAX_JOBS {
            return Err(Failure::new(step, format_args!("{MAX_JOBS} commands are running already"))
                .remedy("wait for one, or pass --detach"));
        }
        self.jobs.insert(id, job);
        Ok(id)
    }

    pub(super) fn exec(
        &mut self,
        launch: &Launch,
        client: ClientId,
        exec: Exec,
        streams: Option<Streams>,
        pipes: Vec<Pipe>,
    ) -> Result<()> {
        let (base, step) = (&launch.command, "run the command");
        if !pipes.is_empty() && self.supervisor.guest.is_restored {
            return Err(Failure::new(
                step,
                "a sandbox that came from a snapshot's memory takes no further pipes",
            )
            .remedy("use standard input, or `cofferdam cp`"));
        }
        let words = exec.arguments.iter().chain(exec.environment.iter().map(|(_, value)| value));
        if self
            .supervisor
            .egress
            .iter()
            .any(|egress| words.clone().any(|word| egress.holds_secret(word.as_encoded_bytes())))
        {
            return Err(Failure::new(step, "it holds the value of a secret")
                .remedy("let a shell inside expand the variable, as in `sh -c '... $NAME'`"));
        }
        if streams.is_none() && exec.timeout.is_some() {
            return Err(Failure::new(step, "a detached command cannot have a timeout")
                .remedy("run it under `timeout`"));
        }
        let placeholders =
            launch.blueprint.inside.placeholders.iter().map(|(name, text)| (name.into(), text.into()));
        let environment: BTreeMap<_, _> =
            base.environment.iter().cloned().chain(exec.environment).chain(placeholders).collect();
        let command = Command {
            arguments: exec.arguments,
            environment: environment.into_iter().collect(),
            directory: exec
                .directory
                .map_or_else(|| base.directory.clone(), |path| path_inside(launch, &path)),
            streams: streams.unwrap_or(Streams::PIPES),
            filter: base.filter.clone(),
            programs: base.programs.clone(),
        };
        let deadline = exec.timeout.and_then(|time| Instant::now().checked_add(time));
        let Blueprint { spec, view, .. } = &launch.blueprint;
        let program = command.arguments.first().filter(|_| spec.policy.image.is_none() && !spec.is_served);
        let hint = program.and_then(|program| crate::hints::of_program(program.as_ref(), view));
        let id = self.admit(
            step,
            Job {
                client,
                is_brief: streams.is_none(),
                is_command: true,
                deadline,
                stage: Stage::Running,
                hint,
            },
        )?;
        let words: Vec<_> = command.arguments.iter().map(|word| word.to_string_lossy().into()).collect();
        self.record_start(
            id,
            LogEvent::ExecStart {
                job: label(id),
                command: words,
                detached: streams.is_none().then_some(true),
            },
        )?;
        if self.foreground.is_none() {
            self.supervisor.journal.forget_told();
        }
        if !pipes.is_empty() {
            self.supervisor.tell(&Request::Pipes(pipes));
        }
        self.supervisor.tell(&Request::Job(
            id,
            if streams.is_some() { JobRequest::Start(command) } else { JobRequest::Detach(command) },
        ));
        Ok(())
    }

    /// Nothing runs that is not in the log.
    fn record_start(&mut self, id: JobId, event: LogEvent) -> Result<()> {
        self.supervisor.journal.record_order(event).inspect_err(|_| _ = self.jobs.remove(&id))
    }

    pub(super) fn start_transfer(
        &mut self,
        launch: &Launch,
        client: ClientId,
        mut transfer: Transfer,
    ) -> Result<()> {
        let id = self.admit("reach the sandbox's files", Job::brief(client))?;
        let direction = if matches!(transfer, Transfer::Pack(_)) { "out" } else { "in" };
        if let Transfer::Pack(path) | Transfer::Unpack(path) = &mut transfer {
            *path = path_inside(launch, path);
            self.record_start(
                id,
                LogEvent::FileCopy { direction, path: path.to_string_lossy().to_string() },
            )?;
        }
        if let Transfer::Unpack(path) = &transfer
            && let Some(share) = super::copy_in::share_of(launch, path.as_ref())
        {
            self.jobs.remove(&id);
            self.clients.answer(
                client,
                &ControlResponse::Started(0),
                &[super::copy_in::start(&share, path.into())?],
            );
            return Ok(());
        }
        self.supervisor.tell(&Request::Transfer(id, transfer));
        Ok(())
    }

    pub(super) fn dial(&mut self, client: ClientId, port: u16) -> Result<()> {
        let ticket = u32::from_str_radix(&random_hex(4)?, 16).step("connect")? | OWNERS_TICKETS;
        self.admit_as(ticket.into(), "connect", Job::brief(client))?;
        self.supervisor.tell(&Request::Dial { ticket, port });
        Ok(())
    }

    pub(super) fn steer(&mut self, client: ClientId, request: JobRequest) -> Option<ControlResponse> {
        let id = *self.jobs.iter().find(|(_, job)| job.client == client)?.0;
        if self.postponed.len() < MAX_POSTPONED {
            self.send(id, request);
        }
        None
    }

    fn send(&mut self, id: JobId, request: JobRequest) {
        match Request::Job(id, request) {
            request if self.supervisor.progress.is_frozen => self.postponed.push(request),
            request => self.supervisor.tell(&request),
        }
    }

    pub(super) fn abandon(&mut self, client: ClientId) {
        let ids: Vec<_> =
            self.jobs.iter().filter(|(_, job)| job.client == client).map(|(id, _)| *id).collect();
        ids.into_iter().for_each(|id| self.send(id, JobRequest::Signal(Signal::KILL.as_raw())));
    }

    /// The kill is only a request, so a guest that ignores it is ended.
    pub(super) fn end_late_jobs(&mut self) -> Result<()> {
        let (now, is_frozen, mut signals) = (Instant::now(), self.supervisor.progress.is_frozen, Vec::new());
        for (id, job) in
            self.jobs.iter_mut().filter(|(_, job)| job.deadline.is_some_and(|deadline| now >= deadline))
        {
            match job.stage {
                Stage::Running => {
                    (job.stage, job.deadline) = (Stage::Terminated, Some(now + TERM_GRACE));
                    signals.push((*id, TERMINATE));
                }
                Stage::Terminated if !is_frozen => {
                    (job.stage, job.deadline) = (Stage::Killed, Some(now + KILL_TIME));
                    signals.push((*id, Signal::KILL.as_raw()));
                }
                Stage::Killed if !is_frozen && self.supervisor.guest.virtualizer.is_some() => {
                    return Err(Failure::new("end a command that timed out", "the guest does not"));
                }
                // The time of a pause does not count.
                _ => {
                    job.deadline =
                        Some(now + if job.stage == Stage::Terminated { TERM_GRACE } else { KILL_TIME })
                }
            }
        }
        for (id, signal) in signals {
            self.send(id, JobRequest::Signal(signal));
        }
        Ok(())
    }

    pub(super) fn have_jobs_ended(&self) -> bool {
        self.jobs.values().all(|job| job.is_brief || job.stage == Stage::Over)
    }

    pub(super) fn tell_commands_of_denials(&mut self) {
        let mut waiting = self.jobs.values().filter(|job| job.is_command && !job.is_brief).peekable();
        let lines =
            if waiting.peek().is_some() { self.supervisor.journal.take_denials() } else { Vec::new() };
        for job in waiting.filter(|_| !lines.is_empty()) {
            self.clients.answer(job.client, &ControlResponse::Done(lines.clone()), &[]);
        }
    }

    /// A pause has no line, but its answer still lets a command that has not started give up its turn.
    pub(super) fn tell_commands_of_hold(&mut self) {
        let (mut lines, title) = (Vec::new(), self.claim.record.title());
        if self.phase == super::Phase::Frozen {
            lines = self.supervisor.journal.take_alerts();
            lines.push(format!("the sandbox is frozen; go on with `cofferdam resume {title}`, or end it with `cofferdam rm {title}`"));
        }
        for job in self.jobs.values().filter(|job| job.is_command) {
            self.clients.answer(job.client, &ControlResponse::Done(lines.clone()), &[]);
        }
    }

    /// Their sandbox has been replaced.
    pub(super) fn drop_jobs(&mut self, status: u8, line: String) {
        let lines = [self.supervisor.journal.take_news(), vec![line]].concat();
        self.postponed.clear();
        for (id, job) in std::mem::take(&mut self.jobs) {
            (!job.is_brief)
                .then(|| self.supervisor.journal.record(LogEvent::ExecExit { job: label(id), status }));
            let answer = match job.is_command {
                true => ControlResponse::Over { status, lines: lines.clone() },
                false => ControlResponse::Failed(Failure::new("use the sandbox", lines.join("; "))),
            };
            self.clients.answer(job.client, &answer, &[]);
        }
    }

    /// Passes on an event that is about a job, and returns any other.
    pub(super) fn on_event(&mut self, event: Event, fds: Vec<OwnedFd>) -> Result<Option<Event>> {
        let (id, event) = match event {
            Event::Job(id, event) => (id, event),
            Event::Stream(Purpose::Transfer(id)) => (id, JobEvent::Started { pid: 0 }),
            Event::Stream(Purpose::Inbound(ticket)) | Event::Unanswered(ticket) => {
                (ticket.into(), JobEvent::Started { pid: 0 })
            }
            other => return Ok(Some(other)),
        };
        let Some(job) = self.jobs.remove(&id) else { return Ok(None) };
        let (client, is_late) = (job.client, job.stage != Stage::Running);
        let (answer, status) = match event {
            JobEvent::Started { pid } => {
                self.jobs.extend((!job.is_brief).then_some((id, job)));
                (ControlResponse::Started(pid), None)
            }
            JobEvent::Ended(_) if self.phase == super::Phase::Terminating => {
                self.supervisor
                    .journal
                    .record(LogEvent::ExecExit { job: label(id), status: status::TIMED_OUT });
                self.jobs.insert(id, Job { deadline: None, stage: Stage::Over, ..job });
                return Ok(None);
            }
            JobEvent::Ended(ending) => {
                let status = if is_late { status::TIMED_OUT } else { crate::journal::status_of(ending) };
                self.supervisor.catch_up()?;
                // Its client hears of the alert instead.
                if self.supervisor.journal.verdict() > cofferdam_policy::Action::Freeze {
                    self.jobs.insert(id, job);
                    return Ok(None);
                }
                let mut lines = self.supervisor.journal.take_news();
                lines.extend(
                    narrowing::hint(&self.claim.record.policy).filter(|_| ending != Ending::Exited(0)),
                );
                let hint = job.hint.filter(|_| matches!(ending, Ending::NotStarted(_)));
                lines.extend(hint.map(|hint| hint + " to `cofferdam create`"));
                (ControlResponse::Ended { ending, is_late, lines }, Some(status))
            }
            JobEvent::Failed(cause) => (
                ControlResponse::Failed(Failure::new("run the command", printable(cause.as_bytes(), 300))),
                Some(status::NEVER_STARTED),
            ),
        };
        status
            .into_iter()
            .for_each(|status| self.supervisor.journal.record(LogEvent::ExecExit { job: label(id), status }));
        self.clients.answer(client, &answer, &fds);
        Ok(None)
    }
}
