//! The container tier: the agent is the jail's first process, and the workload runs on the host's kernel.

use std::os::fd::AsFd;

use cofferdam_jail::{Enforce, Filter, JailPlan, Launcher, Limit, Resources};
use cofferdam_policy::{Limits, defaults};
use cofferdam_wire::{Channel, Result, Step};

use super::{Backend, Guest, PATIENCE};
use crate::Spec;
use crate::view::{Account, Guards, View, host_entries};

pub(super) struct Container {
    launcher: Launcher,
    resources: Resources,
}

impl Container {
    pub fn new(spec: &Spec) -> Result<Self> {
        let resources = resources(&spec.policy.limits);
        Ok(Self { launcher: Launcher::new(&resources)?, resources })
    }
}

impl Backend for Container {
    fn boot(self: Box<Self>, _: &Spec, view: &View, guards: &Guards) -> Result<Guest> {
        let account = Account::of_caller();
        let mut plan = JailPlan::closed(cofferdam_agent::ROLE, Filter::Workload);
        (plan.uid, plan.gid) = (account.uid, account.gid);
        plan.entries = host_entries(view, guards, account, &plan.hostname);
        plan.resources = self.resources;
        let (agent, socket) = Channel::pair().step("make the agent's channel")?;
        let jail = self.launcher.launch(plan, &[socket.as_fd()])?;
        Ok(Guest { agent: agent.with_patience(PATIENCE), jail })
    }
}

fn resources(limits: &Limits) -> Resources {
    let limit = |value, asked| {
        Some(Limit { value, enforce: if asked { Enforce::Cgroup } else { Enforce::CgroupOrRlimit } })
    };
    let memory = limits.memory.unwrap_or(defaults::MEMORY).bytes();
    let disk = limits.disk.unwrap_or(defaults::DISK).bytes();
    Resources {
        memory_bytes: limit(memory, limits.memory.is_some()),
        // One more for the agent.
        pids: limit(limits.pids.unwrap_or(defaults::PIDS).count() + 1, limits.pids.is_some()),
        cpu_thousandths: limits.cpus.and_then(|cpus| limit(cpus.thousandths(), true)),
        // Scratch files are memory, and an rlimit does not count them.
        scratch_bytes: disk.min(memory),
        file_bytes: disk,
        lifetime: Some(limits.timeout.unwrap_or(defaults::TIMEOUT).duration()),
    }
}
