//! The loop for a sandbox with one command, which has the caller's streams and signals.

use std::time::Instant;

use cofferdam_policy::Action;
use cofferdam_sys::signal::Signal;
use cofferdam_wire::init::{Event, Request};
use cofferdam_wire::job::TERM_GRACE;
use cofferdam_wire::{Result, Step};
use rustix::process::{getpid, kill_current_process_group, kill_process};
use serde_json::json;

use super::Supervisor;
use crate::journal::Hit;
use crate::stdio::Relays;

pub(crate) struct Foreground<'a> {
    pub supervisor: &'a mut Supervisor,
    pub relays: &'a mut Relays,
    /// The command has timed out, so the supervisor's next time to wake is the end of the grace.
    pub is_in_grace: bool,
}

impl Foreground<'_> {
    pub fn attend(&mut self) -> Result<()> {
        while self.supervisor.is_alive() {
            if self.supervisor.journal.verdict() == Action::Freeze {
                let decision = self.hold()?;
                self.supervisor.journal.settle(decision);
                continue;
            }
            self.supervisor.release();
            let turn = self.supervisor.turn(None)?;
            turn.signals.into_iter().try_for_each(|signal| self.on_signal(signal))?;
            match turn.event {
                Some((Event::Finishing, _)) => self.supervisor.wake_at = None,
                Some((Event::Suspended, _))
                    if self.relays.terminal.as_ref().is_some_and(|terminal| terminal.suspend_typed()) =>
                {
                    self.suspend(|| kill_current_process_group(Signal::TSTP))?;
                }
                _ => {}
            }
            if self.supervisor.take_wake_up() {
                self.on_time_up();
            }
            if turn.has_ticked {
                self.take_terminal()?;
            }
        }
        Ok(())
    }

    /// Both steps are only requests. A guest that ignores them has lost its way out, and its keeper ends it.
    fn on_time_up(&mut self) {
        if std::mem::replace(&mut self.is_in_grace, true) {
            self.supervisor.tell(&Request::Finish);
        } else {
            self.supervisor.time_out();
            self.supervisor.wake_at = Some(Instant::now() + TERM_GRACE);
        }
    }

    fn on_signal(&mut self, signal: Signal) -> Result<()> {
        if signal == Signal::WINCH {
            self.resize();
            return Ok(());
        }
        self.supervisor.tell(&Request::Signal(signal.as_raw()));
        if signal == Signal::TSTP { self.suspend(|| kill_process(getpid(), Signal::TSTP)) } else { Ok(()) }
    }

    fn resize(&self) {
        if let Some(terminal) = &self.relays.terminal {
            self.supervisor.tell(&Request::Resize(terminal.size()));
        }
    }

    fn suspend(&mut self, raise: impl FnOnce() -> rustix::io::Result<()>) -> Result<()> {
        self.relays.suspend(raise).step("suspend")?;
        self.resize();
        self.supervisor.tell(&Request::Signal(Signal::CONT.as_raw()));
        Ok(())
    }

    fn take_terminal(&mut self) -> Result<()> {
        self.relays.attend_terminal().step("set up the terminal")
    }

    /// Keeps the sandbox frozen until the operator decides, or its time is up. Returns what is to become of it.
    fn hold(&mut self) -> Result<Action> {
        self.supervisor.set_frozen(true);
        // So that Ctrl-C reaches this process.
        self.relays.terminal.iter_mut().for_each(|terminal| terminal.release());
        let (own, first) = (std::process::id(), self.supervisor.guest.jail.layers().pid);
        self.supervisor.journal.record("sandbox.freeze", json!({}));
        self.supervisor.journal.notifier.say(format!(
            "the sandbox is frozen; its first process is {first}. Resume it with `kill -USR1 {own}`, \
             or end it with Ctrl-C or `kill {own}`"
        ));
        loop {
            let signals = self.supervisor.turn(None)?.signals;
            let is_ended = [Signal::INT, Signal::TERM, Signal::HUP, Signal::QUIT]
                .iter()
                .any(|signal| signals.contains(signal));
            if self.supervisor.take_wake_up() {
                self.supervisor.journal.hit(Hit::Time);
                return Ok(Action::Kill);
            } else if is_ended || !self.supervisor.is_alive() {
                return Ok(Action::Kill);
            } else if signals.contains(&Signal::USR1) {
                break;
            }
        }
        self.supervisor.journal.record("sandbox.resume", json!({}));
        self.take_terminal()?;
        self.supervisor.set_frozen(false);
        Ok(Action::Log)
    }
}
