//! What a keeper is told, and what it reports.

use cofferdam_wire::{Failure, Message};
use serde::{Deserialize, Serialize};

use crate::plan::JailPlan;

#[derive(Serialize, Deserialize)]
pub(crate) enum KeeperRequest {
    /// Carries the descriptors for the role.
    Start(Box<JailPlan>),
    Stop,
    Freeze,
    Thaw,
    /// Carries a pipe for the archive of what was written at or beneath this path.
    Pack(String),
    /// Carries a channel for the answer.
    Measure,
    /// End the jail after this time, in place of the plan's.
    SetLifetime(std::time::Duration),
    /// Watch the limits closely, as for a jail that is at work.
    Stir,
    /// Carries a pipe, which is closed once every limit that has been hit is reported.
    Check,
}

impl Message for KeeperRequest {
    const MAX_BYTES: usize = 16 << 20;
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Report {
    /// Carries the seccomp listener and the leased decoys, where the layers say that there are any.
    Started(Layers),
    Failed(Failure),
    LimitHit(Resource),
    /// Every process of the jail is gone, and so are its cgroups.
    Ended(Ending),
}

impl Message for Report {
    const MAX_BYTES: usize = 64 << 10;
}

/// What took effect. Every layer that is not listed here is in force in any jail that started.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Layers {
    /// Of the first process, as the keeper sees it.
    pub pid: i32,
    pub host_uid: u32,
    /// `None` in a jail that nests another sandbox.
    pub landlock_abi: Option<i32>,
    /// The setuid and setgid bits are refused, because a writable mount is id-mapped.
    pub set_id_refused: bool,
    pub reports_calls: bool,
    pub leases_decoys: bool,
    pub memory: Enforcement,
    pub pids: Enforcement,
    pub cpu: Enforcement,
    /// Why a limit fell back from a cgroup.
    pub fallback: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Enforcement {
    CgroupV1,
    CgroupV2,
    /// The keeper counts, and kills.
    Polling,
    Rlimit,
    None,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Resource {
    Memory,
    Pids,
    Cpu,
    Scratch,
    Time,
}

/// How the jail's first process ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ending {
    Exited(i32),
    Signalled(i32),
}

impl std::fmt::Display for Ending {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Exited(status) => write!(formatter, "exited with status {status}"),
            Self::Signalled(libc::SIGSYS) => write!(formatter, "made a system call that its filter forbids"),
            Self::Signalled(signal) => write!(formatter, "was killed by signal {signal}"),
        }
    }
}

impl Ending {
    pub const BROKE_FILTER: Self = Self::Signalled(libc::SIGSYS);
}
