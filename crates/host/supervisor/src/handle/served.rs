//! What only a server does with its sandboxes. One that it has adopted may have a warden of the release before.

use std::time::Duration;

use cofferdam_events::Access;
use cofferdam_policy::Network;
use cofferdam_state::audit::Reader;
use cofferdam_state::registry::{End, Folder, Use};
use cofferdam_state::snapshot::{self, Depth, Listed, PAUSED};
use cofferdam_wire::{ErrorKind, Failure, Result, random_hex};

use super::{Handle, out_of_turn, start_warden};
use crate::protocol::{ControlRequest, ControlResponse, StartRequest};

impl Handle {
    pub fn folder(&self) -> &Folder {
        &self.folder
    }

    /// Whether it was started for a server that then died, before it could tell anyone.
    pub fn is_unclaimed(&self) -> bool {
        self.record.is_served
            && self.record.log.is_some()
            && self.record.end.is_none()
            && self.snapshots().is_empty()
    }

    /// The log of its latest start.
    pub fn open_log(&self) -> Option<Reader> {
        Reader::open(self.folder.read().ok()?.log?.as_ref()).ok()
    }

    /// Writes a tenant's request to the log. Returns false if the warden is too old to.
    pub fn record(&self, access: Access, patience: Duration) -> Result<bool> {
        let order = ControlRequest::Record(access);
        if !self.understands(&order) {
            return Ok(false);
        }
        self.ask_on(&self.connect()?.with_patience(patience), &order).map(|_| true)
    }

    /// With a warden that is too old, the end is up to the server alone.
    pub fn set_end(&self, end: End, patience: Duration) -> Result<()> {
        let order = ControlRequest::SetEnd(end);
        if !self.understands(&order) {
            return Ok(());
        }
        self.ask_on(&self.connect()?.with_patience(patience), &order).map(drop)
    }

    /// The snapshot that its latest pause has made.
    pub fn paused_snapshot(&self) -> Option<Listed> {
        snapshot::list_paused(&self.folder).pop()
    }

    pub fn remove_paused_snapshots(&self) -> Result<()> {
        snapshot::list_paused(&self.folder).iter().try_for_each(|listed| self.remove_snapshot(&listed.name))
    }

    /// Saves the sandbox, and returns whether it has stopped. If not, its memory could not be saved, and it is held still.
    pub fn suspend(&self, depth: Depth) -> Result<bool> {
        let (order, _turn) = (ControlRequest::Suspend(depth), self.folder.take_turn(Use::Shared)?);
        if !self.understands(&order) {
            return self.suspend_by_steps(depth);
        }
        match self.ask_on(&self.connect()?, &order)? {
            (ControlResponse::Done(_), _) => Ok(false),
            (ControlResponse::Over { .. }, _) if self.paused_snapshot().is_some() => Ok(true),
            (ControlResponse::Over { .. }, _) => {
                Err(Failure::new("pause the sandbox", "it ended meanwhile").of_kind(ErrorKind::Stopped))
            }
            _ => Err(out_of_turn()),
        }
    }

    fn suspend_by_steps(&self, depth: Depth) -> Result<bool> {
        let is_guest = self.tier().has_own_kernel;
        self.set_paused(!is_guest)?;
        let name = format!("{PAUSED}-{}", random_hex(4)?);
        let mut saved = self.snapshot(&name, depth).map(|_| is_guest || depth != Depth::Whole);
        if saved.is_err() && is_guest && depth == Depth::Whole {
            saved =
                self.snapshot(&name, Depth::FilesOnly).and_then(|_| self.set_paused(true)).map(|()| false);
        }
        let stops = saved.inspect_err(|_| drop(self.set_paused(false)))?;
        if stops {
            self.kill()?;
        }
        Ok(stops)
    }

    /// Starts a sandbox that a pause has stopped, with the `allow` and `deny` lists of `network`. If its memory cannot
    /// run here it gets only its files, and this returns why.
    pub fn resume_saved(&self, depth: Depth, network: &Network) -> Result<Option<Failure>> {
        let _turn = self.folder.take_turn(Use::Alone)?;
        let saved = self.paused_snapshot().ok_or_else(|| {
            Failure::new("resume the sandbox", "the snapshot of its pause is gone")
                .of_kind(ErrorKind::NotFound)
        })?;
        let mut record = self.folder.read()?;
        (record.policy.network.allow, record.policy.network.deny) =
            (network.allow.clone(), network.deny.clone());
        self.folder.write(&record, true)?;
        let revive = |depth| {
            let request = StartRequest::Revive { id: self.id().into(), snapshot: saved.name.clone(), depth };
            start_warden(&request, Some(&record.directory), None)
        };
        match revive(depth) {
            Err(failure) if failure.kind() == ErrorKind::MemoryUnusable => {
                revive(Depth::FilesOnly).map(|_| Some(failure.without_remedy()))
            }
            revived => revived.map(|_| None),
        }
    }

    /// Calls `read` with the directory of a snapshot of this moment, which is gone afterwards.
    pub fn with_snapshot<T>(
        &self,
        depth: Depth,
        read: impl FnOnce(&std::path::Path) -> Result<T>,
    ) -> Result<T> {
        let (_turn, line) = (self.folder.take_turn(Use::Shared)?, self.connect()?);
        match self.ask_on(&line, &self.guarded(ControlRequest::Snapshot(None, depth)))? {
            (ControlResponse::Text(name), _) => read(&self.folder.snapshots().join(name)),
            _ => Err(out_of_turn()),
        }
    }
}
