//! Limits the requests that carry no valid credential, by the address that they come from.
//!
//! Many clients may share an address, as behind a proxy. So a request with a valid credential is never refused for
//! what others have done, and at worst a signed URL waits its turn.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv6Addr};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use cofferdam_api::lock;

use crate::reply::{Answer, Refusal};

const FAILURES_A_MINUTE: u32 = 300;
const MAX_ADDRESSES: usize = 100_000;
/// How long each further failure is held before its answer.
const PENALTY: Duration = Duration::from_secs(1);
/// Checking a signed URL tries every sandbox. For all addresses over the limit together, one starts this often.
const SIGNED_INTERVAL: Duration = Duration::from_millis(20);

#[derive(Default)]
pub(crate) struct Strangers {
    /// By address, when its minute began and how many requests have failed since.
    failures: Mutex<HashMap<IpAddr, (Instant, u32)>>,
    signed_turn: tokio::sync::Mutex<()>,
}

/// One client has a whole /64 of IPv6.
fn client(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
        other => other,
    }
}

impl Strangers {
    fn is_over_limit(&self, address: IpAddr) -> bool {
        let failures = lock(&self.failures);
        failures.get(&client(address)).is_some_and(|(since, count)| {
            *count > FAILURES_A_MINUTE && since.elapsed() < Duration::from_mins(1)
        })
    }

    fn count(&self, address: IpAddr) {
        let mut failures = lock(&self.failures);
        if failures.len() >= MAX_ADDRESSES {
            failures.clear();
        }
        let (since, count) = failures.entry(client(address)).or_insert((Instant::now(), 0));
        if since.elapsed() >= Duration::from_mins(1) {
            (*since, *count) = (Instant::now(), 0);
        }
        *count = count.saturating_add(1);
    }

    pub async fn limit(
        &self,
        address: IpAddr,
        is_signed: bool,
        answer: impl Future<Output = Answer>,
    ) -> Answer {
        if is_signed && self.is_over_limit(address) {
            let _turn = self.signed_turn.lock().await;
            tokio::time::sleep(SIGNED_INTERVAL).await;
        }
        let refusal = match answer.await {
            Err(refusal)
                if refusal.0 == 401 || [Refusal::gone(), Refusal::no_traffic_token()].contains(&refusal) =>
            {
                refusal
            }
            answer => return answer,
        };
        self.count(address);
        if !self.is_over_limit(address) {
            return Err(refusal);
        }
        tokio::time::sleep(PENALTY).await;
        // To the SDKs the other answer means that a sandbox has ended, which must stay true.
        Err(match refusal.0 {
            401 => Refusal(
                429,
                "too many requests from this address had no valid key, token or signature".into(),
            ),
            _ => refusal,
        })
    }
}
