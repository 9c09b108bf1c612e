//! What a server asks of a warden: an end of the sandbox's own, and a pause that is saved on the disk.

use std::time::SystemTime;

use cofferdam_events::Event as LogEvent;
use cofferdam_state::registry::{End, EndAction};
use cofferdam_state::snapshot::{self, Depth, PAUSED};
use cofferdam_wire::{ErrorKind, Failure, Result, random_hex};

use super::Warden;
use super::lifecycle::{Phase, Trigger};
use super::snapshots::Afterwards;
use super::transitions::stopping;
use crate::launch::Launch;

impl Warden {
    pub(super) fn set_end(&mut self, end: End) -> Result<()> {
        // Its egress may be closed already.
        if self.time_left().is_zero() {
            return Err(stopping());
        }
        self.claim.record.end = Some(end);
        self.supervisor.guest.set_time_left(self.time_left());
        // Its snapshots are of no use without its record.
        self.claim.folder.write(&self.claim.record, self.claim.folder.snapshots().exists())
    }

    /// A server that is running gets here first. If this save fails, the sandbox is held still for the next server.
    pub(super) fn pause_if_due(&mut self, launch: &Launch) -> Result<()> {
        let depth =
            match self.claim.record.end.filter(|end| end.at <= SystemTime::now()).map(|end| end.action) {
                _ if self.phase.is_ending() => return Ok(()),
                Some(EndAction::Pause) => Depth::Whole,
                Some(EndAction::PauseFilesOnly) => Depth::FilesOnly,
                Some(EndAction::TimeOut) | None => return Ok(()),
            };
        if self.phase == Phase::Frozen {
            return self.apply(Trigger::TimeUp);
        }
        if self.suspend(launch, depth).is_err() && self.supervisor.is_alive() && !self.phase.is_ending() {
            let _ = self.clear_end();
            self.apply(Trigger::Pause)?;
        }
        Ok(())
    }

    fn clear_end(&mut self) -> Result<()> {
        self.set_end(End { at: self.claim.record.expires, action: EndAction::TimeOut })
    }

    /// Saves the sandbox and stops it. If its memory is wanted and cannot be saved, its files are, and its processes
    /// are held still. After an error it is as it was.
    pub(super) fn suspend(&mut self, launch: &Launch, depth: Depth) -> Result<()> {
        if self.phase == Phase::Frozen {
            return Err(
                Failure::new("pause the sandbox", "an alert has frozen it").of_kind(ErrorKind::Paused)
            );
        }
        let (end, was_paused) = (self.claim.record.end, self.phase == Phase::Paused);
        // The save may take longer than the time that is left.
        let saved = self.clear_end().and_then(|()| self.save_for_pause(launch, depth));
        match saved {
            Ok(true) => self.stop(),
            Ok(false) => self.apply(Trigger::Pause),
            Err(failure) => {
                if self.supervisor.is_alive() && matches!(self.phase, Phase::Running | Phase::Paused) {
                    self.apply(if was_paused { Trigger::Pause } else { Trigger::Resume })?;
                    let _ = end.map(|end| self.set_end(end));
                }
                Err(failure)
            }
        }
    }

    /// Returns whether all that was asked for is saved. If so, nothing has left the sandbox since.
    fn save_for_pause(&mut self, launch: &Launch, depth: Depth) -> Result<bool> {
        let (earlier, name) =
            (snapshot::list_paused(&self.claim.folder), format!("{PAUSED}-{}", random_hex(4)?));
        // A guest takes part in its own save.
        let is_guest = self.supervisor.guest.virtualizer.is_some();
        self.apply(if is_guest { Trigger::Resume } else { Trigger::Pause })?;
        self.await_keeper()?;
        let is_whole = match self.keep_snapshot(launch, &name, depth, Afterwards::StayParked) {
            Ok(has_memory) => has_memory || depth != Depth::Whole,
            Err(_) if is_guest && depth == Depth::Whole && self.supervisor.is_alive() => {
                self.keep_snapshot(launch, &name, Depth::FilesOnly, Afterwards::Wake).map(|_| false)?
            }
            Err(failure) => return Err(failure),
        };
        if is_guest && is_whole {
            self.supervisor.journal.record(LogEvent::SandboxPause {});
        }
        for listed in earlier {
            let _ = snapshot::remove(&self.claim.folder, &listed.name);
        }
        Ok(is_whole)
    }
}
