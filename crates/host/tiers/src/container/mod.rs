//! The container tier: init is the jail's first process, and the workload runs on the host's kernel.

use std::os::fd::AsFd;

use cofferdam_blueprint::{Blueprint, Capabilities, Guards, OwnBinary, Owning, Spec, entries};
use cofferdam_jail::{Debugging, Entry, Filter, JailPlan, Kind, Launcher};
use cofferdam_wire::{Channel, Result, Step};

use crate::error::BootResult;
use crate::guest::Guest;
use crate::resources::{PATIENCE, resources};
use crate::tier::{JailTemplate, Tier, restore_files, spill};

pub(crate) const CAPABILITIES: Capabilities = Capabilities {
    outer_process: "the workload",
    outer_filter: "the workload's filter",
    has_own_kernel: false,
    copies_shares: false,
    needs_image: false,
    needs_kvm: false,
    has_landlock: true,
    debugging: Debugging::Allowed,
    has_several_users: true,
    owners: Owning::InJail,
    can_nest: false,
    own_binary: OwnBinary::Absent,
};

struct Container(Launcher);

pub(crate) fn open(spec: &Spec) -> Result<Box<dyn Tier>> {
    Ok(Box::new(Container(Launcher::new(&resources(spec))?)))
}

fn plan(blueprint: &Blueprint, guards: &Guards) -> JailPlan {
    let mut plan = JailPlan::closed(cofferdam_init::ROLE, Filter::Workload);
    (plan.uid, plan.gid) = (blueprint.account.uid, blueprint.account.gid);
    plan.manages_packages = plan.uid == 0;
    plan.groups.clone_from(&blueprint.account.groups);
    plan.debugging = blueprint.debugging();
    plan.entries = entries(blueprint);
    guards.guard(&mut plan.entries, blueprint);
    plan.entries.extend(["/proc/keys", "/proc/cmdline"].map(|path| Entry::new(path, Kind::Hide)));
    (plan.gating, plan.resources) = (guards.gating, resources(&blueprint.spec));
    (plan.reports_calls, plan.audits_files) = (true, blueprint.audits_files);
    plan.shows_calls = blueprint.spec.shows_calls;
    plan.decoys.clone_from(&blueprint.decoys);
    blueprint.spec.weaken(&mut plan);
    plan
}

impl Tier for Container {
    fn jail_template(&self, blueprint: &Blueprint, guards: &Guards) -> Result<JailTemplate> {
        Ok(JailTemplate { plan: plan(blueprint, guards), program: None, root: "/", _staging: None })
    }

    fn boot(self: Box<Self>, blueprint: &Blueprint, guards: &Guards) -> BootResult<Guest> {
        let (init, socket) = Channel::pair().step("make init's channel")?;
        let mut plan = plan(blueprint, guards);
        let (archive, spill) = (restore_files(blueprint, &mut plan)?, spill(&mut plan)?);
        let fds: Vec<_> = [socket.as_fd()].into_iter().chain(archive.as_ref().map(AsFd::as_fd)).collect();
        let jail = self.0.launch(plan, &fds)?;
        Ok(Guest {
            init: init.with_patience(PATIENCE),
            jail,
            virtualizer: None,
            boot_time: PATIENCE,
            copy_back: None,
            mirror: None,
            spill,
            snapshotter: None,
            is_restored: false,
            is_warm: false,
        })
    }
}
