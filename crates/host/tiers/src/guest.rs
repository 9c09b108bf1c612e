//! A sandbox that a tier has booted.

use std::time::Duration;

use cofferdam_blueprint::{Blueprint, Guards};
use cofferdam_gate::replay::Report;
use cofferdam_jail::{Ending, Jail, Packer};
use cofferdam_state::snapshot::Draft;
use cofferdam_wire::init::{Event, Request};
use cofferdam_wire::{Channel, Failure, Result};

use crate::console::Console;
use crate::error::{BootResult, Escape, is_breach};
use crate::resources::OVERTIME;

/// How long a guest that works on a copy may take, past its timeout, to send its changes back.
pub const COPY_BACK_TIME: Duration = Duration::from_mins(5);

/// Brings the changes of a guest that works on a copy to the host, once the guest is gone.
pub trait CopyBack: Send {
    /// Stores the changes that await review, and applies the others. Returns what was not applied, and the directory
    /// in which that is kept.
    fn deliver(
        self: Box<Self>,
        blueprint: &Blueprint,
        guards: &Guards,
    ) -> Result<(Report, std::path::PathBuf)>;
}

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
    /// Where the guest works on a copy of the host's files.
    pub copy_back: Option<Box<dyn CopyBack>>,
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

    /// Tells the keeper that the sandbox's timeout is this far away.
    pub fn set_time_left(&self, time: Duration) {
        let for_changes = if self.copy_back.is_some() { COPY_BACK_TIME } else { Duration::ZERO };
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
        self.jail.stop();
        self.virtualizer
            .iter()
            .fold(failure, |failure, virtualizer| failure.detail(&virtualizer.console.tail()))
    }
}
