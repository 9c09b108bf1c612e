//! The interface between the supervisor and a tier.

mod checkpoint;
mod container;
mod gvisor;
mod microvm;
pub(crate) mod program;
mod shim;

use std::ffi::OsString;
use std::fs::File;
use std::time::Duration;

use cofferdam_jail::{Ending, Enforce, Jail, JailPlan, Limit, Resources, Restore};
use cofferdam_policy::{Isolation, defaults};
use cofferdam_wire::init::{Event, Request};
use cofferdam_wire::{Channel, Failure, Result};
pub(crate) use microvm::CopyBack;

use self::program::Console;
use crate::Spec;
use crate::blueprint::Blueprint;
use crate::snapshot::{Depth, Draft, FILES};
use crate::view::Guards;
use crate::watch::escape::Escape;

/// How long the agent may take over any one message.
const PATIENCE: Duration = Duration::from_secs(30);

/// The supervisor ends a sandbox at its timeout. The keeper does so this much later, if the supervisor is suspended.
const OVERTIME: Duration = cofferdam_wire::job::TERM_GRACE.saturating_add(Duration::from_secs(1));

/// A tier: it turns a blueprint into a jail, and a channel that speaks for the agent inside.
pub(crate) trait Backend {
    fn boot(self: Box<Self>, blueprint: &Blueprint, guards: &Guards) -> Attempted<Guest>;

    /// The jail that `boot` would launch.
    fn vacancy(&self, blueprint: &Blueprint, guards: &Guards) -> Result<Vacancy>;
}

/// A failure, with any attack that was seen on the way to it.
pub(crate) struct Mishap(Box<(Failure, Option<Escape>, Option<String>)>);

pub(crate) type Attempted<T> = std::result::Result<T, Mishap>;

impl Mishap {
    /// The last is how the guest broke its channel's protocol.
    pub fn new(failure: Failure, escape: Option<Escape>, malformed: Option<String>) -> Self {
        Self(Box::new((failure, escape, malformed)))
    }

    pub fn into_parts(self) -> (Failure, Option<Escape>, Option<String>) {
        *self.0
    }
}

impl From<Failure> for Mishap {
    fn from(failure: Failure) -> Self {
        Self::new(failure, None, None)
    }
}

/// Writes a running guest to a snapshot. Its link is parked meanwhile.
pub(crate) trait Saver {
    /// Returns what can run the memory, if that was asked for. The guest goes on afterwards, even after an error.
    fn save(&mut self, jail: &Jail, draft: &mut Draft, with_memory: bool) -> Attempted<Option<String>>;
}

/// Has a jail start with the files of the blueprint's snapshot. The archive is for its launch.
fn restore_files(blueprint: &Blueprint, plan: &mut JailPlan) -> Result<Option<File>> {
    let snapshot = blueprint.origin.snapshot();
    plan.restores = snapshot
        .map(|snapshot| if snapshot.depth == Depth::Salvage { Restore::Salvage } else { Restore::Whole });
    snapshot.map(|snapshot| snapshot.part(FILES)).transpose()
}

/// A jail's plan, for another program to take the place of the one that it was made for.
pub(crate) struct Vacancy {
    pub plan: JailPlan,
    /// The VMM or runsc, by its path in the jail.
    pub program: Option<OsString>,
    /// Where the sandbox's own root is in the jail, if it is.
    pub root: &'static str,
    /// Holds files that the plan names.
    pub _staging: Option<microvm::Staging>,
}

/// A sandbox that is starting. Dropping it destroys it.
pub(crate) struct Guest {
    pub agent: Channel<Request, Event>,
    pub jail: Jail,
    /// Where the guest has a kernel of its own.
    pub behind: Option<Behind>,
    /// How long the agent may take to be ready.
    pub boot_time: Duration,
    /// Where the guest works on a copy of the host's files.
    pub copy_back: Option<CopyBack>,
    /// Where more than the jail's files can be saved.
    pub saver: Option<Box<dyn Saver>>,
    /// A microVM came from the cached snapshot of a boot.
    pub is_warm: bool,
}

pub(crate) struct Behind {
    pub shim: Jail,
    /// What the VMM or runsc prints.
    pub console: Console,
    pub name: &'static str,
    /// How it ends when its own filter, not the jail's, is broken.
    pub own_breach: Option<Ending>,
}

impl Guest {
    /// Ends the guest, and says which process on the host's side of it has broken its filter, if any.
    pub fn end(&self) -> Option<&'static str> {
        self.jail.stop();
        let shim = self.behind.as_ref().map(|behind| (behind, behind.shim.end()));
        let (ending, (behind, shim)) = (self.jail.end(), shim?);
        is_breach(ending, behind.own_breach)
            .then_some(behind.name)
            .or((shim == Some(Ending::BROKE_FILTER)).then_some("the shim"))
    }

    /// Tells the keeper that the sandbox's timeout is this far away.
    pub fn set_time_left(&self, time: Duration) {
        let for_changes = if self.copy_back.is_some() { microvm::GRACE } else { Duration::ZERO };
        self.jail.set_lifetime(time + OVERTIME + for_changes);
    }

    pub fn escape(&self, who: &'static str) -> Escape {
        Escape {
            who,
            console: self.behind.as_ref().map(|behind| behind.console.bytes().into()).unwrap_or_default(),
        }
    }

    /// Ends the guest, and adds its last words to the failure that ended it.
    pub fn explain(&self, failure: Failure) -> Failure {
        self.jail.stop();
        self.behind.iter().fold(failure, |failure, behind| failure.detail(&behind.console.tail()))
    }
}

fn is_breach(ending: Option<Ending>, own_breach: Option<Ending>) -> bool {
    ending.is_some_and(|ending| ending == Ending::BROKE_FILTER || Some(ending) == own_breach)
}

/// Refuses a tier that this host cannot run.
pub fn check_tier(spec: &Spec) -> Result<()> {
    choose(spec).map(drop)
}

/// Picks the tier, which may start its slow work at once. No tier ever stands in for another.
pub(crate) fn choose(spec: &Spec) -> Result<Box<dyn Backend>> {
    let isolation = spec.policy.isolation;
    if spec.emulate && isolation != Isolation::Microvm {
        return Err(
            Failure::new("emulate", "only a microVM can be emulated").remedy("add `--isolation microvm`")
        );
    }
    if isolation != Isolation::Container && !cfg!(target_arch = "x86_64") {
        return Err(Failure::new(format_args!("use the {isolation} tier"), "it needs x86-64")
            .remedy("use `--isolation container`"));
    }
    Ok(match isolation {
        Isolation::Container => Box::new(container::Container::new(spec)?),
        Isolation::Gvisor => Box::new(gvisor::Gvisor::new(spec)?),
        Isolation::Microvm => Box::new(microvm::Microvm::new(spec)?),
    })
}

/// The limits as numbers.
#[derive(Clone, Copy)]
struct Amounts {
    memory: u64,
    /// With one more for the agent.
    pids: u64,
    disk: u64,
    time: Duration,
}

impl Amounts {
    fn of(spec: &Spec) -> Self {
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
fn resources(spec: &Spec) -> Resources {
    let (asked, Amounts { memory, pids, disk, time }) = (spec.policy.limits, Amounts::of(spec));
    let falls_back = spec.trial.as_ref().is_some_and(|trial| trial.limits_fall_back);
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
