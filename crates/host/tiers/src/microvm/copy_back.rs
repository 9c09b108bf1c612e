//! Brings a microVM's changes to the host, once the guest is gone.

use std::fs::File;
use std::io::BufReader;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

use cofferdam_blueprint::{Blueprint, Guards, Origin};
use cofferdam_gate::replay::Report;
use cofferdam_tree::changes::each_change;
use cofferdam_wire::{Result, Step};

use super::disks::Baseline;

/// The length of a stream that has only its end mark.
const NO_CHANGES: u64 = 5;
const ARRIVING: &str = "changes.partial";

pub(super) struct Changes {
    /// What the shim writes.
    stream: File,
    baseline: Baseline,
}

impl Changes {
    pub(super) fn new(directory: &Path, baseline: Baseline) -> Result<Self> {
        let stream = File::options()
            .read(true)
            .write(true)
            .create(true)
            .truncate(true)
            .open(directory.join(ARRIVING))
            .step("make a file for the guest's changes")?;
        Ok(Self { stream, baseline })
    }
}

impl crate::guest::CopyBack for Changes {
    fn deliver(self: Box<Self>, blueprint: &Blueprint, guards: &Guards) -> Result<(Report, PathBuf)> {
        let view = &blueprint.view;
        if let Some(layer) = blueprint.layer.as_ref().filter(|_| view.reviews) {
            self.store(layer).step("keep the guest's changes for review")?;
        }
        let is_empty = self.stream.metadata().is_ok_and(|stream| stream.len() == NO_CHANGES);
        // What the host's files were when a killed guest started is not known.
        if is_empty || !view.has_writable_share() || matches!(blueprint.origin, Origin::KeptLayer) {
            return Ok(Default::default());
        }
        crate::replay::replay(blueprint, guards, Some((self.stream.as_fd(), self.baseline.stamps)))
    }
}

impl Changes {
    /// The disk stays too, for `cofferdam start`.
    fn store(&self, layer: &Path) -> std::io::Result<()> {
        each_change(&mut BufReader::new(&self.stream), |_, _, _| Ok(()))?;
        self.stream.sync_data()?;
        std::fs::rename(layer.join(ARRIVING), layer.join(cofferdam_state::registry::CHANGES))?;
        File::open(layer)?.sync_all()
    }
}

impl AsFd for Changes {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}
