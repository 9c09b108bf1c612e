//! Carries out what alerts call for, before the attempt that raised them returns to the workload.

use std::os::fd::AsFd;
use std::time::Instant;

use cofferdam_jail::Notice;
use cofferdam_policy::Action;
use cofferdam_sys::signal::Signal;
use cofferdam_sys::wait::readable;
use cofferdam_wire::agent::Request;
use cofferdam_wire::{Result, Step};
use serde_json::json;

use super::Supervisor;
use crate::journal::Hit;

impl Supervisor {
    pub(super) fn sense(&mut self) {
        self.sensors.attempts().into_iter().for_each(|attempt| self.journal.attempt(attempt));
    }

    /// Returns whether the sandbox may go on.
    pub(super) fn respond(&mut self) -> Result<bool> {
        if self.journal.verdict() == Action::Freeze {
            let decision = self.hold();
            self.journal.settle_freeze(*decision.as_ref().unwrap_or(&Action::Kill));
            decision?;
        }
        if self.journal.verdict() == Action::Kill || self.proxy_escaped {
            return Ok(false);
        }
        self.sensors.release();
        if std::mem::take(&mut self.guest_waits) {
            self.tell(&Request::Proceed);
        }
        Ok(true)
    }

    fn set_frozen(&mut self, frozen: bool) {
        self.guest.jail.set_frozen(frozen);
        // These hold what was already on its way out, and the shim times the guest.
        self.egress.iter_mut().for_each(|egress| egress.set_frozen(frozen));
        self.guest.behind.iter().for_each(|behind| behind.shim.set_frozen(frozen));
    }

    /// Keeps the sandbox frozen until the operator decides, or its time is up. Returns what is to become of it.
    fn hold(&mut self) -> Result<Action> {
        self.set_frozen(true);
        // So that Ctrl-C reaches this process.
        self.relays.terminal.iter_mut().for_each(|terminal| terminal.release());
        let (own, first) = (std::process::id(), self.guest.jail.layers().pid);
        self.journal.record("sandbox.freeze", json!({}));
        self.journal.courier.say(format!(
            "the sandbox is frozen; its first process is {first}. Resume it with `kill -USR1 {own}`, \
             or end it with Ctrl-C or `kill {own}`"
        ));
        loop {
            let left = self.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            let sources = [Some(self.signals.as_fd()), Some(self.guest.jail.as_fd())];
            match readable(sources, left).step("watch the frozen sandbox")? {
                [true, _] => match self.signals.take() {
                    Some(Signal::USR1) => break,
                    Some(Signal::INT | Signal::TERM | Signal::HUP | Signal::QUIT) => return Ok(Action::Kill),
                    _ => {}
                },
                [_, true] => match self.guest.jail.next_notice()? {
                    Notice::LimitHit(resource) => self.journal.hit(resource.into()),
                    Notice::Ended(_) => return Ok(Action::Kill),
                },
                _ => {
                    self.journal.hit(Hit::Time);
                    return Ok(Action::Kill);
                }
            }
        }
        self.journal.record("sandbox.resume", json!({}));
        self.take_terminal()?;
        self.set_frozen(false);
        Ok(Action::Log)
    }
}
