//! How much of the server's attention a tenant can take.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use cofferdam_api::lock;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::reply::{Answer, Refusal};

/// In each lane, for each tenant.
const MAX_THREADS: usize = 32;
/// Of each tenant's bodies that have been read, and not yet passed on.
const MAX_HELD_BYTES: usize = 64 << 20;
pub const MAX_WAIT: Duration = Duration::from_mins(1);

/// They are apart so that a sandbox whose traffic hangs can still be killed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lane {
    Control,
    Traffic,
}

#[derive(Default)]
pub struct RateLimiter {
    /// How many requests each tenant could make at that moment.
    credit: Mutex<BTreeMap<String, (f64, Instant)>>,
    threads: Mutex<BTreeMap<(Lane, String), Arc<Semaphore>>>,
    room: Mutex<BTreeMap<String, Arc<Semaphore>>>,
}

impl RateLimiter {
    pub fn count_request(&self, tenant: &str, per_minute: u32) -> Answer<()> {
        let (rate, now, mut credit) = (f64::from(per_minute), Instant::now(), lock(&self.credit));
        let (credit, since) = credit.entry(tenant.into()).or_insert((rate, now));
        (*credit, *since) = (rate.min(*credit + (now - *since).as_secs_f64() * rate / 60.0), now);
        if *credit < 1.0 {
            return Err(Refusal(
                429,
                format!("that is over the {rate} requests a minute that you may make; wait a moment"),
            ));
        }
        *credit -= 1.0;
        Ok(())
    }

    /// One of the tenant's threads.
    pub async fn enter(&self, lane: Lane, tenant: &str) -> Answer<OwnedSemaphorePermit> {
        let threads = Arc::clone(
            lock(&self.threads)
                .entry((lane, tenant.into()))
                .or_insert_with(|| Arc::new(Semaphore::new(MAX_THREADS))),
        );
        let thread = tokio::time::timeout(MAX_WAIT, threads.acquire_owned()).await.ok().and_then(Result::ok);
        thread.ok_or_else(crowded)
    }

    /// It has a permit for each byte of the tenant's that may be in memory.
    pub(crate) fn room_of(&self, tenant: &str) -> Arc<Semaphore> {
        Arc::clone(
            lock(&self.room).entry(tenant.into()).or_insert_with(|| Arc::new(Semaphore::new(MAX_HELD_BYTES))),
        )
    }

    /// Runs `work` on one of the tenant's threads, which it keeps even if the client goes.
    pub async fn run<T: Send + 'static>(
        &self,
        lane: Lane,
        tenant: &str,
        work: impl Future<Output = Answer<T>> + Send + 'static,
    ) -> Answer<T> {
        let thread = self.enter(lane, tenant).await?;
        tokio::spawn(async move { (work.await, thread).0 })
            .await
            .map_err(|error| Refusal(500, error.to_string()))?
    }
}

pub fn crowded() -> Refusal {
    Refusal(429, "too many of your requests are under way; wait for them".into())
}
