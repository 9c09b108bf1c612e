//! Brings a microVM's changes to the host, once the guest is gone.

use std::fs::File;
use std::io::BufReader;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::time::Duration;

use cofferdam_wire::{Result, Step};
use cofferdam_workspace::changes::{Baseline, Report, Verdict};

use super::disks::Staging;
use crate::blueprint::Blueprint;
use crate::state_directory;
use crate::view::Guards;

pub(crate) struct CopyBack {
    /// What the shim writes. Its name goes with the staging directory.
    stream: File,
    baseline: Baseline,
    /// The command's time. The supervisor keeps it, since killing the guest would lose the changes.
    pub timeout: Duration,
}

impl CopyBack {
    pub(super) fn new(staging: &Staging, baseline: Baseline, timeout: Duration) -> Result<Self> {
        let stream =
            File::create_new(staging.path.join("changes")).step("make a file for the guest's changes")?;
        Ok(Self { stream, baseline, timeout })
    }

    /// Returns what was not applied, and the directory in which that is kept.
    pub fn apply(self, blueprint: &Blueprint, guards: &Guards) -> Result<(Report, PathBuf)> {
        let view = &blueprint.view;
        let judge = |path: &Path| match () {
            () if !view.shows(path) && !view.hides(path) => Verdict::Foreign,
            () if !view.is_writable(path) || view.hides(path) => Verdict::Protected,
            () if path.ancestors().any(|above| guards.locks.contains(above)) => Verdict::Protected,
            () if view.shares.contains_key(path) && !path.is_dir() => Verdict::FileOnly,
            () if view.shares.contains_key(path) || guards.pins.contains(path) => Verdict::Pinned,
            () => Verdict::Free,
        };
        let kept = state_directory("kept")?.join(&blueprint.id);
        let applied = self
            .baseline
            .apply(BufReader::new(self.stream), judge, &kept)
            .step("copy the guest's changes back");
        let rest = if kept.exists() {
            format!(", and the files that did arrive are in {}", crate::quoted(&kept))
        } else {
            String::new()
        };
        Ok((applied.map_err(|error| error.remedy(format!("the host's files are as they were{rest}")))?, kept))
    }
}

impl AsFd for CopyBack {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}
