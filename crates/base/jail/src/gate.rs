//! Starts a jail's gate.
//!
//! The gate is the jail's user, in the jail's user and mount namespaces, and sees no file that the jail does not. It stays
//! outside the pid namespace, so no workload can signal or trace it.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::PathBuf;

use cofferdam_sys::process::{Forked, run_in_child};
use cofferdam_wire::{Channel, Failure, Message, Result, Step};
use rustix::process::{DumpableBehavior, Pid, Resource};
use rustix::thread::{
    CapabilitySet, CapabilitySets, LinkNameSpaceType, UnshareFlags, move_into_link_name_space,
};
use serde::{Deserialize, Serialize};

use crate::identity::Identity;
use crate::plan::{Gated, JailPlan, Kind};
use crate::seccomp::{self, Filter, Hearer, Profile, Relayed, Sorter};

const STEP: &str = "start the gate";

/// What the gate needs over files, for a caller who has them too, and for what it holds.
pub const FILE_CAPABILITIES: CapabilitySet = CapabilitySet::CHOWN
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::DAC_READ_SEARCH)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID);
/// What it needs to read a call's arguments, to act as its caller, and to mount.
pub const OWN_CAPABILITIES: CapabilitySet = CapabilitySet::SYS_PTRACE
    .union(CapabilitySet::SETUID)
    .union(CapabilitySet::SETGID)
    .union(CapabilitySet::SYS_ADMIN);

/// Runs as the gate. It calls the second argument once the workload may start, and returns when the jail is gone.
pub type GateRole = fn(Handover, &dyn Fn()) -> Result<()>;

/// From the jail's first process: nothing once the root is built, then the mounts of each share, and then the listener if any.
#[derive(Serialize, Deserialize)]
pub(crate) struct Parcel;

impl Message for Parcel {
    const MAX_BYTES: usize = 0;
}

/// To the keeper: that the gate is ready, and then how its work ended.
#[derive(Serialize, Deserialize)]
pub(crate) struct GateReport(pub Result<()>);

impl Message for GateReport {
    const MAX_BYTES: usize = 32 << 10;
}

pub struct GatedMounts {
    /// Where the share is in the jail.
    pub path: PathBuf,
    pub plan: Gated,
    pub store: OwnedFd,
    pub writable: OwnedFd,
    /// The read-only mount that the jail sees.
    pub view: OwnedFd,
}

/// All that the gate has.
pub struct Handover {
    pub shares: Vec<GatedMounts>,
    /// Where the jail has layers over the host's directories.
    pub layers: Vec<PathBuf>,
    pub listener: Option<OwnedFd>,
    /// The jail's first process.
    pub first: Pid,
    /// It is readable once the jail has ended.
    pub ended: OwnedFd,
    /// The other end of [`crate::Jail::gate`].
    pub briefing: OwnedFd,
    pub sorter: Sorter,
    /// For the calls that are not the gate's.
    pub owner: Channel<Relayed, Relayed>,
    /// The owner is to hear of the gate's calls too.
    pub shows_calls: bool,
    /// The host's `/proc`, in which callers have the ids that the listener gives.
    pub proc: OwnedFd,
    /// Callers may have other users or capabilities than the jail's first process.
    pub has_several_users: bool,
    /// The size to which a caller may grow a file.
    pub reserved_bytes: u64,
    /// Callers have mount namespaces of their own.
    pub nests: bool,
}

pub(crate) struct Started {
    pub process: Forked,
    pub reports: Channel<Parcel, GateReport>,
    /// The owner's end of [`Handover::owner`].
    pub relay: OwnedFd,
    pub briefing: OwnedFd,
}

/// `user` and `mounts` are the namespaces of `first`, and `parcels` is the other end of its channel to the gate.
pub(crate) fn start(
    plan: &JailPlan,
    identity: &Identity,
    (first, ended): (Pid, OwnedFd),
    [user, mounts]: [OwnedFd; 2],
    parcels: OwnedFd,
    role: GateRole,
) -> Result<Started> {
    let proc = OwnedFd::from(File::open("/proc").step(STEP)?);
    let ((reports, keeper), (owner, relay)) = (Channel::pair().step(STEP)?, Channel::pair().step(STEP)?);
    let (briefing, briefed) = std::os::unix::net::UnixStream::pair().step(STEP)?;
    let briefed = OwnedFd::from(briefed);
    let kept = [&user, &mounts, &proc, &parcels, &keeper, &ended, &briefed]
        .map(AsFd::as_fd)
        .into_iter()
        .chain([owner.as_fd()]);
    let kept: Vec<_> = kept.map(|fd| fd.as_raw_fd()).collect();
    let run = move || {
        let keeper = Channel::<GateReport, Parcel>::new(keeper);
        let handover = enter(plan, identity, first, [user, mounts, proc, parcels, ended, briefed], owner);
        let ended = handover.and_then(|handover| role(handover, &|| drop(keeper.send(&GateReport(Ok(()))))));
        i32::from(keeper.send(&GateReport(ended)).is_err())
    };
    Ok(Started {
        process: run_in_child(UnshareFlags::empty(), None, &kept, run).step(STEP)?,
        reports,
        relay,
        briefing: briefing.into(),
    })
}

fn enter(
    plan: &JailPlan,
    identity: &Identity,
    first: Pid,
    [user, mounts, proc, parcels, ended, briefing]: [OwnedFd; 6],
    owner: Channel<Relayed, Relayed>,
) -> Result<Handover> {
    // While the jail is being built.
    let sorter = Sorter::new(plan.profile(identity.from_root), plan.gating).step(STEP)?;
    move_into_link_name_space(user.as_fd(), Some(LinkNameSpaceType::User)).step(STEP)?;
    identity.assume()?;
    let (parcels, mut shares) = (Channel::<Parcel, Parcel>::new(parcels), Vec::new());
    parcels.receive().step(STEP)?;
    for (path, share) in plan.gated() {
        let [store, writable, view] = parcels
            .receive_with()
            .step(STEP)?
            .1
            .try_into()
            .map_err(|_| Failure::new(STEP, "a mount is missing"))?;
        shares.push(GatedMounts { path: path.clone(), plan: share.clone(), store, writable, view });
    }
    move_into_link_name_space(mounts.as_fd(), Some(LinkNameSpaceType::Mount)).step(STEP)?;

    // It holds a socket for each connection that waits.
    let open_files = rustix::process::getrlimit(Resource::Nofile);
    rustix::process::setrlimit(
        Resource::Nofile,
        rustix::process::Rlimit { current: open_files.maximum, ..open_files },
    )
    .step(STEP)?;
    cofferdam_sys::signal::block_all().step(STEP)?;
    let kept = FILE_CAPABILITIES | OWN_CAPABILITIES;
    rustix::thread::set_capabilities(
        None,
        CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() },
    )
    .and_then(|()| rustix::thread::set_no_new_privs(true))
    .and_then(|()| rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable))
    .step(STEP)?;
    seccomp::enforce(Profile::of(Filter::Gate), Hearer::Nobody)?;
    let listener = parcels.receive_with().step(STEP)?.1.pop();
    let layers = plan
        .entries
        .iter()
        .filter(|entry| matches!(entry.kind, Kind::Layered(_)))
        .map(|entry| entry.path.clone())
        .collect();
    let reserved_bytes = plan.resources.reserved_bytes;
    let (shows_calls, has_several_users, nests) =
        (plan.shows_calls, plan.manages_packages || plan.nests, plan.nests);
    Ok(Handover {
        shares,
        layers,
        reserved_bytes,
        listener,
        first,
        ended,
        briefing,
        sorter,
        owner,
        shows_calls,
        proc,
        has_several_users,
        nests,
    })
}
