//! Shows and applies a sandbox's held changes.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use cofferdam_policy::printable;
use cofferdam_state::registry::{CHANGES, DISK, Use};
use cofferdam_state::reviewing::Reviewed;
use cofferdam_tree::job::Shown;
use cofferdam_tree::{Applied, Request, Review};
use cofferdam_wire::job::Transfer;
use cofferdam_wire::{Failure, Result, Step};

use super::{Handle, start_warden};
use crate::protocol::{ControlResponse, StartRequest};

impl Handle {
    pub fn workspace(&self) -> Option<&Path> {
        self.record.review.as_ref().map(|scope| scope.top.as_path())
    }

    /// The workspace, if the sandbox writes to it through the gate.
    pub fn gated_workspace(&self) -> Option<&Path> {
        let writes = self.record.policy.workspace.mode == cofferdam_policy::WorkspaceMode::Write;
        self.record.workspace.as_deref().map(Path::new).filter(|_| writes)
    }

    /// Without `is_review`, nothing counts as reviewed.
    pub fn diff(&self, request: Request, is_review: bool) -> Result<Shown> {
        let _turn = self.folder.take_turn(Use::Shared)?;
        self.with_changes("show the changes", |changes| changes.diff(request, is_review))
    }

    pub(super) fn count_changes(&self) -> Result<usize> {
        self.with_changes("count the changes", |changes| changes.count())
    }

    /// Call it before a stopped sandbox can change its files again.
    pub(super) fn keep_reviewed(&self) -> Result<()> {
        if self.folder.is_alive()? || !self.may_hold_changes() || !Review::has_shown(&self.folder.review()) {
            return Ok(());
        }
        self.with_changes("keep what has been reviewed", |changes| changes.copy_shown())
    }

    /// False only if it is sure that nothing awaits review.
    pub fn may_hold_changes(&self) -> bool {
        self.folder.read().map_or(self.folder.has_record(), |record| {
            cofferdam_state::registry::may_hold_changes(&self.folder, &record)
        })
    }

    /// A sandbox that has stopped loses its layer once nothing is left in it.
    pub fn apply(&self, paths: &[PathBuf], overwrite: bool) -> Result<Applied> {
        let _turn = self.folder.take_turn(Use::Shared)?;
        let was_alive = self.folder.is_alive()?;
        let applied = self.with_changes("apply the changes", |changes| changes.apply(paths, overwrite))?;
        let layer = self.folder.layer(&self.folder.read()?).filter(|_| !was_alive && applied.held.is_empty());
        if let Some(layer) = layer
            && (paths.is_empty() && applied.unreviewed == 0 || self.count_changes()? == 0)
            && !self.folder.is_alive()?
        {
            self.folder.spend(&layer);
        }
        Ok(applied)
    }

    fn with_changes<T>(&self, step: &str, act: impl FnOnce(&Reviewed<'_>) -> io::Result<T>) -> Result<T> {
        self.record.review.as_ref().ok_or_else(|| {
            Failure::new(step, "the sandbox does not hold its changes for review")
                .remedy("start one with `--workspace-mode review`")
        })?;
        let mut record = self.folder.read()?;
        // A layer that is locked is not removed, and one that is being removed is never read.
        let lock = |layer: PathBuf| {
            File::open(&layer)
                .ok()
                .filter(|lock| lock.lock_shared().is_ok() && layer.exists())
                .map(|lock| (layer, lock))
        };
        let (locked, is_alive) = (self.folder.layer(&record).and_then(lock), self.folder.is_alive()?);
        if locked.is_none() && is_alive {
            return Err(
                Failure::new(step, "the sandbox is starting, or is being rolled back").remedy("try again")
            );
        }
        record.layer.take_if(|_| locked.is_none());
        let is_in_guest = locked.is_some() && is_alive && self.tier().copies_shares;
        if locked.as_ref().is_some_and(|(layer, _)| {
            !is_in_guest && layer.join(DISK).exists() && !layer.join(CHANGES).exists()
        }) {
            self.recover()?;
        }
        let fetch = || self.transfer(Transfer::Changes).map(Into::into).map_err(io::Error::other);
        let fetch = is_in_guest.then_some(&fetch as &dyn Fn() -> _);
        act(&Reviewed { folder: &self.folder, record: &record, is_alive, fetch })
            .map_err(|error| printable(error.to_string().as_bytes(), 500))
            .step(step)
    }

    /// The host never reads a guest's disk, so another guest must.
    fn recover(&self) -> Result<()> {
        match start_warden(&StartRequest::Recover(self.id().into()), Some(&self.record.directory), None)? {
            ControlResponse::Over { status: 0, .. } => Ok(()),
            ControlResponse::Over { lines, .. } => {
                Err(Failure::new("read the killed microVM's disk", lines.join("; ")))
            }
            _ => Err(super::out_of_turn()),
        }
    }
}
