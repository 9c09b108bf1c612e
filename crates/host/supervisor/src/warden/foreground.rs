//! The command of a `run`, which has the caller's streams, terminal and signals.

use std::time::Instant;

use cofferdam_stdio::Relays;
use cofferdam_sys::signal::Signal;
use cofferdam_wire::init::Request;
use cofferdam_wire::{Result, Step};
use rustix::process::{getpid, kill_current_process_group, kill_process};

use super::lifecycle::Phase;
use crate::supervise::Supervisor;

pub(super) struct Foreground {
    pub relays: Relays,
    /// When the command times out.
    pub deadline: Instant,
    pub tells_denials: bool,
}

impl Foreground {
    /// Passes a signal of the caller's on to the command.
    pub fn forward(&mut self, signal: Signal, supervisor: &Supervisor) -> Result<()> {
        if signal == Signal::WINCH {
            self.resize(supervisor);
            return Ok(());
        }
        supervisor.tell(&Request::Signal(signal.as_raw()));
        if signal == Signal::TSTP {
            self.suspend(supervisor, || kill_process(getpid(), Signal::TSTP))
        } else {
            Ok(())
        }
    }

    /// The command has stopped. If Ctrl-Z did that, the caller's shell gets its terminal back.
    pub fn on_suspended(&mut self, supervisor: &Supervisor) -> Result<()> {
        if self.relays.terminal.as_ref().is_some_and(|terminal| terminal.suspend_typed()) {
            self.suspend(supervisor, || kill_current_process_group(Signal::TSTP))?;
        }
        Ok(())
    }

    fn resize(&self, supervisor: &Supervisor) {
        if let Some(terminal) = &self.relays.terminal {
            supervisor.tell(&Request::Resize(terminal.size()));
        }
    }

    fn suspend(
        &mut self,
        supervisor: &Supervisor,
        raise: impl FnOnce() -> rustix::io::Result<()>,
    ) -> Result<()> {
        self.relays.suspend(raise).step("suspend")?;
        self.resize(supervisor);
        supervisor.tell(&Request::Signal(Signal::CONT.as_raw()));
        Ok(())
    }

    pub fn take_terminal(&mut self) -> Result<()> {
        self.relays.attend_terminal().step("set up the terminal")
    }

    /// Also gives the terminal back, so that Ctrl-C reaches this process.
    pub fn announce_hold(&mut self, phase: Phase, supervisor: &mut Supervisor) {
        if let Some(terminal) = &mut self.relays.terminal {
            terminal.release();
        }
        let (own, first) = (std::process::id(), supervisor.guest.jail.layers().pid);
        supervisor.journal.notifier.notes.say(format!(
            "the sandbox is {}; its first process is {first}. Resume it with `kill -USR1 {own}`, \
             or end it with Ctrl-C or `kill {own}`",
            phase.name()
        ));
    }
}
