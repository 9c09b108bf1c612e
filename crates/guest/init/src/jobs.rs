//! The commands that run in a long-lived sandbox.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use cofferdam_sys::signal::Signal;
use cofferdam_wire::ChannelError;
use cofferdam_wire::init::{Command, Ending, Event, Pipe};
use cofferdam_wire::job::{JobEvent, JobId, JobRequest, TERMINATE};
use rustix::process::{Pid, kill_process_group, test_kill_process_group};

use crate::narrowing::Narrowing;
use crate::pipes::Pipes;
use crate::streams::Opened;
use crate::{Host, failed, process, streams};

struct Job {
    pid: Pid,
    terminal: Option<OwnedFd>,
    is_terminating: bool,
    /// How its first process ended, while others of its group are still terminating.
    ending: Option<Ending>,
}

#[derive(Default)]
pub(crate) struct Jobs(BTreeMap<JobId, Job>);

impl Jobs {
    pub fn obey(
        &mut self,
        host: &Host,
        id: JobId,
        request: JobRequest,
        pipes: &[Pipe],
    ) -> Result<(), ChannelError> {
        let (command, is_detached) = match (request, self.0.get_mut(&id)) {
            (JobRequest::Start(command), _) => (command, false),
            (JobRequest::Detach(command), _) => (command, true),
            (JobRequest::Signal(TERMINATE), Some(job)) => {
                job.is_terminating = true;
                process::signal(job.pid, Signal::TERM);
                process::signal(job.pid, Signal::CONT);
                return Ok(());
            }
            (JobRequest::Signal(number), Some(job)) => {
                match Signal::from_named_raw(number) {
                    Some(signal) if job.ending.is_some() => drop(kill_process_group(job.pid, signal)),
                    Some(signal) => process::signal(job.pid, signal),
                    None => {}
                }
                return Ok(());
            }
            (JobRequest::Resize(size), Some(Job { terminal: Some(terminal), pid, .. })) => {
                streams::resize_running(terminal, size, *pid);
                return Ok(());
            }
            // It crossed with the job's end.
            _ => return Ok(()),
        };
        let (event, outside) = match start(command, is_detached, pipes) {
            Ok(Ok((job, outside))) => {
                let pid = job.pid.as_raw_pid().unsigned_abs();
                self.0.extend((!is_detached).then_some((id, job)));
                (JobEvent::Started { pid }, outside)
            }
            Ok(Err(ending)) => (JobEvent::Ended(ending), Vec::new()),
            Err(error) => (JobEvent::Failed(error.to_string()), Vec::new()),
        };
        host.send_with(&Event::Job(id, event), &outside.iter().map(AsFd::as_fd).collect::<Vec<_>>())
    }

    pub fn ended(&mut self, host: &Host, pid: Pid, ending: Ending) -> Result<(), ChannelError> {
        if let Some(job) = self.0.values_mut().find(|job| job.pid == pid && job.ending.is_none()) {
            job.ending = Some(ending);
        }
        self.end_those_gone(host)
    }

    pub fn is_any_lingering(&self) -> bool {
        self.0.values().any(|job| job.ending.is_some())
    }

    pub fn end_those_gone(&mut self, host: &Host) -> Result<(), ChannelError> {
        let is_gone = |job: &Job| !job.is_terminating || test_kill_process_group(job.pid).is_err();
        for (id, job) in self.0.extract_if(.., |_, job| job.ending.is_some() && is_gone(job)) {
            job.ending.map_or(Ok(()), |ending| host.send(&Event::Job(id, JobEvent::Ended(ending))))?;
        }
        Ok(())
    }
}

fn start(
    command: Command,
    is_detached: bool,
    pipes: &[Pipe],
) -> io::Result<Result<(Job, Vec<OwnedFd>), Ending>> {
    let mut pipes = Pipes::open(pipes).map_err(failed("open the command's pipes"))?;
    // Otherwise a missing directory would look like a missing program.
    std::fs::metadata(std::path::Path::new(&command.directory).join("."))
        .map_err(failed("enter the working directory"))?;
    let narrowing = Narrowing::prepare(&command).map_err(failed("narrow the programs"))?;
    let Opened { inside, mut outside, terminal } = if is_detached {
        let null = || File::options().read(true).write(true).open("/dev/null").map(OwnedFd::from);
        Opened { inside: [null()?, null()?, null()?], outside: Vec::new(), terminal: None }
    } else {
        streams::open(&command.streams).map_err(failed("open the standard streams"))?
    };
    outside.append(&mut pipes.outside);
    let controlling = terminal.as_ref().map(OwnedFd::try_clone).transpose()?;
    let place = |process: &mut _| cofferdam_sys::process::start_as_session(process, controlling);
    Ok(process::spawn(command, narrowing, inside, pipes, place)?
        .map(|pid| (Job { pid, terminal, is_terminating: false, ending: None }, outside)))
}
