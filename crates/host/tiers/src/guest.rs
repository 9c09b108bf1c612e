//! A sandbox that a tier has booted.

use std::time::Duration;

use cofferdam_jail::{Ending, Jail, Packer};
use cofferdam_state::snapshot::Draft;
use cofferdam_wire::init::{Event, Request};
use cofferdam_wire::{Channel, Failure};

use crate::console::Console;
use crate::copies::copy_back::CopyBack;
use crate::copies::mirror::Mirror;
use crate::error::{BootResult, Escape, is_breach};
use crate::resources::{COPY_BACK_TIME, OVERTIME};
use crate::staging::Staging;

/// Writes a running guest to a snapshot. Its link is parked meanwhile.
pub trait Snapshotter: Send {
    /// Returns what can run the memory, if that was asked for. The guest goes on afterwards, even after an error.
    fn save(&mut self, packer: &Packer, draft: &mut Draft, with_memory: bool) -> BootResult<Option<String>>;
}

/// A sandbox that is starting. Dropping it destroys it.
pub struct Guest {
    pub init: Channel<Request, Event>,
    pub jail: Jail,
    /// Where the guest has a kernel of its own.
    pub virtualizer: Option<Virtualizer>,
    /// How long init may take to be ready.
    pub boot_time: Duration,
    /// Where the guest has changes for review on a disk of its own.
    pub copy_back: Option<CopyBack>,
    /// Where it works on a copy of the host's files, which is kept in step with them.
    pub mirror: Option<Mirror>,
    /// The host's directory for what is written over the image, where that cannot be in memory.
    pub spill: Option<Staging>,
    /// Where more than the jail's files can be saved.
    pub snapshotter: Option<Box<dyn Snapshotter>>,
    /// Its init came from a snapshot, and so may be an earlier release's.
    pub is_restored: bool,
    /// A microVM came from the cached snapshot of a boot.
    pub is_warm: bool,
}

/// The host's processes for a guest that has a kernel of its own.
pub struct Virtualizer {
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
        let shim = self.virtualizer.as_ref().map(|virtualizer| (virtualizer, virtualizer.shim.end()));
        let (ending, (virtualizer, shim)) = (self.jail.end(), shim?);
        is_breach(ending, virtualizer.own_breach)
            .then_some(virtualizer.name)
            .or((shim == Some(Ending::BROKE_FILTER)).then_some("the shim"))
    }

    /// Whether it has changes that only an orderly end brings to the host.
    pub fn has_changes(&self) -> bool {
        self.copy_back.is_some() || self.mirror.is_some()
    }

    /// Tells the keeper that the sandbox's timeout is this far away.
    pub fn set_time_left(&self, time: Duration) {
        let for_changes = if self.has_changes() { COPY_BACK_TIME } else { Duration::ZERO };
        self.jail.set_lifetime(time + OVERTIME + for_changes);
    }

    pub fn escape(&self, who: &'static str) -> Escape {
        Escape {
            who,
            console: self
                .virtualizer
                .as_ref()
                .map(|virtualizer| virtualizer.console.bytes().into())
                .unwrap_or_default(),
        }
    }

    /// Ends the guest, and adds its last words to the failure that ended it.
    pub fn explain(&self, failure: Failure) -> Failure {
        let failure = failure.detail(&self.mirror.as_ref().and_then(Mirror::fault).unwrap_or_default());
        self.jail.stop();
        self.virtualizer
            .iter()
            .fold(failure, |failure, virtualizer| failure.detail(&virtualizer.console.tail()))
    }
}
