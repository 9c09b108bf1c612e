//! Keeps requests that are under way on different nodes from passing a quota together.

use std::collections::BTreeMap;
use std::sync::Mutex;

use cofferdam_api::{Usage, lock};
use cofferdam_frontend::pace::{MAX_WAIT, crowded};
use cofferdam_frontend::reply::Answer;
use tokio::sync::Notify;

#[derive(Default)]
pub(super) struct Admission {
    /// By tenant, the most that they could add.
    pending: Mutex<BTreeMap<String, Usage>>,
    settled: Notify,
}

pub(super) struct Pass<'a>(&'a Admission, &'a str, Usage);

impl Admission {
    /// Requests go together while all would fit, each at its `most`. Nearer the quota they go one at a time, so that
    /// the node judges each by exact figures.
    pub async fn enter<'a>(
        &'a self,
        tenant: &'a str,
        quota: Usage,
        most: Usage,
        known: impl Fn() -> Usage,
    ) -> Answer<Pass<'a>> {
        let try_to_enter = || {
            let mut pending = lock(&self.pending);
            let own = pending.entry(tenant.into()).or_default();
            let fits = *own == Usage::default() || (known() + *own).excess(most, quota).is_none();
            fits.then(|| *own = *own + most).is_some()
        };
        let wait = async {
            loop {
                let settled = self.settled.notified();
                if try_to_enter() {
                    return Pass(self, tenant, most);
                }
                settled.await;
            }
        };
        tokio::time::timeout(MAX_WAIT, wait).await.map_err(|_| crowded())
    }
}

impl Drop for Pass<'_> {
    fn drop(&mut self) {
        lock(&self.0.pending).get_mut(self.1).into_iter().for_each(|own| *own = *own - self.2);
        self.0.settled.notify_waiters();
    }
}
