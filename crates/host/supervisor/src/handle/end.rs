//! Stops, kills and removes a sandbox.

use std::time::{Duration, Instant};

use cofferdam_state::registry::{Folder, Use};
use cofferdam_wire::{Failure, Result};

use super::{Handle, out_of_turn};
use crate::protocol::{ControlRequest, ControlResponse};

/// A sandbox's last status, and lines for the caller.
type Ended = (u8, Vec<String>);

fn kill(folder: &Folder) -> Result<()> {
    let deadline = Instant::now() + Duration::from_secs(30);
    while folder.kill_holder()? {
        if Instant::now() > deadline {
            return Err(Failure::new("kill the sandbox's warden", "it does not end"));
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    Ok(())
}

impl Handle {
    /// Whether `stop`, `rm` or `rollback` would have to wait for another command.
    pub fn is_in_use(&self) -> bool {
        self.folder.is_in_use()
    }

    /// Ends the sandbox once other commands are done, and keeps its snapshots and unapplied changes.
    pub fn stop(&self) -> Result<Ended> {
        // A workload could draw out a copy, and so put off the end that its server has set.
        let _turn = if self.is_delegated { None } else { self.folder.take_turn(Use::Alone)? };
        self.end(&ControlRequest::Stop)
    }

    /// Ends it as its own timeout would, with SIGTERM and a grace.
    pub fn time_out(&self) -> Result<Ended> {
        self.end(&ControlRequest::TimeOut)
    }

    fn end(&self, order: &ControlRequest) -> Result<Ended> {
        match self.connect().and_then(|line| self.ask_on(&line, order)) {
            Ok((ControlResponse::Over { status, lines }, _)) => Ok((status, lines)),
            Ok(_) => Err(out_of_turn()),
            Err(failure) if self.folder.is_alive()? => Err(failure),
            Err(_) => Ok(Ended::default()),
        }
    }

    /// Stops it, and removes all that is kept of it. With `force` it is killed.
    pub fn remove(&self, force: bool) -> Result<Ended> {
        // The command that has the turn may be waiting for a sandbox that hangs.
        let early = match (force, self.is_delegated) {
            (true, _) => self.kill().map(|()| Ended::default())?,
            (false, true) => self.end(&ControlRequest::Stop)?,
            (false, false) => Ended::default(),
        };
        let _turn = self.folder.take_turn(Use::Alone)?;
        let ended =
            if force { self.kill().map(|()| Ended::default()) } else { self.end(&ControlRequest::Stop) };
        let (status, mut lines) = early.max(ended.map_err(|failure| {
            failure.detail(&format!("\ncofferdam: `cofferdam rm --force {}` kills it", self.title()))
        })?);
        lines.retain(|line| !line.contains(cofferdam_state::reviewing::AWAITING));
        lines.extend(
            self.describe_loss().map(|had| {
                format!("{} {had} changes that were not applied, and they are gone", self.title())
            }),
        );
        self.folder.remove().map(|()| (status, lines))
    }

    /// Counting a killed microVM's changes would take another machine.
    fn describe_loss(&self) -> Option<&'static str> {
        let layer = self.folder.read().ok().and_then(|record| self.folder.layer(&record));
        let is_in_disk = layer.is_some_and(|layer| {
            layer.join(cofferdam_state::registry::DISK).exists()
                && !layer.join(cofferdam_state::registry::CHANGES).exists()
        });
        match self.may_hold_changes().then(|| (!is_in_disk).then(|| self.count_changes()))? {
            Some(Ok(0)) => None,
            Some(Ok(_)) => Some("had"),
            _ => Some("may have had"),
        }
    }

    /// Kills and removes a sandbox whose record cannot be read.
    pub fn remove_unreadable(wanted: &str) -> Result<()> {
        let folder = Folder::find(wanted)?;
        kill(&folder)?;
        let _turn = folder.take_turn(Use::Alone)?;
        folder.remove()
    }

    /// Ends it at once, and keeps what [`Self::stop`] keeps.
    pub fn kill(&self) -> Result<()> {
        kill(&self.folder)
    }
}
