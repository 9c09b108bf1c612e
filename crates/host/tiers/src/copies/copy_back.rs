//! Keeps the changes that a microVM has for review, once the guest is gone.

use std::fs::File;
use std::io::BufReader;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

use cofferdam_tree::changes::each_change;
use cofferdam_wire::{Result, Step};

const ARRIVING: &str = "changes.partial";

pub struct CopyBack {
    /// What the shim writes.
    stream: File,
    layer: PathBuf,
}

impl CopyBack {
    pub(crate) fn new(layer: &Path) -> Result<Self> {
        let stream =
            File::options().read(true).write(true).create(true).truncate(true).open(layer.join(ARRIVING));
        Ok(Self { stream: stream.step("make a file for the guest's changes")?, layer: layer.into() })
    }

    /// The disk stays too, for `cofferdam start`.
    pub fn store(self) -> Result<()> {
        let store = || {
            each_change(&mut BufReader::new(&self.stream), |_, _, _| Ok(()))?;
            self.stream.sync_data()?;
            std::fs::rename(self.layer.join(ARRIVING), self.layer.join(cofferdam_state::registry::CHANGES))?;
            File::open(&self.layer)?.sync_all()
        };
        store().step("keep the guest's changes for review")
    }
}

impl AsFd for CopyBack {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}
