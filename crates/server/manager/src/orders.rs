//! `cofferdam drain`. Its order reaches the server through the database, so it outlasts a restart of either.

use std::time::{Duration, SystemTime};

use cofferdam_api::lock;
use cofferdam_wire::{Failure, Result, Step};
use serde::{Deserialize, Serialize};

use crate::state::Server;
use crate::store::{self, Store, Table};

const DRAIN: &str = "drain";
/// The server's answer, which is the last order that it has carried out.
const DRAINED: &str = "drained";
const POLL_TIME: Duration = Duration::from_millis(50);

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
struct DrainOrder {
    /// It lapses at a reboot.
    boot_id: String,
    /// When the sandboxes that are left are paused. With none, the drain is called off.
    deadline: Option<SystemTime>,
}

fn boot_id() -> Result<String> {
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id").step("read the host's boot id")
}

/// Returns once the server has paused every sandbox, or with no `deadline`, takes them again. `tell` is called now and
/// then until it has.
pub fn drain(deadline: Option<SystemTime>, mut tell: impl FnMut(Duration)) -> Result<()> {
    let step = "drain the server";
    let store = Store::open_existing(step)?;
    if !store.is_current()? {
        return Err(
            Failure::new(step, "it is of an older release").remedy("restart it, which keeps its sandboxes")
        );
    }
    let (order, began) = (DrainOrder { boot_id: boot_id()?, deadline }, std::time::Instant::now());
    let is_serving = || store::try_lock().map(|lock| lock.is_none());
    let absent = || {
        Failure::new(step, format_args!("none is running on {}", store.path().display()))
            .remedy("check COFFERDAM_HOME, or start it; only it can pause its sandboxes")
    };
    if deadline.is_some() && !is_serving()? {
        return Err(absent());
    }
    store.delete(Table::Orders, DRAINED)?;
    store.put(Table::Orders, DRAIN, &order)?;
    while store.get(Table::Orders, DRAINED)?.as_ref() != Some(&order) {
        if store.get(Table::Orders, DRAIN)?.as_ref() != Some(&order) {
            return Err(Failure::new(step, "another `cofferdam drain` has replaced this one"));
        }
        if !is_serving()? {
            return if deadline.is_some() { Err(absent()) } else { Ok(()) };
        }
        tell(began.elapsed());
        std::thread::sleep(POLL_TIME);
    }
    Ok(())
}

/// For a copy of the database, which must not drain the server that it is restored to.
pub(crate) fn forget_drain(copy: &Store) -> Result<()> {
    [DRAIN, DRAINED].into_iter().try_for_each(|id| copy.delete(Table::Orders, id))
}

impl Server {
    pub(crate) fn obey_drain(&self) -> Result<()> {
        let order: Option<DrainOrder> = lock(&self.keys).get(Table::Orders, DRAIN)?;
        let Some(order) = order.filter(|order| boot_id().is_ok_and(|now| now == order.boot_id)) else {
            return Ok(());
        };
        self.change_drain(|ledger| ledger.ordered = order.deadline);
        let answer: Option<DrainOrder> = lock(&self.keys).get(Table::Orders, DRAINED)?;
        if answer.as_ref() != Some(&order) && (order.deadline.is_none() || self.is_drained()) {
            lock(&self.store).put(Table::Orders, DRAINED, &order)?;
        }
        Ok(())
    }
}
