//! Emptying a host: it takes no new sandbox, and at a deadline it ends those that are left.

use std::time::SystemTime;

use cofferdam_api::{date, lock, tell};
use cofferdam_supervisor::Handle;

use crate::ledger::Drain;
use crate::records::{Facts, State};
use crate::state::Server;

impl Drain {
    /// Once it is overdue.
    pub fn ends(self, facts: &Facts) -> bool {
        facts.state != State::Stored || self == Self::AtOnce
    }

    /// Of a sandbox whose owner expects it back.
    pub fn keeps_files_of(self, facts: &Facts) -> bool {
        self != Self::AtOnce && (facts.state == State::Paused || facts.rests_as.is_some())
    }
}

impl Server {
    pub fn set_drain(&self, drain: Option<Drain>) {
        if std::mem::replace(&mut lock(&self.ledger).drain, drain) != drain {
            match drain {
                None => tell("taking sandboxes again"),
                Some(Drain::Patient) => tell("draining: taking no new sandbox"),
                Some(Drain::Until(time)) => tell(format!("draining: sandboxes have until {}", date(time))),
                Some(Drain::AtOnce) => tell("the host is tainted: ending every sandbox"),
            }
        }
    }

    pub fn overdue_drain(&self) -> Option<Drain> {
        lock(&self.ledger).drain.filter(|drain| match drain {
            Drain::Patient => false,
            Drain::Until(deadline) => SystemTime::now() >= *deadline,
            Drain::AtOnce => true,
        })
    }

    /// Whether it takes no sandbox, and none has processes that a reboot would lose.
    pub fn is_drained(&self) -> bool {
        let is_quiet = {
            let ledger = lock(&self.ledger);
            ledger.drain.is_some() && ledger.starting() == 0
        };
        // One that was starting has been added by now, and no other can be.
        let is_live = |sandbox: &&std::sync::Arc<_>| {
            self.is_there(sandbox) && sandbox.look(|facts: &Facts| facts.state != State::Stored)
        };
        is_quiet && self.all().iter().filter(is_live).count() == 0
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
