//! Emptying a host: it takes no new sandbox, and at a deadline it ends or pauses those that are left.

use std::time::SystemTime;

use cofferdam_api::{date, lock, log};
use cofferdam_supervisor::Handle;
use serde_json::json;

use crate::ledger::{Drain, QuotaLedger};
use crate::records::{Facts, State};
use crate::state::Server;

impl Server {
    pub fn set_drain(&self, drain: Option<Drain>) {
        self.change_drain(|ledger| ledger.rotation = drain);
    }

    pub(crate) fn change_drain(&self, change: impl FnOnce(&mut QuotaLedger)) {
        let mut ledger = lock(&self.ledger);
        let before = ledger.drain();
        change(&mut ledger);
        let message = match ledger.drain() {
            drain if drain == before => return,
            None => "taking sandboxes again".into(),
            Some(Drain::Patient) => "draining: taking no new sandbox".into(),
            Some(Drain::Until(time)) => format!("draining: sandboxes have until {}", date(time)),
            Some(Drain::Saving(time)) => format!("draining: sandboxes are paused at {}", date(time)),
            Some(Drain::AtOnce) => {
                return log::warn("drain", "the host is tainted: ending every sandbox", json!({}));
            }
        };
        log::info("drain", message, json!({}));
    }

    pub fn overdue_drain(&self) -> Option<Drain> {
        lock(&self.ledger).drain().filter(|drain| match drain {
            Drain::Patient => false,
            Drain::Until(deadline) | Drain::Saving(deadline) => SystemTime::now() >= *deadline,
            Drain::AtOnce => true,
        })
    }

    /// Whether it takes no sandbox, and none has processes that a reboot would lose. With an object store, all that
    /// is saved must be there too, unless it is not to be trusted.
    pub fn is_drained(&self) -> bool {
        let is_quiet = {
            let ledger = lock(&self.ledger);
            ledger.drain().is_some() && ledger.starting() == 0
        };
        // One that was starting has been added by now, and no other can be.
        let is_live = |sandbox: &&std::sync::Arc<_>| {
            self.is_there(sandbox) && sandbox.look(|facts: &Facts| facts.state != State::Stored)
        };
        is_quiet
            && self.all().iter().filter(is_live).count() == 0
            && (self.overdue_drain() == Some(Drain::AtOnce) || self.count_unpublished() == 0)
    }

    /// After the deadline, ends the sandboxes of builds, and those that are still starting. On a tainted host it ends
    /// those that the database lacks too.
    pub fn end_unfinished(&self) {
        if self
            .overdue_drain()
            .is_some_and(|drain| drain == Drain::AtOnce || lock(&self.ledger).starting() > 0)
        {
            let all = Handle::list().map(|(handles, _)| handles).unwrap_or_default();
            all.iter()
                .filter(|handle| handle.tenant().is_some() && self.by_id(handle.id()).is_none())
                .for_each(|handle| drop(handle.kill()));
        }
    }
}
