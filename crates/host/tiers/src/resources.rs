//! A policy's limits, as the resources of a jail.

use std::time::Duration;

use cofferdam_blueprint::Spec;
use cofferdam_jail::{Enforce, Limit, Resources};
use cofferdam_policy::defaults;

/// How long init may take over any one message.
pub(crate) const PATIENCE: Duration = Duration::from_secs(30);

/// The supervisor ends a sandbox at its timeout. The keeper does so this much later, if the supervisor is suspended.
pub(crate) const OVERTIME: Duration = cofferdam_wire::job::TERM_GRACE.saturating_add(Duration::from_secs(1));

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
    let falls_back = spec.limits_fall_back;
    let limit = |value, asked| {
        Some(Limit {
            value,
            enforce: if asked && !falls_back { Enforce::Cgroup } else { Enforce::CgroupOrRlimit },
        })
    };
    Resources {
        memory_bytes: limit(memory, asked.memory.is_some()),
        pids: limit(pids, asked.pids.is_some()),
        cpu_thousandths: asked.cpus.and_then(|cpus| limit(cpus.thousandths(), true)),
        // Scratch files are memory, and an rlimit does not count them.
        scratch_bytes: disk.min(memory),
        file_bytes: disk,
        lifetime: Some(time + OVERTIME),
    }
}
