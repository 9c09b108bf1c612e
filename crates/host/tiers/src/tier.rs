//! The interface between the supervisor and a tier.

use std::any::Any;
use std::ffi::OsString;
use std::fs::File;

use cofferdam_blueprint::{Blueprint, Guards};
use cofferdam_jail::{JailPlan, Restore};
use cofferdam_state::snapshot::{Depth, FILES};
use cofferdam_wire::Result;

use crate::error::BootResult;
use crate::guest::Guest;

/// A tier: it turns a blueprint into a jail, and a channel that speaks for init inside.
pub trait Tier {
    fn boot(self: Box<Self>, blueprint: &Blueprint, guards: &Guards) -> BootResult<Guest>;

    /// The jail that `boot` would launch.
    fn jail_template(&self, blueprint: &Blueprint, guards: &Guards) -> Result<JailTemplate>;
}

/// Has a jail start with the files of the blueprint's snapshot. The archive is for its launch.
pub fn restore_files(blueprint: &Blueprint, plan: &mut JailPlan) -> Result<Option<File>> {
    let snapshot = blueprint.origin.snapshot();
    plan.restores = snapshot
        .map(|snapshot| if snapshot.depth == Depth::Salvage { Restore::Salvage } else { Restore::Whole });
    snapshot.map(|snapshot| snapshot.part(FILES)).transpose()
}

/// A jail's plan, for another program to take the place of the one that it was made for.
pub struct JailTemplate {
    pub plan: JailPlan,
    /// The VMM or runsc, by its path in the jail.
    pub program: Option<OsString>,
    /// Where the sandbox's own root is in the jail, if it is.
    pub root: &'static str,
    /// Holds files that the plan names.
    pub _staging: Option<Box<dyn Any>>,
}
