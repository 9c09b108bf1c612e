//! The order in which a sandbox ends.

use cofferdam_policy::Action;
use cofferdam_state::reviewing;
use cofferdam_tiers::{CopyBack, Escape};
use cofferdam_wire::Result;

use super::Launch;
use crate::journal::Journal;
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
        let copy_back = supervisor.guest.copy_back.take();
        let (mut journal, escape) = supervisor.end(attended);
        if let Some(escape) = &escape {
            journal.warn(escape::taint(escape, &self.blueprint));
            journal.escape(escape.who);
            self.keep_evidence(escape);
        }
        let is_discarded = journal.verdict() == Action::Kill;
        if is_discarded {
            journal.warn(if copy_back.is_none() && self.blueprint.view.has_writable_share() {
                "an alert stopped the sandbox; what it had written to shared paths is still there; see `cofferdam diff`, and `cofferdam undo`"
            } else {
                "an alert stopped the sandbox, and its changes were discarded"
            });
        } else if let Some(copy_back) = copy_back {
            self.copy_back(copy_back, &mut journal);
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

    fn copy_back(&self, copy_back: Box<dyn CopyBack>, journal: &mut Journal) {
        let view = &self.blueprint.view;
        match journal.ending().map(|_| copy_back.deliver(&self.blueprint, &self.guards)) {
            Some(Ok((report, kept))) => journal.held_back(report, &kept, view.workspace.as_deref()),
            Some(Err(failure)) => journal.fail(cofferdam_state::name_full_disk(failure)),
            None if view.reviews && !view.has_writable_share() => {}
            None => journal
                .warn("the guest ended before it sent its changes, so the host's files are as they were"),
        }
    }

    /// Returns a line for the caller.
    pub fn keep_evidence(&self, escape: &Escape) -> String {
        escape::keep_evidence(escape, &self.blueprint.id, &self.store)
    }
}
