//! Brings a microVM's changes to the host, once the guest is gone.

use std::fs::File;
use std::io::BufReader;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

use cofferdam_blueprint::{Blueprint, Guards, Origin};
use cofferdam_state::state_directory;
use cofferdam_wire::{Result, Step};
use cofferdam_workspace::changes::{Baseline, Report, Verdict};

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
        let kept = state_directory("kept")?.join(&blueprint.id);
        if let Some(layer) = blueprint.layer.as_ref().filter(|_| view.reviews) {
            self.store(layer).step("keep the guest's changes for review")?;
        }
        // What the host's files were when a killed guest started is not known.
        if !view.has_writable_share() || matches!(blueprint.origin, Origin::KeptLayer) {
            return Ok((Report::default(), kept));
        }
        let is_reviewed =
            |path: &Path| view.reviews && view.workspace.iter().any(|top| path.starts_with(top));
        let judge = |path: &Path| match () {
            () if is_reviewed(path) && !view.is_writable(path) => Verdict::Skipped,
            () if !view.shows(path) && !view.hides(path) => Verdict::Foreign,
            () if !view.is_writable(path) || view.hides(path) => Verdict::Protected,
            () if path.ancestors().any(|above| guards.locks.contains(above)) => Verdict::Protected,
            () if view.shares.contains_key(path) && !path.is_dir() => Verdict::FileOnly,
            () if view.shares.contains_key(path) || guards.pins.contains(path) => Verdict::Pinned,
            () => Verdict::Free,
        };
        let applied = self
            .baseline
            .apply(BufReader::new(self.stream), judge, &kept)
            .step("copy the guest's changes back");
        let rest = if kept.exists() {
            format!(", and the files that did arrive are in {}", cofferdam_state::quoted(&kept))
        } else {
            String::new()
        };
        Ok((applied.map_err(|error| error.remedy(format!("the host's files are as they were{rest}")))?, kept))
    }
}

impl Changes {
    /// The disk stays too, for `cofferdam start`.
    fn store(&self, layer: &Path) -> std::io::Result<()> {
        cofferdam_workspace::changes::check_whole(&mut BufReader::new(&self.stream))?;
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
