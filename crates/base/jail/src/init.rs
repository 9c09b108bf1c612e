//! The jail's first process, from its fork until every layer is in force.

use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};

use cofferdam_wire::{Channel, Failure, Message, Result, Step};
use rustix::io::Errno;
use rustix::process::{DumpableBehavior, Resource, Rlimit, Signal, getrlimit, setrlimit};
use rustix::thread::{CapabilitySet, CapabilitySets};
use serde::{Deserialize, Serialize};

use crate::cgroup::{Cgroups, Controller};
use crate::gate::Parcel;
use crate::identity::{Identity, namespace_remedy};
use crate::plan::{Access, JailPlan, Kind, Network};
use crate::report::{Enforcement, Layers};
use crate::seccomp::{GatedFilter, Hearer};
use crate::{landlock, rootfs, seccomp};

/// From the keeper: the id maps are written.
#[derive(Serialize, Deserialize)]
pub(crate) struct Mapped;

impl Message for Mapped {
    const MAX_BYTES: usize = 0;
}

/// To the keeper. If all went well, it carries the scratch filesystem, the layer if any, `/proc` if memory is polled, and
/// then the sensors.
#[derive(Serialize, Deserialize)]
pub(crate) struct Outcome(pub Result<Layers>);

impl Message for Outcome {
    const MAX_BYTES: usize = 32 << 10;
}

pub(crate) struct Init<'a> {
    pub plan: &'a JailPlan,
    pub identity: &'a Identity,
    pub cgroups: &'a Cgroups,
    /// For each of the plan's sources, its tree if the keeper had to open it.
    pub trees: Vec<Option<OwnedFd>>,
    pub archive: Option<OwnedFd>,
    pub keeper: Channel<Outcome, Mapped>,
    pub gate: Option<Channel<Parcel, Parcel>>,
}

impl Init<'_> {
    /// The descriptors that must survive the fork. `confine` closes them all.
    pub fn descriptors(&self) -> Vec<RawFd> {
        let trees = self.trees.iter().flatten().chain(&self.archive).map(AsRawFd::as_raw_fd);
        let gate = self.gate.iter().map(|gate| gate.as_fd().as_raw_fd());
        trees.chain(gate).chain([self.keeper.as_fd().as_raw_fd()]).collect()
    }

    /// Builds every layer and tells the keeper. Only if this returns true may the role run.
    ///
    /// The report doubles as the check that the keeper outlived the setting of the parent-death signal.
    pub fn confine(mut self) -> bool {
        match self.build() {
            Ok((layers, fds)) => self
                .keeper
                .send_with(&Outcome(Ok(layers)), &fds.iter().map(AsFd::as_fd).collect::<Vec<_>>())
                .is_ok(),
            Err(error) => {
                let _ = self.keeper.send(&Outcome(Err(error)));
                false
            }
        }
    }

    fn build(&mut self) -> Result<(Layers, Vec<OwnedFd>)> {
        let plan = self.plan;
        self.cgroups.join()?;
        let writes_as_owner = |kind: &Kind| {
            matches!(
                kind,
                Kind::Host { access: Access::Write, as_owner: true, .. }
                    | Kind::Layered { .. }
                    | Kind::Gated(_)
                    | Kind::Deferred(_)
            )
        };
        let set_id_refused =
            self.identity.from_root && plan.entries.iter().any(|entry| writes_as_owner(&entry.kind));
        let hearer = match (plan.shows_calls, plan.reports_calls) {
            (true, _) => Hearer::Learner,
            (_, true) => Hearer::Listener,
            _ if plan.is_on_trial => Hearer::Examiner,
            _ => Hearer::Nobody,
        };
        // While the keeper writes the id maps. A learner's filter shows every call, the gate's among them.
        let gated = (plan.gate_listens() && hearer != Hearer::Learner)
            .then(|| GatedFilter::compile(plan.profile(set_id_refused), plan.gating, hearer))
            .transpose()?;
        self.keeper.receive().step("wait for the id maps")?;
        let restricted = |error: Failure| error.remedy(namespace_remedy());
        self.enter_namespaces().map_err(restricted)?;
        let (trees, has_cgroup) = (std::mem::take(&mut self.trees), self.cgroups.unified().is_some());
        let root = rootfs::build(plan, trees, self.archive.take(), has_cgroup).map_err(restricted)?;
        let is_polled = self.cgroups.enforcement(Controller::Memory) == Enforcement::Polling;
        let proc =
            is_polled.then(|| root.proc.ok_or("the jail has no /proc")).transpose().step("limit memory")?;
        let send = |fds: &[OwnedFd]| match &self.gate {
            Some(gate) => gate
                .send_with(&Parcel, &fds.iter().map(AsFd::as_fd).collect::<Vec<_>>())
                .step("start the gate"),
            None => Ok(()),
        };
        send(&[])?;
        for mounts in root.gated {
            send(&mounts)?;
        }
        self.limit_resources()?;

        if plan.has("capabilities") {
            drop_capabilities(plan.manages_packages)?;
        }
        if plan.has("no-new-privs") {
            forbid_privileges()?;
        }
        let landlock_abi =
            (!plan.nests && plan.has("landlock")).then(|| landlock::enforce(plan)).transpose()?;
        // A host may have turned leases off.
        let decoys = plan
            .decoys
            .iter()
            .map(|path| lease(path))
            .collect::<std::io::Result<Vec<_>>>()
            .unwrap_or_default();
        let filter = || match gated {
            Some(filter) => filter.install().map(Some),
            None => seccomp::enforce(plan.profile(set_id_refused), hearer),
        };
        let listener = plan.has("seccomp").then(filter).transpose()?.flatten();
        send(if plan.gate_listens() { listener.as_slice() } else { &[] })?;
        let listener = listener.filter(|_| hearer != Hearer::Nobody);

        let layers = Layers {
            pid: 0,
            reports_calls: listener.is_some(),
            leases_decoys: !decoys.is_empty(),
            host_uid: self.identity.host_uid,
            landlock_abi,
            set_id_refused,
            memory: self.cgroups.enforcement(Controller::Memory),
            pids: self.cgroups.enforcement(Controller::Pids),
            cpu: self.cgroups.enforcement(Controller::Cpu),
            fallback: self.cgroups.fallback().map(ToString::to_string),
        };
        let fds = [root.scratch].into_iter().chain(root.layer).chain(proc);
        Ok((layers, fds.chain(listener).chain(decoys).collect()))
    }

    fn enter_namespaces(&self) -> Result<()> {
        // After the cgroups are joined, so that they are the namespace's root.
        cofferdam_sys::process::unshare_cgroup().step("make the cgroup namespace")?;
        self.identity.assume()?;
        // After the change of user, which clears it.
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL))
            .step("tie the jail to its keeper")?;
        rustix::process::setsid().step("leave the caller's session")?;
        rustix::system::sethostname(self.plan.hostname.as_bytes()).step("set the host name")?;
        if self.plan.network == Network::Loopback {
            cofferdam_sys::net::raise_loopback().step("bring up the loopback interface")?;
        }
        Ok(())
    }

    fn limit_resources(&self) -> Result<()> {
        let resources = &self.plan.resources;
        // A crash leaves no core file in the workspace.
        lower(Resource::Core, 0)?;
        lower(Resource::Fsize, resources.file_bytes)?;
        raise_descriptor_limit(resources.descriptors)?;
        let is_rlimit = |controller| self.cgroups.enforcement(controller) == Enforcement::Rlimit;
        if let Some(limit) = resources.memory_bytes.filter(|_| is_rlimit(Controller::Memory)) {
            lower(Resource::Data, limit.value)?;
        }
        if let Some(limit) = resources.pids.filter(|_| is_rlimit(Controller::Pids)) {
            // The gate is the same user, and so counts too.
            lower(Resource::Nproc, limit.value + u64::from(self.plan.has_gate()))?;
        }
        Ok(())
    }
}

fn lease(path: &str) -> std::io::Result<OwnedFd> {
    let file = std::fs::File::open(path)?;
    cofferdam_sys::lease::take(file.as_fd()).map(|()| file.into())
}

fn lower(resource: Resource, value: u64) -> Result<()> {
    let old = getrlimit(resource);
    let lowered = |old: Option<u64>| Some(old.map_or(value, |old| old.min(value)));
    setrlimit(resource, Rlimit { current: lowered(old.current), maximum: lowered(old.maximum) })
        .step(format_args!("set the rlimit {resource:?}"))
}

/// Raises the soft limit to `count`, as far as the hard one lets it.
pub fn raise_descriptor_limit(count: u64) -> Result<()> {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    if current.is_some_and(|current| current < count) {
        let current = Some(maximum.map_or(count, |maximum| maximum.min(count)));
        setrlimit(Resource::Nofile, Rlimit { current, maximum }).step("raise the limit on descriptors")?;
    }
    Ok(())
}

/// Drops every capability, or all but those that package managers need, for good.
pub fn drop_privileges(manages_packages: bool) -> Result<()> {
    drop_capabilities(manages_packages)?;
    forbid_privileges()
}

fn drop_capabilities(manages_packages: bool) -> Result<()> {
    let step = "drop capabilities";
    let files =
        CapabilitySet::CHOWN | CapabilitySet::DAC_OVERRIDE | CapabilitySet::FOWNER | CapabilitySet::FSETID;
    let users = CapabilitySet::SETUID | CapabilitySet::SETGID | CapabilitySet::KILL;
    let kept = if manages_packages { files | users } else { CapabilitySet::empty() };
    for bit in (0..64).filter(|bit| kept.bits() >> bit & 1 == 0) {
        match rustix::thread::remove_capability_from_bounding_set(CapabilitySet::from_bits_retain(1 << bit)) {
            Err(Errno::INVAL) if bit > 32 => break, // past the last one that this kernel has
            result => result.step(step)?,
        }
    }
    let sets = CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() };
    rustix::thread::set_capabilities(None, sets).step(step)
}

fn forbid_privileges() -> Result<()> {
    rustix::thread::set_no_new_privs(true).step("set no_new_privs")?;
    // Keeps this process's memory and descriptors from its children, which run as the same user.
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable).step("shield the first process")
}
