//! A folder in the hands of the process that supervises its sandbox.

use std::fs::{DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::thread::JoinHandle;
use std::{fs, io};

use cofferdam_wire::{Failure, Result, Step, random_hex};

use super::{Folder, Record, Standing, Turn, UPPER, remove_unused};

/// Dropping it frees the folder, and clears what is not worth keeping.
pub struct Claim {
    pub folder: Folder,
    pub record: Record,
    lock: Option<File>,
    remover: Option<JoinHandle<()>>,
}

impl Claim {
    /// The folder of a sandbox that has stopped.
    pub fn revive(folder: Folder) -> Result<Self> {
        let _turn = Turn::take()?;
        let lock = Some(folder.lock().ok_or("it is running").step("start the sandbox again")?);
        let record = Record { pid: std::process::id(), ..folder.read()? };
        folder.write(&record, true)?;
        Ok(Self { record, folder, lock, remover: None })
    }

    /// A new folder. The name, if there is one, must be free.
    pub fn create(record: Record) -> Result<Self> {
        let turn = Turn::take()?;
        if let Some((name, other)) = record.name.as_ref().and_then(|name| Some((name, turn.named(name)?)))
            && turn.tidy(&other).1 == Standing::Listed
        {
            return Err(Failure::new(
                format_args!("name the sandbox {name}"),
                format_args!("the sandbox {} has that name", other.id()),
            )
            .of_kind(cofferdam_wire::ErrorKind::AlreadyExists)
            .remedy("pick another"));
        }
        let mut claim =
            Self { folder: Folder { path: turn.parent.join(&record.id) }, record, lock: None, remover: None };
        let made = claim.make_folder(&turn, true);
        drop(turn);
        made.map(|()| claim)
    }

    /// A claim whose folder is not made until [`Self::list`].
    pub fn unlisted(state: &crate::directory::State, record: Record) -> Self {
        Self {
            folder: Folder { path: state.path.join(super::PARENT).join(&record.id) },
            record,
            lock: None,
            remover: None,
        }
    }

    pub fn is_listed(&self) -> bool {
        self.lock.is_some()
    }

    /// Makes the folder, unless it is there. If another sandbox has the name, only the id finds this one.
    pub fn list(&mut self) -> Result<()> {
        if self.is_listed() {
            return Ok(());
        }
        let turn = Turn::take()?;
        let other = self.record.name.as_ref().and_then(|name| turn.named(name));
        self.make_folder(&turn, other.is_none_or(|other| turn.tidy(&other).1 != Standing::Listed))
    }

    fn make_folder(&mut self, turn: &Turn, takes_name: bool) -> Result<()> {
        let (Self { folder, record, lock, .. }, step) = (self, "make the sandbox's folder");
        DirBuilder::new().mode(0o700).create(&folder.path).step(step)?;
        *lock = Some(folder.lock().ok_or("it is locked").step(step)?);
        folder.write(record, false)?;
        // These are made now, while there is room, since getting work out of a full disk needs them.
        folder.turn_file().step(step)?;
        if record.review.is_some() {
            DirBuilder::new().mode(0o700).create(folder.review()).step(step)?;
        }
        if let Some(link) = record.name.as_ref().filter(|_| takes_name).map(|name| turn.name_link(name)) {
            let _ = fs::remove_file(&link);
            std::os::unix::fs::symlink(&record.id, link).step(step)?;
        }
        Ok(())
    }

    /// Makes a layer, which counts for nothing until it is adopted. `overlaid` is the directory that it will lie over.
    pub fn new_layer(&self, overlaid: Option<&Path>) -> Result<PathBuf> {
        let layer = self.folder.path.join(format!("layer-{}", random_hex(4)?));
        let make = || -> io::Result<()> {
            fs::create_dir(&layer)?;
            if let Some(workspace) = overlaid {
                let mode = workspace.metadata()?.permissions().mode() & 0o777 | 0o700;
                fs::create_dir(layer.join(UPPER))?;
                fs::set_permissions(layer.join(UPPER), fs::Permissions::from_mode(mode))?;
            }
            Ok(())
        };
        make().step(format_args!("make a layer for {}", crate::quoted(overlaid.unwrap_or(&layer))))?;
        Ok(layer)
    }

    /// Makes `layer` the one that counts, and returns the one before.
    pub fn adopt_layer(&mut self, layer: Option<&Path>) -> Result<Option<PathBuf>> {
        let name = layer.and_then(|layer| Some(layer.file_name()?.to_str()?.into()));
        let old = self.folder.layer(&self.record).filter(|old| Some(old.as_path()) != layer);
        let record = Record { layer: name, ..self.record.clone() };
        self.folder.write(&record, record.review.is_some() || old.is_some())?;
        self.record = record;
        Ok(old)
    }

    /// Removes a layer that no longer counts, while the sandbox goes on.
    pub fn remove_layer(&mut self, layer: &Path) {
        self.await_removal();
        let path = layer.to_owned();
        self.remover = std::thread::Builder::new().spawn(move || remove_unused(&path)).ok();
        if self.remover.is_none() {
            remove_unused(layer);
        }
    }

    pub fn await_removal(&mut self) {
        let _ = self.remover.take().map(JoinHandle::join);
    }

    pub fn close(mut self, reason: &str) {
        if !self.is_listed() {
            return;
        }
        self.record.ended = Some(reason.into());
        let _ =
            self.folder.write(&self.record, self.folder.snapshots().exists() || self.record.review.is_some());
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if !self.is_listed() {
            return;
        }
        self.await_removal();
        let turn = Turn::take();
        drop(self.lock.take());
        let stale = turn.map(|turn| turn.tidy(&self.folder).0).unwrap_or_default();
        stale.iter().for_each(|path| remove_unused(path));
    }
}
