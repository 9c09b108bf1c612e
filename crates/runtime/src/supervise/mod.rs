//! The loop that attends a running sandbox.

mod network;
mod respond;

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use cofferdam_jail::Notice;
use cofferdam_policy::Action;
use cofferdam_sys::signal::{self, Signal, Signals};
use cofferdam_sys::wait::readable;
use cofferdam_wire::agent::{Event, Request};
use cofferdam_wire::{ChannelError, Failure, Result, Step};
use cofferdam_workspace::DiskWatch;
use rustix::process::{getpid, kill_current_process_group, kill_process};

use crate::backend::Guest;
use crate::egress::Egress;
use crate::journal::{Hit, Journal};
use crate::stdio::Relays;
use crate::watch::escape::Escape;
use crate::watch::{Attempt, Sensors};

const TICK: Duration = Duration::from_millis(250);
const FORWARDED: [Signal; 7] =
    [Signal::INT, Signal::TERM, Signal::QUIT, Signal::USR1, Signal::USR2, Signal::ALARM, Signal::HUP];

/// SIGIO says that a decoy is being opened.
const OWN: [Signal; 3] = [Signal::WINCH, Signal::TSTP, Signal::IO];

/// Keeps the signals that the supervisor watches from the calling thread.
pub(crate) fn leave_signals() -> std::io::Result<()> {
    signal::block(&[&FORWARDED[..], &OWN].concat())
}

pub(crate) fn watch_signals() -> std::io::Result<Signals> {
    // Reading or setting the terminal from the background then fails or proceeds, and does not stop us.
    signal::block(&[Signal::TTIN, Signal::TTOU])?;
    let forwarded =
        FORWARDED.into_iter().filter(|signal| *signal != Signal::HUP || !signal::is_ignored(*signal));
    Signals::watch(&forwarded.chain(OWN).collect::<Vec<_>>())
}

/// Delivers the rest of the output, and returns the end of the errors. That waits for the caller's reader, so
/// signals act again first.
pub(crate) fn deliver(relays: Relays) -> Result<Vec<u8>> {
    let _ = signal::unblock(&FORWARDED);
    relays.finish().step("pass on the command's output")
}

pub(crate) struct Supervisor {
    pub guest: Guest,
    pub signals: Signals,
    pub relays: Relays,
    pub egress: Option<Egress>,
    /// When to kill the command but not its guest, which still has changes to send.
    pub deadline: Option<Instant>,
    pub disks: Vec<DiskWatch>,
    pub journal: Journal,
    pub sensors: Sensors,
    pub decoys: Vec<String>,
    /// A refused call in a guest waits for its answer.
    pub guest_waits: bool,
    pub proxy_escaped: bool,
}

impl Supervisor {
    /// Starts the command and returns once nothing of the sandbox is left. Signals are still held.
    /// `meanwhile` is for chores that should not delay the start.
    pub fn run(mut self, meanwhile: impl FnOnce()) -> (Journal, Relays, Option<Escape>) {
        self.tell(&Request::Go);
        meanwhile();
        if let Err(failure) = self.attend() {
            self.journal.fail(self.guest.explain(failure));
        }
        self.guest.jail.stop();
        self.close_egress();
        let escaped = self.guest.end().or(self.proxy_escaped.then_some("the proxy"));
        self.sense();
        // These were meant for the sandbox, and must not end this process before the log is closed.
        while self.signals.take().is_some() {}
        // It is too late to freeze.
        self.journal.settle_freeze(Action::Kill);
        self.journal.interrupt_typed =
            self.relays.terminal.as_ref().is_some_and(|terminal| terminal.interrupt_typed());
        (self.journal, self.relays, escaped.map(|who| self.guest.escape(who)))
    }

    fn close_egress(&mut self) {
        self.proxy_escaped |=
            self.egress.take().is_some_and(|egress| egress.finish(|event| self.journal.egress(event)));
    }

    fn attend(&mut self) -> Result<()> {
        let (mut agent_speaks, idle) = (true, std::sync::Once::new());
        let mut next_tick = Instant::now() + TICK;
        while !self.journal.has_failed() && self.respond()? {
            let [calls, denials] = self.sensors.sources();
            let agent = agent_speaks.then(|| self.guest.agent.as_fd());
            let sources = [
                Some(self.signals.as_fd()),
                agent,
                Some(self.guest.jail.as_fd()),
                self.egress.as_ref().map(AsFd::as_fd),
                calls,
                denials,
                self.egress.as_ref().and_then(|egress| egress.published.source()),
            ];
            let timeout = next_tick.saturating_duration_since(Instant::now());
            let [signalled, agent, jail, egress, called, denied, knocked] =
                readable(sources, Some(timeout)).step("watch the sandbox")?;
            if signalled {
                self.on_signals()?;
            }
            if signalled || called || denied {
                self.sense();
            }
            // Before the agent, whose stream may start the proxy and so change what is readable.
            if let Some(event) =
                self.egress.as_mut().filter(|_| egress).map(Egress::advance).transpose()?.flatten()
            {
                self.journal.egress(event);
            }
            if knocked {
                self.on_published();
            }
            if agent {
                agent_speaks = self.on_agent()?;
            }
            if jail {
                match self.guest.jail.next_notice()? {
                    Notice::LimitHit(resource) => self.journal.hit(resource.into()),
                    Notice::Ended(ending) => {
                        // The agent is dead, so what it said last is all there to read.
                        while agent_speaks && self.on_agent()? {}
                        if !self.journal.is_explained() {
                            return Err(Failure::new(
                                "keep the sandbox and its agent running",
                                format_args!("it {ending}"),
                            ));
                        }
                        break;
                    }
                }
            }
            if self.deadline.take_if(|deadline| Instant::now() >= *deadline).is_some() {
                self.journal.hit(Hit::Time);
                // The kill is only a request, so a guest that ignores it at least loses its way out.
                self.close_egress();
                self.tell(&Request::Signal(Signal::KILL.as_raw()));
            }
            if Instant::now() >= next_tick {
                self.on_tick()?;
                idle.call_once(cofferdam_sys::process::release_code);
                next_tick = Instant::now() + TICK;
            }
        }
        Ok(())
    }

    /// A request fails only when the agent has died or hangs. Either way the sandbox ends, and the loop sees why.
    fn tell(&self, request: &Request) {
        if self.guest.agent.send(request).is_err() {
            self.guest.jail.stop();
        }
    }

    /// Returns whether the agent may say more.
    fn on_agent(&mut self) -> Result<bool> {
        let mut fds = Vec::new();
        match self.guest.agent.receive_with().map(|(event, carried)| {
            fds = carried;
            event
        }) {
            Ok(Event::LookUp(name)) => {
                self.on_look_up(&name);
                return Ok(true);
            }
            Ok(Event::Stream(purpose)) => return self.on_stream(purpose, fds.pop()).map(|()| true),
            Ok(Event::Unanswered(ticket)) => {
                self.egress.iter_mut().for_each(|egress| drop(egress.published.take(ticket)));
                return Ok(true);
            }
            Ok(Event::Suspended) => {
                if self.relays.terminal.as_ref().is_some_and(|terminal| terminal.suspend_typed()) {
                    self.suspend(|| kill_current_process_group(Signal::TSTP))?;
                }
                return Ok(true);
            }
            Ok(Event::Finishing) => {
                self.deadline = None;
                self.close_egress();
                return Ok(true);
            }
            Ok(Event::LimitHit(limit)) => {
                self.journal.hit(limit.into());
                return Ok(true);
            }
            Ok(Event::Ended(ending)) => self.journal.command_ended(ending),
            Ok(Event::Failed(cause)) => {
                return Err(Failure::new(
                    "run the command",
                    cofferdam_policy::printable(cause.as_bytes(), 300),
                ));
            }
            Ok(Event::Refused(call)) => {
                self.guest_waits = self.guest.behind.is_some();
                self.journal.attempt(Attempt::Call(call));
                return Ok(true);
            }
            Ok(Event::Touched(index)) if usize::from(index) < self.decoys.len() => {
                self.journal.attempt(Attempt::Decoy(self.decoys[usize::from(index)].clone()));
                return Ok(true);
            }
            Ok(Event::Malformed(cause)) => self.journal.malformed(&cause),
            Ok(Event::Ready | Event::Touched(_)) => self.journal.malformed("it spoke out of turn"),
            Err(error @ (ChannelError::Malformed | ChannelError::TooLong { .. })) => {
                self.journal.malformed(&error.to_string())
            }
            // A guest's kernel or VMM has ended, or will now, and the jail's keeper says how.
            Err(ChannelError::Closed) if self.guest.behind.is_some() => {
                drop(readable([Some(self.guest.jail.as_fd())], Some(20 * TICK)))
            }
            Err(ChannelError::Closed) => {}
            Err(error) => return Err(Failure::new("hear from the agent", error)),
        }
        self.guest.jail.stop();
        Ok(false)
    }

    fn on_signals(&mut self) -> Result<()> {
        while let Some(signal) = self.signals.take() {
            match signal {
                Signal::WINCH => self.resize(),
                Signal::IO => {}
                Signal::TSTP => {
                    self.tell(&Request::Signal(signal.as_raw()));
                    self.suspend(|| kill_process(getpid(), Signal::TSTP))?;
                }
                _ => self.tell(&Request::Signal(signal.as_raw())),
            }
        }
        Ok(())
    }

    fn resize(&self) {
        if let Some(terminal) = &self.relays.terminal {
            self.tell(&Request::Resize(terminal.size()));
        }
    }

    /// Stops this process by `raise`, and resumes the command when the shell resumes us.
    fn suspend(&mut self, raise: impl FnOnce() -> rustix::io::Result<()>) -> Result<()> {
        self.relays.terminal.iter_mut().for_each(|terminal| terminal.release());
        let stopped = raise().map_err(Into::into).and_then(|()| signal::unblock(&[Signal::TSTP]));
        stopped.and_then(|()| signal::block(&[Signal::TSTP])).step("suspend")?;
        self.take_terminal()?;
        self.resize();
        self.tell(&Request::Signal(Signal::CONT.as_raw()));
        Ok(())
    }

    fn take_terminal(&mut self) -> Result<()> {
        self.relays.attend_terminal().step("set up the terminal")
    }

    fn on_tick(&mut self) -> Result<()> {
        let limit = self.journal.disk_limit();
        if self.disks.iter_mut().any(|disk| disk.exceeds(limit)) {
            self.disks.clear();
            self.journal.hit(Hit::SharedDisk);
            self.guest.jail.stop();
        }
        self.sense();
        self.journal.raise_due();
        self.take_terminal()
    }
}
