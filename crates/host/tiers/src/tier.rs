//! The interface between the supervisor and a tier.

use std::any::Any;
use std::ffi::OsString;
use std::fs::File;

use cofferdam_blueprint::{Blueprint, Guards};
use cofferdam_jail::{JailPlan, Kind, Restore};
use cofferdam_state::snapshot::{Depth, FILES};
use cofferdam_wire::{Result, Step};

use crate::error::BootResult;
use crate::guest::Guest;
use crate::staging::Staging;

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

/// Gives a jail a directory on disk for what it writes over an image, if this kernel cannot have that in memory.
pub fn spill(plan: &mut JailPlan) -> Result<Option<Staging>> {
    let has_image = plan.entries.iter().any(|entry| matches!(entry.kind, Kind::Image(_)));
    let staging = (has_image && !cofferdam_jail::memory_takes_layers()).then(Staging::new).transpose()?;
    if let Some(staging) = &staging {
        let path = plan.spill.insert(staging.path.join("layer").into());
        std::fs::create_dir(path).step("make a place for the image's layer")?;
        // No file of an image's is ever set-id on the host's disk.
        for entry in &mut plan.entries {
            if let Kind::Image(image) = &mut entry.kind {
                for owner in image.owners.iter_mut().filter(|owner| owner.is_privileged()) {
                    (owner.mode, owner.capability) = (owner.mode & !0o6000, Vec::new());
                }
            }
        }
    }
    Ok(staging)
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
