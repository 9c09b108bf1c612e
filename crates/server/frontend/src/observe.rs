//! What the operator learns of requests: their ids, their counts and times, and why each was refused.

use std::collections::HashMap;
use std::fmt::Write;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use cofferdam_api::lock;
use cofferdam_api::metrics::{Family, Page};

use crate::reply::{self, Reply};

/// The header with a request's id, in each answer, and from a gateway to a node.
pub const REQUEST_ID: &str = "x-request-id";
/// The upper bounds of the buckets, in seconds.
const BOUNDS: [f64; 12] = [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 15.0, 60.0];
/// For each tenant, and for all strangers together.
const LOGGED_REFUSALS_A_SECOND: u32 = 20;

/// What is learnt of a request while it is answered.
#[derive(Default)]
pub struct Trace {
    pub id: String,
    pub tenant: OnceLock<String>,
    pub route: OnceLock<Route>,
    /// The message of a refusal that has been made into a reply already.
    pub refusal: OnceLock<String>,
}

impl Trace {
    pub fn new(id: Option<&str>) -> Arc<Self> {
        let id = id.map_or_else(|| cofferdam_wire::random_hex(8).unwrap_or_default(), Into::into);
        Arc::new(Self { id, ..Self::default() })
    }

    /// Notes why the control plane refused, if `body` is that of a refusal.
    pub fn note(&self, status: u16, body: &[u8]) {
        if status >= 400 {
            let told: serde_json::Value = serde_json::from_slice(body).unwrap_or_default();
            let _ = self.refusal.set(told["message"].as_str().unwrap_or_default().into());
        }
    }
}

#[derive(Clone, Copy, Default)]
pub enum Route {
    Create,
    #[default]
    Control,
    /// Passed on to a sandbox.
    Traffic,
}

#[derive(Clone, Copy, Default)]
struct Histogram {
    /// Each has the answers within its bound, and the last has all.
    counts: [u64; BOUNDS.len() + 1],
    sum: Duration,
}

#[derive(Default)]
struct Counts {
    /// By the first digit of the status.
    answers: [u64; 6],
    /// By status, the answers that were the server's own refusals, and not a sandbox's.
    refusals: std::collections::BTreeMap<u16, u64>,
    times: [Histogram; 3],
}

#[derive(Default)]
pub struct Observer {
    counts: Mutex<Counts>,
    /// By tenant, when its second began, and how many refusals have been logged and skipped since.
    logged: Mutex<HashMap<Option<String>, (Instant, u32, u64)>>,
}

impl Observer {
    pub(crate) fn count(&self, trace: &Trace, status: u16, time: Duration) {
        let mut counts = lock(&self.counts);
        counts.answers[usize::from(status / 100).min(5)] += 1;
        if trace.refusal.get().is_some() {
            *counts.refusals.entry(status).or_default() += 1;
        }
        let histogram = &mut counts.times[trace.route.get().copied().unwrap_or_default() as usize];
        histogram.sum += time;
        for count in &mut histogram.counts[BOUNDS.partition_point(|bound| *bound < time.as_secs_f64())..] {
            *count += 1;
        }
    }

    /// Whether a refusal is to be logged, and if so how many were skipped before it.
    pub(crate) fn admit_to_log(&self, tenant: Option<&String>) -> Option<u64> {
        let mut all = lock(&self.logged);
        let (since, logged, skipped) = all.entry(tenant.cloned()).or_insert((Instant::now(), 0, 0));
        if since.elapsed() >= Duration::from_secs(1) {
            (*since, *logged) = (Instant::now(), 0);
        }
        if *logged >= LOGGED_REFUSALS_A_SECOND {
            *skipped += 1;
            return None;
        }
        *logged += 1;
        Some(std::mem::take(skipped))
    }

    /// The answer to `/metrics`, which starts with `page`.
    pub fn finish(&self, page: Page) -> Reply {
        let counts = lock(&self.counts);
        // A counter that appears only at its first rise would hide that rise from an alert.
        let mut refusals = counts.refusals.clone();
        for status in [401, 429, 500, 503] {
            refusals.entry(status).or_default();
        }
        let mut page = page
            .each(
                Family::Counter("http_responses_total", "Answers, a sandbox's own too."),
                "class",
                (1..6).map(|class| (format!("{class}xx"), counts.answers[class])),
            )
            .each(
                Family::Counter("http_refusals_total", "Requests that Cofferdam refused."),
                "status",
                refusals,
            );
        let name = page
            .begin(Family::Histogram("http_request_duration_seconds", "The time until an answer begins."));
        for (route, Histogram { counts, sum }) in ["create", "control", "traffic"].iter().zip(counts.times) {
            for (bound, count) in BOUNDS.iter().map(f64::to_string).chain(["+Inf".into()]).zip(counts) {
                let _ = writeln!(page.0, "{name}_bucket{{route=\"{route}\",le=\"{bound}\"}} {count}");
            }
            let _ = writeln!(page.0, "{name}_sum{{route=\"{route}\"}} {}", sum.as_secs_f64());
            let _ = writeln!(page.0, "{name}_count{{route=\"{route}\"}} {}", counts[BOUNDS.len()]);
        }
        reply::text(200, "text/plain; version=0.0.4", page.0)
    }
}
