//! Runs a command in a long-lived sandbox: on the caller's own streams, on pipes, or detached.

use std::ffi::OsString;
use std::os::fd::{AsFd, OwnedFd};

use cofferdam_policy::Terminal;
use cofferdam_stdio::{LAST_BYTES, NamedPipes, Notes, Relays};
use cofferdam_sys::signal::Signal;
use cofferdam_sys::wait::{readable, ready};
use cofferdam_wire::init::{Ending, Pipe, Streams, WindowSize};
use cofferdam_wire::{Result, Step};
use rustix::event::PollFlags;
use rustix::io::Errno;

use super::{ControlChannel, Exec, Handle, out_of_turn};
use crate::journal::{interrupt_caller, not_started, status, status_of};
use crate::protocol::{ControlRequest, ControlResponse};
use crate::supervise;
use crate::supervise::TICK;

/// How a command ended.
#[derive(Clone, Debug)]
pub struct Finished {
    /// As `cofferdam exec` would exit.
    pub status: u8,
    /// What was refused, and why the command did not run its course. They are safe to print.
    pub lines: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct Output {
    pub finished: Finished,
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
    /// More was written than is kept here.
    pub is_truncated: bool,
}

/// A running command. It is readable when [`Job::hear`] has something. Dropping it kills the command.
struct Job {
    line: ControlChannel,
    program: Option<OsString>,
    pid: u32,
    /// In the order of [`cofferdam_wire::init::Event::Ready`].
    streams: Vec<OwnedFd>,
}

fn finished(answer: ControlResponse, program: Option<&OsString>) -> Result<Finished> {
    match answer {
        ControlResponse::Ended { is_late: true, mut lines, .. } => {
            lines.push("the command timed out".into());
            Ok(Finished { status: status::TIMED_OUT, lines })
        }
        ControlResponse::Ended { ending: Ending::NotStarted(errno), lines, .. } => {
            let (status, line) = not_started(errno, program);
            Ok(Finished { status, lines: [vec![line], lines].concat() })
        }
        ControlResponse::Ended { ending, lines, .. } => Ok(Finished { status: status_of(ending), lines }),
        ControlResponse::Over { status: 0, lines } => Ok(Finished {
            status: status::FAILED_AFTER_START,
            lines: [vec!["the sandbox was stopped".into()], lines].concat(),
        }),
        ControlResponse::Over { status, lines } => Ok(Finished { status, lines }),
        _ => Err(out_of_turn()),
    }
}

impl Job {
    fn signal(&self, number: i32) {
        // If the warden has gone, `hear` says so.
        let _ = self.line.send(&ControlRequest::Signal(number));
    }

    fn resize(&self, size: WindowSize) {
        let _ = self.line.send(&ControlRequest::Resize(size));
    }

    /// Hands the outputs of a command that has ended to the warden, for what it left in the background.
    fn leave(&self, outputs: &[OwnedFd]) {
        let fds: Vec<_> = outputs.iter().map(AsFd::as_fd).collect();
        let _ = (!fds.is_empty()).then(|| self.line.send_with(&ControlRequest::Discard, &fds));
    }

    /// The command's end, by which all its output is in its streams. Or else news, which `tell` gets.
    fn hear(&self, tell: impl FnMut(String)) -> Option<Finished> {
        let ended = match self.line.receive().step("hear from the sandbox's warden") {
            Ok(ControlResponse::Done(lines)) => {
                lines.into_iter().for_each(tell);
                return None;
            }
            answer => answer.and_then(|answer| finished(answer, self.program.as_ref())),
        };
        Some(ended.unwrap_or_else(|failure| Finished {
            status: status::FAILED_AFTER_START,
            lines: vec![failure.to_string()],
        }))
    }
}

impl AsFd for Job {
    fn as_fd(&self) -> std::os::fd::BorrowedFd<'_> {
        self.line.as_fd()
    }
}

impl Handle {
    /// Starts a command in the background, and returns its process's id inside. One that cannot be executed has finished.
    pub fn detach(&self, exec: Exec) -> Result<std::result::Result<u32, Finished>> {
        Ok(self.spawn(exec, None, Vec::new(), drop)?.map(|job| job.pid))
    }

    /// `tell` gets the news that comes before the start, as when an alert freezes the sandbox just then.
    fn spawn(
        &self,
        exec: Exec,
        streams: Option<Streams>,
        pipes: Vec<Pipe>,
        mut tell: impl FnMut(String),
    ) -> Result<std::result::Result<Job, Finished>> {
        // The turn is for the first answer. A command that runs, or that waits for a thaw, holds up no other.
        let turn = self.folder.take_turn(cofferdam_state::registry::Use::Shared)?;
        let (line, program) = (self.connect()?, exec.arguments.first().cloned());
        let request = if pipes.is_empty() {
            ControlRequest::Exec(exec, streams)
        } else {
            ControlRequest::ExecWithPipes(exec, streams, pipes)
        };
        let mut answer = self.ask_on(&line, &request)?;
        drop(turn);
        loop {
            match answer {
                (ControlResponse::Done(lines), _) => lines.into_iter().for_each(&mut tell),
                (ControlResponse::Started(pid), streams) => {
                    return Ok(Ok(Job { line, program, pid, streams }));
                }
                (ControlResponse::Failed(failure), _) => return Err(failure),
                (answer, _) => return finished(answer, program.as_ref()).map(Err),
            }
            answer = line.receive_with().step("hear from the sandbox's warden")?;
        }
    }

    /// Takes over this process's signals and standard streams, as `run` does. The lines that are `wanted` go to standard error.
    pub fn attach(&self, exec: Exec, mode: Option<Terminal>, wanted: impl Fn(&str) -> bool) -> Result<u8> {
        let (pipes, mut notes) =
            (NamedPipes::find(&exec.arguments).step("pass in the command's pipes")?, Notes::default());
        let screen = notes.screen();
        let mut tell = |line: String| {
            if wanted(&line) {
                notes.say(line);
            }
        };
        let (streams, signals) = (cofferdam_stdio::plan(), supervise::watch_signals().step("watch signals")?);
        let mut job = match self.spawn(exec, Some(streams), pipes.plan(), &mut tell)? {
            Ok(job) => job,
            Err(Finished { status, lines }) => {
                lines.into_iter().for_each(tell);
                return Ok(status);
            }
        };
        let mut relays = Relays::start(
            &streams,
            pipes,
            mode.unwrap_or(self.record.policy.terminal),
            screen,
            std::mem::take(&mut job.streams).into_iter(),
        )
        .step("connect the standard streams")?;
        let Finished { mut status, mut lines } = loop {
            let [spoke, _] = readable([Some(job.as_fd()), Some(signals.as_fd())], Some(TICK))
                .step("wait for the command")?;
            if let Some(finished) = spoke.then(|| job.hear(&mut tell)).flatten() {
                break finished;
            }
            while let Some(signal) = signals.take() {
                match signal {
                    Signal::WINCH => relays.terminal.iter().for_each(|terminal| job.resize(terminal.size())),
                    Signal::IO => {}
                    // The leader of a session ignores SIGTSTP.
                    Signal::TSTP => {
                        job.signal(Signal::STOP.as_raw());
                        relays
                            .suspend(|| {
                                rustix::process::kill_process(rustix::process::getpid(), Signal::TSTP)
                            })
                            .step("suspend")?;
                        job.signal(Signal::CONT.as_raw());
                    }
                    _ => job.signal(signal.as_raw()),
                }
            }
            relays.attend_terminal().step("set up the terminal")?;
        };
        while signals.take().is_some() {}
        let was_interrupted = relays.terminal.as_ref().is_some_and(|terminal| terminal.interrupt_typed());
        if let Err(failure) = supervise::deliver(relays).map(|(_, open)| job.leave(&open)) {
            status = status::FAILED_AFTER_START;
            lines.push(failure.to_string());
        }
        lines.into_iter().for_each(tell);
        notes.flush();
        (was_interrupted && i32::from(status) == 128 + Signal::INT.as_raw()).then(interrupt_caller);
        Ok(status)
    }

    /// Keeps the first `max_bytes` of each output.
    pub fn output(&self, exec: Exec, mut input: &[u8], max_bytes: usize) -> Result<Output> {
        let (step, mut kept, mut is_truncated) =
            ("read the command's output", [Vec::new(), Vec::new()], false);
        let mut news = Vec::new();
        let mut job = match self.spawn(exec, Some(Streams::PIPES), Vec::new(), |line| news.push(line))? {
            Ok(job) => job,
            Err(mut finished) => {
                finished.lines.splice(..0, news);
                return Ok(Output { finished, stdout: Vec::new(), stderr: Vec::new(), is_truncated });
            }
        };
        let fds: [OwnedFd; 3] = std::mem::take(&mut job.streams).try_into().map_err(|_| out_of_turn())?;
        fds.iter().try_for_each(|fd| rustix::io::ioctl_fionbio(fd, true)).step(step)?;
        let ([mut stdin, stdout, stderr], mut buffer) = (fds.map(Some), vec![0; 64 << 10]);
        let mut outputs = [stdout, stderr];
        let mut finished = loop {
            stdin.take_if(|_| input.is_empty());
            let [stdout, stderr] =
                outputs.each_ref().map(|fd| fd.as_ref().map(|fd| (fd.as_fd(), PollFlags::IN)));
            let wanted = [
                Some((job.as_fd(), PollFlags::IN)),
                stdin.as_ref().map(|fd| (fd.as_fd(), PollFlags::OUT)),
                stdout,
                stderr,
            ];
            let [spoke, ..] = ready(wanted, None).step(step)?;
            let finished = spoke.then(|| job.hear(|line| news.push(line))).flatten();
            match stdin.as_ref().map(|fd| rustix::io::write(fd, input)) {
                Some(Ok(count)) => input = &input[count..],
                Some(Err(Errno::AGAIN)) | None => {}
                Some(Err(_)) => input = &[],
            }
            for (slot, kept) in outputs.iter_mut().zip(&mut kept) {
                for _ in 0..LAST_BYTES / buffer.len() {
                    match slot.as_ref().map(|fd| rustix::io::read(fd, &mut buffer)) {
                        Some(Ok(count @ 1..)) => {
                            is_truncated |= kept.len() + count > max_bytes;
                            kept.extend(&buffer[..count.min(max_bytes - kept.len())]);
                        }
                        Some(Err(Errno::AGAIN)) | None => break,
                        Some(_) => *slot = None,
                    }
                }
            }
            if let Some(finished) = finished {
                break finished;
            }
        };
        job.leave(&outputs.into_iter().flatten().collect::<Vec<_>>());
        finished.lines.splice(..0, news);
        let [stdout, stderr] = kept;
        Ok(Output { finished, stdout, stderr, is_truncated })
    }
}
