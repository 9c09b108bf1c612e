//! Carries out the effects in the lifecycle's table, and watches the times that trigger them.

use std::time::{Duration, Instant, SystemTime};

use cofferdam_events::Event as LogEvent;
use cofferdam_policy::Action;
use cofferdam_state::registry::Record;
use cofferdam_tiers::COPY_BACK_TIME;
use cofferdam_wire::init::{Ending, Request};
use cofferdam_wire::job::TERM_GRACE;
use cofferdam_wire::{Failure, Result};

use super::Warden;
use super::lifecycle::{Effect, Phase, Trigger};
use crate::journal::Hit;

/// The furthest that `extend` may put the end, as for `--timeout`.
const MAX_TIME_LEFT: Duration = Duration::from_hours(365 * 24);

pub(super) fn stopping() -> Failure {
    Failure::new("use the sandbox", "it is stopping").of_kind(cofferdam_wire::ErrorKind::Stopped)
}

impl Warden {
    /// The only way in which the phase changes, but for a rollback, which starts it anew.
    pub(super) fn apply(&mut self, trigger: Trigger) -> Result<()> {
        let (before, (after, effect)) = (self.phase, self.phase.after(trigger));
        self.phase = after;
        if after != before {
            self.phase_deadline = None;
        }
        match effect {
            Effect::Nothing => {}
            Effect::Refuse => return Err(stopping()),
            Effect::Hold => self.hold(LogEvent::SandboxPause {}),
            Effect::Freeze => self.hold(LogEvent::SandboxFreeze {}),
            Effect::Release => self.release()?,
            Effect::Terminate => {
                self.supervisor.close_egress();
                self.release()?;
                self.supervisor.time_out();
                self.phase_deadline = Some(Instant::now() + TERM_GRACE);
            }
            Effect::Finish => self.finish()?,
            Effect::Kill => {
                if trigger == Trigger::TimeUp {
                    self.supervisor.journal.hit(Hit::Time);
                }
                self.supervisor.journal.settle(Action::Kill);
            }
        }
        // A command's output may wait for its reader for as long as the sandbox has time.
        if matches!(after, Phase::Finishing | Phase::Stopping)
            && before != after
            && (self.foreground.is_none() || trigger == Trigger::Stop)
        {
            self.phase_deadline = Some(Instant::now() + COPY_BACK_TIME);
        }
        Ok(())
    }

    fn hold(&mut self, event: LogEvent) {
        self.supervisor.set_frozen(true);
        self.supervisor.journal.record(event);
        self.tell_commands_of_hold();
        if let Some(foreground) = &mut self.foreground {
            foreground.announce_hold(self.phase, &mut self.supervisor);
        }
    }

    fn release(&mut self) -> Result<()> {
        if self.supervisor.progress.is_frozen {
            self.supervisor.journal.record(LogEvent::SandboxResume {});
            self.supervisor.journal.settle(Action::Log);
            if let Some(foreground) = &mut self.foreground {
                foreground.take_terminal()?;
            }
            self.supervisor.set_frozen(false);
        }
        for request in self.postponed.drain(..) {
            self.supervisor.tell(&request);
        }
        Ok(())
    }

    /// The guest is asked to finish only if it has changes or a command's output to send.
    fn finish(&mut self) -> Result<()> {
        self.supervisor.close_egress();
        if self.supervisor.guest.has_changes() || self.foreground.is_some() {
            self.release()?;
            self.supervisor.tell(&Request::Finish);
        } else {
            self.supervisor.journal.command_ended(Ending::Exited(0));
            self.supervisor.progress.is_over = true;
        }
        Ok(())
    }

    /// Under `run`, the time that the host is asleep does not count.
    pub(super) fn time_left(&self) -> Duration {
        match &self.foreground {
            Some(foreground) => foreground.deadline.saturating_duration_since(Instant::now()),
            None => self.claim.record.time_left(),
        }
    }

    /// When [`Self::watch_time`] next has something to do.
    pub(super) fn next_deadline(&self) -> Option<Instant> {
        if self.phase.is_ending() {
            self.phase_deadline
        } else {
            Instant::now().checked_add(self.time_left())
        }
    }

    pub(super) fn watch_time(&mut self) -> Result<()> {
        let is_overdue = self.phase_deadline.is_some_and(|deadline| Instant::now() >= deadline);
        match self.phase {
            Phase::Finishing | Phase::Stopping if is_overdue => {
                Err(Failure::new("stop the sandbox in order", "it took too long, and was killed"))
            }
            Phase::Terminating if is_overdue || self.is_workload_gone && self.have_jobs_ended() => {
                self.apply(Trigger::GraceOver)
            }
            _ if self.time_left().is_zero() => self.apply(Trigger::TimeUp),
            _ => Ok(()),
        }
    }

    pub(super) fn extend(&mut self, by: Duration) -> Result<SystemTime> {
        let step = "put off the timeout";
        // Its egress may be closed already.
        if self.time_left().is_zero() {
            return Err(stopping());
        }
        if self.time_left().saturating_add(by) > MAX_TIME_LEFT {
            return Err(Failure::new(step, "the end would be over 365 days away").remedy("ask for less"));
        }
        let record = Record { expires: self.claim.record.expires + by, ..self.claim.record.clone() };
        let until = humantime::format_rfc3339_seconds(record.expires).to_string();
        self.supervisor.journal.record_order(LogEvent::SandboxExtend { until: until.clone() })?;
        // A full disk must not cost the owner the time to free it. `inspect` has the end from the warden.
        let _ = self.claim.folder.write(&record, false);
        self.claim.record = record;
        if let Some(foreground) = &mut self.foreground {
            foreground.deadline += by;
        }
        self.supervisor.journal.extend_timeout(by);
        self.supervisor.guest.set_time_left(self.time_left());
        Ok(self.claim.record.expires)
    }
}
