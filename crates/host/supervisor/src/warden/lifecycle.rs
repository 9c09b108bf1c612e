//! The phases of a live sandbox, whether `run` or `create` started it, and what moves it between them.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    Running,
    /// Its owner has held it still.
    Paused,
    /// An alert has held it still.
    Frozen,
    /// It has timed out, and its processes have had SIGTERM.
    Terminating,
    /// Its workload has ended by itself, and its last output and changes are on their way.
    Finishing,
    /// The same, after it was made to end.
    Stopping,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Trigger {
    Pause,
    Resume,
    /// An alert's action is `freeze`.
    Alert,
    TimeUp,
    Stop,
    /// The grace after SIGTERM has passed, or no process is left.
    GraceOver,
    /// The guest says that its workload is over.
    GuestDone,
}

/// What the warden does on the way to the next phase.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Effect {
    Nothing,
    /// Tell whoever asked that the sandbox is stopping.
    Refuse,
    Hold,
    Freeze,
    Release,
    /// Close egress, and send SIGTERM.
    Terminate,
    /// Close egress, end the workload, and collect its changes.
    Finish,
    /// End it as an alert's `kill` does. What an alert has frozen never runs again unless its owner resumes it.
    Kill,
}

impl Phase {
    #[rustfmt::skip]
    pub fn after(self, trigger: Trigger) -> (Self, Effect) {
        use Effect::{Finish, Freeze, Hold, Kill, Nothing, Refuse, Release, Terminate};
        use Phase::{Finishing, Frozen, Paused, Running, Stopping, Terminating};
        use Trigger::{Alert, GraceOver, GuestDone, Pause, Resume, Stop, TimeUp};
        match (self, trigger) {
            (Running,                            Pause)            => (Paused,      Hold),
            (Paused | Frozen,                    Resume)           => (Running,     Release),
            (Running | Paused | Finishing,       Alert)            => (Frozen,      Freeze),
            (Running | Paused,                   TimeUp)           => (Terminating, Terminate),
            (Running | Paused,                   Stop)             => (Stopping,    Finish),
            (Frozen,                             TimeUp | Stop)    => (Stopping,    Kill),
            (Running,                            GuestDone)        => (Finishing,   Nothing),
            (Finishing,                          Stop)             => (Stopping,    Nothing),
            (Terminating,                        GraceOver | Stop) => (Stopping,    Finish),
            (Terminating,                        GuestDone)        => (Stopping,    Nothing),
            (Terminating | Stopping,             Alert)            => (Stopping,    Kill),
            (Terminating | Finishing | Stopping, Pause | Resume)   => (self,        Refuse),
            _                                                      => (self,        Nothing),
        }
    }

    pub fn is_ending(self) -> bool {
        matches!(self, Self::Terminating | Self::Finishing | Self::Stopping)
    }

    /// As `inspect` and `ls` show it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Paused => "paused",
            Self::Frozen => "frozen",
            Self::Terminating | Self::Finishing | Self::Stopping => "stopping",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Phase::{Frozen, Paused, Running, Stopping, Terminating};
    use super::Trigger::{Alert, GraceOver, GuestDone, Pause, Resume, Stop, TimeUp};
    use super::*;

    const TRIGGERS: [Trigger; 7] = [Pause, Resume, Alert, TimeUp, Stop, GraceOver, GuestDone];

    #[test]
    fn only_a_resume_lets_a_frozen_workload_run() {
        for trigger in TRIGGERS.into_iter().filter(|trigger| *trigger != Resume) {
            assert!(
                matches!(Frozen.after(trigger), (Frozen, Effect::Nothing) | (_, Effect::Kill)),
                "{trigger:?}"
            );
        }
    }

    #[test]
    fn a_freeze_at_the_very_end_discards_nothing() {
        assert_eq!(Running.after(GuestDone).0.after(Alert), (Frozen, Effect::Freeze));
    }

    #[test]
    fn every_phase_ends_at_its_time_and_no_end_is_undone() {
        for phase in [Running, Paused, Frozen, Terminating, Stopping] {
            assert_eq!(phase.after(TimeUp).0.after(GraceOver).0, Stopping);
            assert!(!phase.is_ending() || TRIGGERS.iter().all(|trigger| phase.after(*trigger).0.is_ending()));
        }
    }
}
