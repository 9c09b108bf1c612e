//! Sandboxes in E2B's words.

use std::time::{SystemTime, UNIX_EPOCH};

use cofferdam_api::page::Paging;
use cofferdam_api::reply::Answer;
use cofferdam_api::{date, reply};
use serde_json::{Value, json};

use crate::quota::Account;
use crate::records::{Facts, State, Tokens};
use crate::state::{Sandbox, Server};

/// The SDKs choose features by this.
pub(crate) const ENVD_VERSION: &str = "0.6.4";

fn state(facts: &Facts) -> &'static str {
    if facts.state == State::Running { "running" } else { "paused" }
}

impl Server {
    pub fn brief(&self, facts: &Facts, tokens: &Tokens) -> Value {
        json!({
            "sandboxID": self.public_id(facts),
            "templateID": facts.template,
            "clientID": "cofferdam",
            "envdVersion": ENVD_VERSION,
            "envdAccessToken": tokens.access,
            "trafficAccessToken": tokens.traffic,
            "domain": self.settings.door.domain,
        })
    }

    pub fn detail(&self, facts: &Facts) -> Value {
        json!({
            "sandboxID": self.public_id(facts),
            "templateID": facts.template,
            "clientID": "cofferdam",
            "envdVersion": ENVD_VERSION,
            "domain": self.settings.door.domain,
            "startedAt": date(facts.started),
            "endAt": date(facts.ends),
            "cpuCount": facts.build.cpus,
            "memoryMB": facts.build.memory_bytes >> 20,
            "diskSizeMB": facts.build.disk_bytes >> 20,
            "state": state(facts),
            "pausedRetentionSeconds": facts.retention_seconds,
            "expiresAt": (facts.state != State::Running).then(|| date(facts.kept_until())),
            "metadata": facts.metadata,
            "network": facts.network.describe(),
            "lifecycle": { "onTimeout": if facts.rests_as.is_some() { "pause" } else { "kill" }, "autoResume": facts.resumes_on_traffic },
        })
    }

    pub fn list(
        &self,
        account: &Account,
        filter: &cofferdam_api::operation::Filter,
        paging: &Paging,
    ) -> reply::Reply {
        let is_wanted = |facts: &Facts| {
            facts.build.tenant == account.tenant
                && filter.metadata.iter().all(|(name, value)| facts.metadata.get(name) == Some(value))
                && filter
                    .states
                    .as_ref()
                    .is_none_or(|states| states.iter().any(|wanted| wanted == state(facts)))
                && filter.template.as_ref().is_none_or(|template| *template == facts.template)
                && filter.started_after.is_none_or(|after| facts.started >= after)
        };
        let wanted =
            self.all().into_iter().filter(|sandbox| sandbox.look(is_wanted) && self.is_there(sandbox));
        let item = |facts: &Facts| {
            (facts.started.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos(), self.detail(facts))
        };
        paging.reply(wanted.map(|sandbox| sandbox.look(item)).collect())
    }

    /// One sample, of this moment. Its share of the CPUs is the mean since the start.
    pub fn metrics(sandbox: &Sandbox, start: Option<u64>, end: Option<u64>) -> Answer {
        let (Facts { build, started, .. }, live, now) =
            (sandbox.facts(), sandbox.handle.inspect()?, SystemTime::now());
        let (usage, unix) = (&live["usage"], now.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs());
        let is_asked =
            start.is_none_or(|start| start <= unix) && end.is_none_or(|end| unix <= end.saturating_add(1));
        let capacity = now.duration_since(started).unwrap_or_default().as_secs_f64().max(1.0)
            * f64::from(u32::try_from(build.cpus).unwrap_or(1));
        let sample = json!({
            "timestamp": date(now),
            "timestampUnix": unix,
            "cpuCount": build.cpus,
            "cpuUsedPct": (100.0 * usage["cpu_seconds"].as_f64().unwrap_or(0.0) / capacity).min(100.0),
            "memUsed": usage["memory_bytes"],
            "memTotal": build.memory_bytes,
            "memCache": 0,
            "diskUsed": usage["private_bytes"],
            "diskTotal": build.disk_bytes,
        });
        Ok(reply::json(200, &(is_asked && !usage.is_null()).then_some(sample).into_iter().collect()))
    }
}
