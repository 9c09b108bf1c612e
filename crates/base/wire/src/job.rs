//! The work that a long-lived sandbox's init takes on. The rule about change in [`crate::init`] holds here too.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

use crate::command::{Command, Ending, WindowSize};

/// Random, so that no job that lives on in a snapshot is taken for a later one.
pub type JobId = u64;

/// With [`TERMINATE`], it stands for every process of the workload, also under a sandbox's one command.
pub const ALL_JOBS: JobId = 0;

/// In place of a signal's number: send SIGTERM, and report the job's end only once its whole group is gone.
/// An init in an earlier release's snapshot ignores it, and its job is then killed after the grace.
pub const TERMINATE: i32 = -15;

/// How long a command that has timed out has between SIGTERM and SIGKILL.
pub const TERM_GRACE: std::time::Duration = std::time::Duration::from_secs(5);

/// Of jobs and errands at once.
pub const MAX_JOBS: usize = 128;

#[derive(Debug, Serialize, Deserialize)]
pub enum JobRequest {
    /// Run it in a session of its own.
    Start(Command),
    Signal(i32),
    Resize(WindowSize),
    /// As `Start`, with no streams, and no word of its end.
    Detach(Command),
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum JobEvent {
    /// Carries the streams, in the order of `Event::Ready`.
    Started {
        pid: u32,
    },
    /// All that the job wrote is in its streams by now.
    Ended(Ending),
    Failed(String),
}

/// Work on files, which init does itself, so that an image needs no tools.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Transfer {
    /// Send an archive of this path.
    Pack(OsString),
    /// Take an archive, put it at or in this path as `cp -r` would, and tell the outcome.
    Unpack(OsString),
    /// In a microVM: send the changes to the host's files.
    Changes,
}
