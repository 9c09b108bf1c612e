//! A folder in the hands of the process that supervises its sandbox.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::PathBuf;
use std::time::SystemTime;

use cofferdam_policy::{Isolation, defaults};
use cofferdam_wire::{Failure, Result, Step};

use super::record::VERSION;
use super::{Folder, Record, Standing, Turn, remove_unused};
use crate::blueprint::{Blueprint, Origin};
use crate::launch::Heritage;
use crate::{random_hex, reviewing};

/// Dropping it frees the folder, and clears what is not worth keeping.
pub(crate) struct Claim {
    pub folder: Folder,
    pub record: Record,
    lock: Option<File>,
}

impl Claim {
    /// The folder of a sandbox that has stopped.
    pub fn revive(folder: Folder) -> Result<Self> {
        let _turn = Turn::take()?;
        let lock = Some(folder.lock().ok_or("it is running").step("start the sandbox again")?);
        let record = Record { pid: std::process::id(), ..folder.read()? };
        folder.write(&record, true)?;
        Ok(Self { record, folder, lock })
    }

    /// Gives the blueprint its origin, and a layer.
    pub fn for_launch(blueprint: &mut Blueprint, heritage: Option<Heritage>) -> Result<Self> {
        let mut record = describe(blueprint)?;
        let claim = match heritage {
            None => Self::create(record)?,
            Some(Heritage { record: earlier, .. }) if earlier.image != record.image => {
                let cause = format!(
                    "the image {} is no longer the one that it was made with",
                    earlier.policy.image.unwrap_or_default()
                );
                let remedy =
                    format!("give that name to the image {} again", earlier.image.unwrap_or_default());
                return Err(Failure::new("restore the sandbox", cause).remedy(remedy));
            }
            Some(Heritage { claim: Some(mut claim), origin, .. }) => {
                (claim.record.expires, claim.record.ended) = (record.expires, None);
                blueprint.origin = origin;
                claim
            }
            Some(Heritage { record: parent, origin, .. }) => {
                (record.parent, record.review, blueprint.origin) =
                    (Some(parent.id.clone()), parent.review, origin);
                let claim = Self::create(record)?;
                let ledger = Folder { path: claim.folder.path.with_file_name(parent.id) }.review();
                cofferdam_review::Review::copy_ledger(&ledger, &claim.folder.review())
                    .step("copy what has been applied")?;
                claim
            }
        };
        blueprint.layer = match blueprint.origin {
            Origin::Remains => claim.folder.layer(&claim.record),
            _ => Some(claim.new_layer(blueprint)?),
        };
        Ok(claim)
    }

    fn create(record: Record) -> Result<Self> {
        let (turn, step) = (Turn::take()?, "make the sandbox's folder");
        if let Some((name, other)) = record.name.as_ref().and_then(|name| Some((name, turn.named(name)?)))
            && turn.tidy(&other).1 == Standing::Listed
        {
            return Err(Failure::new(
                format_args!("name the sandbox {name}"),
                format_args!("the sandbox {} has that name", other.id()),
            )
            .remedy("pick another"));
        }
        let folder = Folder { path: turn.parent.join(&record.id) };
        DirBuilder::new().mode(0o700).create(&folder.path).step(step)?;
        let lock = Some(folder.lock().ok_or("it is locked").step(step)?);
        folder.write(&record, false)?;
        // These are made now, while there is room, since getting work out of a full disk needs them.
        folder.turn_file().step(step)?;
        if record.review.is_some() {
            DirBuilder::new().mode(0o700).create(folder.review()).step(step)?;
        }
        if let Some(link) = record.name.as_ref().map(|name| turn.name_link(name)) {
            let _ = fs::remove_file(&link);
            std::os::unix::fs::symlink(&record.id, link).step(step)?;
        }
        Ok(Self { folder, record, lock })
    }

    /// It counts for nothing until it is adopted.
    pub fn new_layer(&self, Blueprint { spec, view, .. }: &Blueprint) -> Result<PathBuf> {
        let layer = self.folder.path.join(format!("layer-{}", random_hex(4)?));
        let make = || -> io::Result<()> {
            fs::create_dir(&layer)?;
            if let Some(workspace) = view
                .workspace
                .as_ref()
                .filter(|_| view.reviews && spec.policy.isolation != Isolation::Microvm)
            {
                let mode = workspace.metadata()?.permissions().mode() & 0o777 | 0o700;
                fs::create_dir(layer.join(reviewing::UPPER))?;
                fs::set_permissions(layer.join(reviewing::UPPER), fs::Permissions::from_mode(mode))?;
            }
            Ok(())
        };
        make()
            .step(format_args!(
                "make a layer for {}",
                crate::quoted(view.workspace.as_ref().unwrap_or(&layer))
            ))
            .map(|()| layer)
    }

    /// Makes the blueprint's layer the one that counts, and returns the one before.
    pub fn adopt_layer(&mut self, blueprint: &Blueprint) -> Result<Option<PathBuf>> {
        let name = blueprint.layer.as_ref().and_then(|layer| Some(layer.file_name()?.to_str()?.into()));
        let old = self.folder.layer(&self.record).filter(|old| Some(old) != blueprint.layer.as_ref());
        let record = Record { layer: name, ..self.record.clone() };
        self.folder.write(&record, record.review.is_some() || old.is_some())?;
        self.record = record;
        Ok(old)
    }

    pub fn close(mut self, reason: &str) {
        self.record.ended = Some(reason.into());
        let _ =
            self.folder.write(&self.record, self.folder.snapshots().exists() || self.record.review.is_some());
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let turn = Turn::take();
        drop(self.lock.take());
        let stale = turn.map(|turn| turn.tidy(&self.folder).0).unwrap_or_default();
        stale.iter().for_each(|path| remove_unused(path));
    }
}

fn describe(blueprint: &Blueprint) -> Result<Record> {
    let (Blueprint { id, spec, image, view, marks, .. }, now) = (blueprint, SystemTime::now());
    Ok(Record {
        version: VERSION,
        id: id.clone(),
        name: spec.name.clone(),
        parent: None,
        created: now,
        expires: now + spec.policy.limits.timeout.unwrap_or(defaults::TIMEOUT).duration(),
        policy: spec.policy.clone(),
        policy_files: spec.policy_files.iter().map(Into::into).collect(),
        workspace: spec.workspace.clone().or_else(|| view.workspace.clone()).map(Into::into),
        directory: std::env::current_dir().unwrap_or_else(|_| "/".into()).into(),
        emulate: spec.emulate,
        is_cold: spec.is_cold,
        tenant: spec.tenant.clone(),
        is_served: spec.is_served,
        image: image.as_ref().map(|image| image.digest.clone()),
        marks: marks.clone(),
        review: reviewing::scope(blueprint, now)?,
        layer: None,
        pid: std::process::id(),
        ended: None,
    })
}
