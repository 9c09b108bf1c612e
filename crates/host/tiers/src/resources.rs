//! A policy's limits, as the resources of a jail.

use std::time::Duration;

use cofferdam_blueprint::Spec;
use cofferdam_jail::{Enforce, Limit, Resources};
use cofferdam_policy::defaults;

/// How long init may take over any one message.
pub(crate) const PATIENCE: Duration = Duration::from_secs(30);

/// The supervisor ends a sandbox at its timeout. The keeper does so this much later, if the supervisor is suspended.
pub(crate) const OVERTIME: Duration = cofferdam_wire::job::TERM_GRACE.saturating_add(Duration::from_secs(1));

/// How long a guest that works on a copy may take, past its timeout, to send its changes back.
pub const COPY_BACK_TIME: Duration = Duration::from_mins(5);

/// The limits as numbers.
#[derive(Clone, Copy)]
pub(crate) struct Amounts {
    pub memory: u64,
    /// With one more for init.
    pub pids: u64,
    pub disk: u64,
    pub time: Duration,
}

impl Amounts {
    pub fn of(spec: &Spec) -> Self {
        let limits = spec.policy.effective_limits();
        Self {
            memory: limits.memory.unwrap_or(defaults::MEMORY).bytes(),
            pids: limits.pids.unwrap_or(defaults::PIDS).count() + 1,
            disk: limits.disk.unwrap_or(defaults::DISK).bytes(),
            time: limits.timeout.unwrap_or(defaults::TIMEOUT).duration(),
        }
    }
}

/// The resources of a jail in which the workload's own processes and memory count.
pub(crate) fn resources(spec: &Spec) -> Resources {
    let (asked, Amounts { memory, pids, disk, time }) = (spec.policy.limits, Amounts::of(spec));
    // A stranger's limits must hold against one who tries to get round them, which takes a cgroup.
    let limit = |value, asked, otherwise| {
        Some(Limit { value, enforce: if asked && spec.is_served { Enforce::Cgroup } else { otherwise } })
    };
    Resources {
        memory_bytes: limit(memory, asked.memory.is_some(), Enforce::CgroupOrPolling),
        pids: limit(pids, asked.pids.is_some(), Enforce::CgroupOrRlimit),
        cpu_thousandths: asked.cpus.map(|cpus| Limit { value: cpus.thousandths(), enforce: Enforce::Cgroup }),
        // Scratch files are memory.
        scratch_bytes: disk.min(memory),
        // A file may be far longer than what it holds, as .NET's 2 TiB of code is.
        file_bytes: u64::MAX,
        reserved_bytes: disk,
        descriptors: 0,
        lifetime: Some(time + OVERTIME),
    }
}
