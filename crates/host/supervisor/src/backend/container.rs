//! The container tier: the agent is the jail's first process, and the workload runs on the host's kernel.

use std::os::fd::AsFd;

use cofferdam_jail::{Entry, Filter, JailPlan, Kind, Launcher};
use cofferdam_wire::{Channel, Result, Step};

use super::{Attempted, Backend, Guest, PATIENCE, Vacancy, resources, restore_files};
use crate::Spec;
use crate::blueprint::Blueprint;
use crate::view::{Guards, entries};

pub(super) struct Container(Launcher);

impl Container {
    pub fn new(spec: &Spec) -> Result<Self> {
        Launcher::new(&resources(spec)).map(Self)
    }
}

fn plan(blueprint: &Blueprint, guards: &Guards) -> JailPlan {
    let mut plan = JailPlan::closed(cofferdam_init::ROLE, Filter::Workload);
    (plan.uid, plan.gid) = (blueprint.account.uid, blueprint.account.gid);
    plan.manages_packages = plan.uid == 0;
    plan.entries = entries(blueprint);
    plan.entries.extend(guards.entries(&blueprint.view));
    plan.entries.extend(["/proc/keys", "/proc/cmdline"].map(|path| Entry::new(path, Kind::Hide)));
    plan.resources = resources(&blueprint.spec);
    (plan.reports_calls, plan.audits_files) = (true, blueprint.audit_feed.is_some());
    plan.shows_calls = blueprint.spec.is_learning;
    plan.decoys.clone_from(&blueprint.decoys);
    blueprint.spec.weaken(&mut plan);
    plan
}

impl Backend for Container {
    fn vacancy(&self, blueprint: &Blueprint, guards: &Guards) -> Result<Vacancy> {
        Ok(Vacancy { plan: plan(blueprint, guards), program: None, root: "/", _staging: None })
    }

    fn boot(self: Box<Self>, blueprint: &Blueprint, guards: &Guards) -> Attempted<Guest> {
        let (agent, socket) = Channel::pair().step("make the agent's channel")?;
        let mut plan = plan(blueprint, guards);
        let archive = restore_files(blueprint, &mut plan)?;
        let fds: Vec<_> = [socket.as_fd()].into_iter().chain(archive.as_ref().map(AsFd::as_fd)).collect();
        let jail = self.0.launch(plan, &fds)?;
        Ok(Guest {
            agent: agent.with_patience(PATIENCE),
            jail,
            behind: None,
            boot_time: PATIENCE,
            copy_back: None,
            saver: None,
            is_warm: false,
        })
    }
}
