//! A directory for a launch's files.

use std::fs::{self, File};
use std::path::PathBuf;

use cofferdam_state::registry::remove_tree;
use cofferdam_state::{quoted, state_directory};
use cofferdam_wire::{Result, Step};

/// It is locked while it is in use. Dropping it removes it.
pub struct Staging {
    pub path: PathBuf,
    _lock: File,
}

impl Staging {
    /// Also removes those of launches that were killed.
    pub(crate) fn new() -> Result<Self> {
        let parent = state_directory("staging")?;
        let path = parent.join(cofferdam_wire::random_hex(6)?);
        let make = || {
            // Held so that no sweep sees a directory between its making and its locking.
            let turn = File::open(&parent)?;
            turn.lock()?;
            for stale in fs::read_dir(&parent)?.flatten().map(|entry| entry.path()) {
                if File::open(&stale).is_ok_and(|directory| directory.try_lock().is_ok()) {
                    let _ = remove_tree(&stale);
                }
            }
            fs::create_dir(&path)?;
            let lock = File::open(&path)?;
            lock.lock().map(|()| Self { path, _lock: lock })
        };
        let made = { make }();
        made.step(format_args!("make a directory in {}", quoted(&parent)))
    }

    /// For a machine that has a place for a disk, and no use for one.
    pub(crate) fn blank_disk(&self) -> Result<PathBuf> {
        let path = self.path.join("blank");
        let disk = File::options().create(true).append(true).open(&path);
        disk.and_then(|disk| disk.set_len(1 << 20)).step("make a blank disk").map(|()| path)
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        let _ = remove_tree(&self.path);
    }
}
