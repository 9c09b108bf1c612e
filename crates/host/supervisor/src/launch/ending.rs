//! The order in which a sandbox ends.

use std::path::PathBuf;

use cofferdam_gate::replay::Report;
use cofferdam_policy::Action;
use cofferdam_state::reviewing;
use cofferdam_tiers::{Ended, Escape, Left, Mirror};
use cofferdam_wire::Result;

use super::Launch;
use crate::journal::{Hit, Journal};
use crate::supervise::Supervisor;
use crate::watch::escape;

impl Launch {
    /// Destroys the sandbox and settles what it wrote. After an escape, call [`Self::keep_evidence`] once the log
    /// is closed.
    pub fn conclude(
        &mut self,
        mut supervisor: Supervisor,
        claim: &mut cofferdam_state::registry::Claim,
        attended: Result<()>,
    ) -> (Journal, Option<Escape>) {
        let (copy_back, mirror) = (supervisor.guest.copy_back.take(), supervisor.guest.mirror.take());
        let (mut journal, escape) = supervisor.end(attended);
        if let Some(escape) = &escape {
            journal.warn(escape::taint(escape, &self.blueprint));
            journal.escape(escape.who);
            self.keep_evidence(escape);
        }
        let is_discarded = journal.verdict() == Action::Kill;
        if is_discarded {
            journal.warn(if self.blueprint.view.has_writable_share() {
                "an alert stopped the sandbox; what it had written to shared paths is still there; see `cofferdam diff`, and `cofferdam undo`"
            } else {
                "an alert stopped the sandbox, and its changes were discarded"
            });
        } else if let Some(Err(failure)) =
            copy_back.filter(|_| journal.ending().is_some()).map(|changes| changes.store())
        {
            journal.fail(cofferdam_state::name_full_disk(failure));
        }
        if let Some(mirror) = mirror {
            self.finish_mirror(mirror, &mut journal);
        }
        if self.guards.has_layers() {
            self.guards.release_layers();
            match cofferdam_tiers::replay_pending(&self.blueprint, &self.guards) {
                Ok(Some((report, kept))) => {
                    journal.held_back(report, &kept, self.blueprint.view.workspace.as_deref())
                }
                Ok(None) => {}
                Err(failure) => journal.fail(failure),
            }
        }
        if let Some(line) = reviewing::settle(claim, is_discarded) {
            journal.warn(line);
        }
        for line in
            self.guards.gated().flat_map(|held| cofferdam_state::undo::shortfall(held, &self.blueprint.id))
        {
            journal.warn(line);
        }
        journal.findings(self.guards.review(), self.blueprint.view.workspace.as_deref());
        (journal, escape)
    }

    /// A guest that was ended for an alert, or for flooding the host's disk, is not heard again.
    fn finish_mirror(&self, mirror: Mirror, journal: &mut Journal) {
        let (view, is_unwanted) =
            (&self.blueprint.view, journal.verdict() == Action::Kill || journal.has_hit(Hit::SharedDisk));
        let Ended { mut report, kept, left } = mirror.finish(is_unwanted);
        match left {
            Some((left, _)) if is_unwanted || !view.has_writable_share() => left.discard(),
            Some((left, _)) => match self.recover(left) {
                Ok((more, _)) => report.add(more),
                Err(failure) if journal.has_failed() => journal.warn(failure.to_string()),
                Err(failure) => journal.fail(failure),
            },
            None => {}
        }
        journal.held_back(report, &kept, view.workspace.as_deref());
    }

    pub(super) fn recover(&self, left: Left) -> Result<(Report, PathBuf)> {
        cofferdam_tiers::recover(left).map_err(|error| match error.into_parts() {
            (failure, Some(escape), _) => {
                failure.detail(&format!("\ncofferdam: {}", escape::taint(&escape, &self.blueprint)))
            }
            (failure, ..) => failure,
        })
    }

    /// Returns a line for the caller.
    pub fn keep_evidence(&self, escape: &Escape) -> String {
        escape::keep_evidence(escape, &self.blueprint.id, &self.store)
    }
}
