//! The routes that are Cofferdam's own. `openapi.json` describes them.

use std::io::BufReader;
use std::time::Duration;

use cofferdam_api::reply;
use cofferdam_api::reply::{Answer, Refusal};
use cofferdam_policy::{Egress, Rule};
use cofferdam_state::audit;
use cofferdam_state::audit::{Reader, Store};
use cofferdam_wire::Step;
use serde_json::{Value, json};

use crate::quota::Account;
use crate::records::Build;
use crate::state::{Sandbox, Server};

/// A page ends at this many records, or once it has this many bytes.
const PAGE: usize = 1000;
const PAGE_BYTES: usize = 8 << 20;

/// The records from `?from=SEQ` on, a page at a time. The operator's policy and the host's details are left out.
pub fn log(account: &Account, sandbox: &Sandbox, from: usize, kind: Option<&str>) -> Answer {
    let (id, mut shown, mut bytes, mut earlier) = (Some(sandbox.handle.id()), Vec::new(), 0, 0);
    // A sandbox that is older than its tenant's directory has a log among the operator's.
    let logs = [Store::open(None)?.search(id, None)?, Store::open(Some(&account.tenant))?.search(id, None)?]
        .concat();
    // Parsing each record of a long log would take far longer than this search.
    let wanted = kind.map(|kind| format!(r#""kind":"{kind}""#));
    // It has a log for each start, and its records are numbered through them all.
    for path in logs {
        let mut log = Reader::open(&path).step("read the sandbox's log")?;
        let mut next = earlier + log.skip_towards(from.saturating_sub(earlier));
        for line in audit::records(BufReader::new(log)).map_while(Result::ok) {
            let seq = next;
            next += 1;
            if seq < from
                || wanted.as_ref().is_some_and(|text| memchr::memmem::find(&line, text.as_bytes()).is_none())
            {
                continue;
            }
            let Ok(mut record) = serde_json::from_slice::<serde_json::Map<String, Value>>(&line) else {
                break;
            };
            if kind.is_none_or(|kind| record.get("kind").is_some_and(|its| its == kind)) {
                record.insert("seq".into(), seq.into());
                shown.push(Value::Object(cofferdam_events::tenant_view(record)));
                bytes += line.len();
            }
            if shown.len() >= PAGE || bytes >= PAGE_BYTES {
                return Ok(reply::json(200, &shown.into()));
            }
        }
        earlier = next;
    }
    Ok(reply::json(200, &shown.into()))
}

pub fn grants(sandbox: &Sandbox) -> Answer {
    Ok(reply::json(200, &sandbox.handle.inspect()?.get("grants").cloned().unwrap_or(json!([]))))
}

/// It ends only grants. The lists are computed afresh at a restart, so a change to those would not last.
pub fn revoke(sandbox: &Sandbox, host: &str) -> Answer {
    let (rule, live): (Rule, _) = (host.parse().map_err(Refusal::bad)?, sandbox.handle.inspect()?);
    live["grants"]
        .as_array()
        .into_iter()
        .flatten()
        .find(|grant| grant["rule"] == json!(rule))
        .ok_or_else(|| Refusal::missing("grant"))?;
    sandbox.handle.revoke(&rule).map_err(Refusal::bad).map(|_| reply::done())
}

impl Server {
    /// Only what the ceiling allows without end can be granted, so a grant undoes no more than a request's own narrowing.
    pub fn check_grant(&self, build: &Build, host: &Rule) -> Answer<()> {
        let mut ceiling = self.ceiling(&build.tenant, &build.origin)?.network;
        ceiling.allow.retain(|entry| {
            entry.expires.is_none()
                && entry.requests.is_none()
                && entry.hosts.among(host).as_ref() == Some(host)
        });
        Egress::new(&ceiling)
            .decide(&host.example())
            .map(drop)
            .map_err(|_| Refusal(403, format!("{host} is outside your allowlist")))
    }

    pub fn grant(&self, sandbox: &Sandbox, host: &Rule, seconds: u32) -> Answer {
        let _turn = self.take_turn(sandbox)?;
        self.check_grant(&sandbox.facts().build, host)?;
        let time = Some(Duration::from_secs(seconds.into()))
            .filter(|time| !time.is_zero())
            .ok_or("seconds is at least 1")
            .map_err(Refusal::bad)?;
        sandbox.handle.grant(host, time).map_err(Refusal::bad).map(|_| reply::done())
    }
}
