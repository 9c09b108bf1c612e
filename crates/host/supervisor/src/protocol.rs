//! What a command and a warden say to each other.
//!
//! A warden may outlive an upgrade of the binary, so a variant is only ever appended, and no field changes.

use std::ffi::OsString;
use std::time::Duration;

use cofferdam_events::Access;
use cofferdam_state::registry::End;
use cofferdam_state::snapshot::Depth;
use cofferdam_wire::init::{Ending, Pipe, Streams, WindowSize};
use cofferdam_wire::job::Transfer;
use cofferdam_wire::{ErrorKind, Failure, Message};
use serde::{Deserialize, Serialize};

/// The version that this release's wardens speak. Each writes it in its sandbox's record.
pub(crate) const VERSION: u32 = 3;

/// The first argument of a warden's own process. The second is the version that its starter speaks.
pub(crate) const WARDEN_ARGUMENT: &str = "__warden";

/// A new warden's first message.
#[derive(Serialize, Deserialize)]
pub(crate) enum StartRequest {
    /// A [`cofferdam_blueprint::Spec`], as JSON.
    Create(String),
    Fork {
        parent: String,
        name: Option<String>,
        snapshot: String,
        depth: Depth,
        /// In place of the parent's, as JSON.
        policy: Option<String>,
    },
    /// Start a stopped sandbox from one of its snapshots.
    Revive { id: String, snapshot: String, depth: Depth },
    /// Boot on the disk of a microVM that was killed, only to store its changes.
    Recover(String),
    /// Start a stopped sandbox with the changes that it holds.
    Restart(String),
}

impl Message for StartRequest {
    const MAX_BYTES: usize = 16 << 20;
}

/// A command to run in a long-lived sandbox.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Exec {
    pub arguments: Vec<OsString>,
    /// On top of the sandbox's own.
    pub environment: Vec<(OsString, OsString)>,
    /// A relative one starts at the sandbox's own.
    pub directory: Option<OsString>,
    pub timeout: Option<Duration>,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum ControlRequest {
    /// Answered by `Started` and then `Ended`. With no streams the job is detached, and has no `Ended`. Any other
    /// is killed if its connection closes.
    Exec(Exec, Option<Streams>),
    Signal(i32),
    Resize(WindowSize),
    /// Answered by `Started`, with the stream.
    Transfer(Transfer),
    /// Answered by `Text`, which is JSON.
    Inspect,
    Pause,
    Resume,
    /// Answered by `Text`, which is its name. One that is given none lasts as long as the connection.
    Snapshot(Option<String>, Depth),
    Rollback(String, Depth),
    Grant(String, Duration),
    Revoke(String),
    /// The warden's own, with its secrets, for a fork's.
    Environment,
    /// Answered by `Over`.
    Stop,
    /// Carries outputs to read and drop. It has no answer.
    Discard,
    /// Answered by `Started`, with a connection to this port inside if anything listens.
    Dial(u16),
    /// The `allow` and `deny` lists, as JSON.
    SetLists(String),
    /// From someone who acts for the workload. It is refused while an alert has the sandbox frozen.
    UnlessFrozen(Box<ControlRequest>),
    /// Put off the timeout. Answered by `Expires`.
    Extend(Duration),
    /// End as at the timeout. Answered by `Over`.
    TimeOut,
    /// Write the record again, since it cannot be read.
    MendRecord,
    ExecWithPipes(Exec, Option<Streams>, Vec<Pipe>),
    /// As `Inspect`, from someone who can answer questions.
    Watch,
    /// To the question with this id.
    Answer(u64, Answer),
    /// Write a tenant's request to the log.
    Record(Access),
    /// A served sandbox's own end, which holds even while no server runs.
    SetEnd(End),
    /// Save a served sandbox for a pause. Answered by `Over`, or by `Done` if it is held still instead, because its
    /// memory was asked for and could not be saved.
    Suspend(Depth),
    /// As `Inspect`, with only the state and the timeout.
    Glance,
}

/// Whether a sandbox may connect to a host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Answer {
    No,
    /// Until the connections that are waiting have ended.
    Once,
    For(Duration),
    /// Always, in this workspace.
    Workspace,
    /// Always, with the sandbox's first profile.
    Profile,
}

impl std::fmt::Display for Answer {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::No => formatter.write_str("no"),
            Self::Once => formatter.write_str("once"),
            Self::For(time) => write!(formatter, "for {}", humantime::format_duration(*time)),
            Self::Workspace => formatter.write_str("workspace"),
            Self::Profile => formatter.write_str("profile"),
        }
    }
}

impl ControlRequest {
    /// The first version whose wardens know it. All of them know `Stop`.
    pub fn since(&self) -> u32 {
        match self {
            Self::Extend(_)
            | Self::TimeOut
            | Self::MendRecord
            | Self::ExecWithPipes(..)
            | Self::Watch
            | Self::Answer(..)
            | Self::Record(_)
            | Self::SetEnd(_)
            | Self::Suspend(_) => 2,
            Self::Glance => 3,
            Self::UnlessFrozen(request) => request.since(),
            _ => 1,
        }
    }
}

impl Message for ControlRequest {
    const MAX_BYTES: usize = 4 << 20;
}

#[derive(Serialize, Deserialize)]
pub(crate) enum ControlResponse {
    /// With lines for the caller.
    Done(Vec<String>),
    Failed(Failure),
    Text(String),
    /// With the process's id inside.
    Started(u32),
    Ended {
        ending: Ending,
        is_late: bool,
        lines: Vec<String>,
    },
    /// The sandbox is gone, or has been rolled back.
    Over {
        status: u8,
        lines: Vec<String>,
    },
    Environment(Vec<(OsString, OsString)>),
    /// To a request: the sandbox's id, and lines for the caller.
    Ready(String, Vec<String>),
    Expires(std::time::SystemTime),
    /// A failure that a caller can act on.
    Refused(ErrorKind, Failure),
}

impl ControlResponse {
    pub fn refusal(failure: Failure) -> Self {
        match failure.kind() {
            ErrorKind::Other => Self::Failed(failure),
            kind => Self::Refused(kind, failure),
        }
    }
}

impl Message for ControlResponse {
    const MAX_BYTES: usize = 16 << 20;
}
