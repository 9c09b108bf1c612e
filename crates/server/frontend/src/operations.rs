//! Turns a request to the control plane into a typed operation, so that the broker parses no path, query or JSON.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::time::SystemTime;

use cofferdam_api::NetworkRequest;
use cofferdam_api::operation::{Filter, OnSandbox, Operation, Recipe, TemplateView};
use cofferdam_api::page::Paging;
use hyper::http::request::Parts;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::reply::{Answer, Refusal, decode, form};
use crate::route;

struct Input<'a> {
    query: BTreeMap<String, String>,
    body: &'a [u8],
}

/// The fields of the small bodies.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Fields {
    timeout: Option<u32>,
    memory: Option<bool>,
    name: Option<String>,
    paused_retention_seconds: Option<u32>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Grant {
    host: String,
    seconds: u32,
}

impl Input<'_> {
    fn json<T: DeserializeOwned>(&self) -> Answer<T> {
        let body = if self.body.is_empty() { b"{}" } else { self.body };
        let details = cofferdam_api::reply::DETAILS;
        serde_json::from_slice(body)
            .map_err(|error| Refusal::bad(format!("the body is not valid{details}{error}")))
    }

    fn text(&self, name: &str) -> Option<String> {
        self.query.get(name).cloned()
    }

    fn number<T: FromStr>(&self, name: &str) -> Answer<Option<T>> {
        self.text(name)
            .map(|text| text.parse().map_err(|_| Refusal::bad(format!("{name} is not a number"))))
            .transpose()
    }

    fn list(&self, name: &str) -> Option<Vec<String>> {
        self.text(name).map(|items| items.split(',').map(Into::into).collect())
    }

    fn keeps_memory(&self) -> Answer<bool> {
        Ok(self.json::<Fields>()?.memory != Some(false))
    }
}

pub(crate) fn parse(head: &Parts, body: &[u8]) -> Answer<Operation> {
    let input = Input { query: form(head.uri.query().unwrap_or_default()), body };
    let parts = route::parts(head.uri.path());
    let parts: Vec<_> = parts.iter().map(String::as_str).collect();
    let (method, (is_own, path)) = (head.method.as_str(), route::unversioned(&parts));
    Ok(match (is_own, method, path) {
        (false, "POST", ["sandboxes"]) => create(&input)?,
        (false, "GET", ["sandboxes"]) => Operation::List(filter(&input)?, Paging::of(&input.query)?),
        (_, _, ["sandboxes", id, rest @ ..]) => {
            Operation::OnSandbox((*id).into(), on_sandbox(is_own, method, rest, &input)?)
        }
        (false, "GET", ["snapshots"]) => Operation::ListSnapshots {
            sandbox: input.text("sandboxID"),
            name: input.text("name"),
            paging: Paging::of(&input.query)?,
        },
        (false, "POST", ["templates"]) => Operation::RequestBuild(input.json()?, input.json()?),
        (false, "GET", ["templates"]) => Operation::ListTemplates(Paging::of(&input.query)?),
        (false, "POST", ["templates", "tags"]) => Operation::AssignTags(input.json()?),
        (false, "DELETE", ["templates", "tags"]) => Operation::RemoveTags(input.json()?),
        (false, "DELETE", ["templates", id]) => Operation::DeleteTemplate((*id).into()),
        (false, "GET", ["templates", "aliases", name]) => Operation::FindAlias((*name).into()),
        (false, "GET", ["templates", id]) => Operation::ShowTemplate((*id).into(), TemplateView::Summary),
        (false, "GET", ["templates", id, "tags"]) => {
            Operation::ShowTemplate((*id).into(), TemplateView::Tags)
        }
        (false, "GET", ["templates", id, "builds"]) => {
            let (statuses, tags, paging) =
                (input.list("statuses"), input.list("tags"), Paging::of(&input.query)?);
            Operation::ShowTemplate((*id).into(), TemplateView::Builds { statuses, tags, paging })
        }
        (false, "GET", ["templates", id, "files", hash]) => {
            Operation::OfferUpload { build: (*id).into(), hash: (*hash).into() }
        }
        (false, "POST", ["templates", id, "builds", _]) => {
            Operation::StartBuild((*id).into(), recipe(&input).map_err(|Refusal(_, cause)| cause))
        }
        (false, "GET", ["templates", id, "builds", _, "status"]) => Operation::BuildStatus {
            build: (*id).into(),
            from_line: input.number("logsOffset")?.unwrap_or(0),
        },
        _ => return Err(Refusal::lacking()),
    })
}

fn on_sandbox(is_own: bool, method: &str, path: &[&str], input: &Input<'_>) -> Answer<OnSandbox> {
    let fields = || input.json::<Fields>();
    Ok(match (is_own, method, path) {
        (false, "GET", []) => OnSandbox::Describe,
        (false, "DELETE", []) => OnSandbox::Kill,
        (false, "POST", ["timeout"]) => {
            OnSandbox::SetTimeout(fields()?.timeout.ok_or_else(|| Refusal::bad("timeout is missing"))?)
        }
        (false, "PUT", ["paused-retention"]) => OnSandbox::SetRetention(fields()?.paused_retention_seconds),
        (false, "POST", ["pause"]) => OnSandbox::Pause { keeps_memory: input.keeps_memory()? },
        (false, "POST", ["connect" | "resume"]) => OnSandbox::Connect {
            seconds: fields()?.timeout,
            keeps_memory: input.keeps_memory()?,
            sizing: input.json()?,
        },
        (false, "GET", ["metrics"]) => OnSandbox::Metrics {
            start: input.number("start").unwrap_or(None),
            end: input.number("end").unwrap_or(None),
        },
        (false, "POST", ["fork"]) => OnSandbox::Fork(input.json()?),
        (false, "POST", ["snapshots"]) => {
            OnSandbox::Snapshot { name: fields()?.name, keeps_memory: input.keeps_memory()? }
        }
        (false, "PUT", ["network"]) => {
            NetworkRequest::check_known(&input.json()?)?;
            OnSandbox::SetNetwork(input.json()?)
        }
        (true, "GET", [kind @ ("log" | "alerts")]) => {
            OnSandbox::Log { from: input.number("from")?.unwrap_or(0), only_alerts: *kind == "alerts" }
        }
        (true, "GET", ["grants"]) => OnSandbox::Grants,
        (true, "POST", ["grants"]) => {
            input.json().map(|Grant { host, seconds }| OnSandbox::Grant { host, seconds })?
        }
        (true, "DELETE", ["grants", host]) => OnSandbox::Revoke((*host).into()),
        _ => return Err(Refusal::lacking()),
    })
}

fn create(input: &Input<'_>) -> Answer<Operation> {
    let body: Value = input.json()?;
    if body["volumeMounts"].get(0).is_some() || !body["iam"].is_null() {
        return Err(Refusal::bad("Cofferdam has neither volumes nor iam"));
    }
    if body["mcp"].as_object().is_some_and(|servers| !servers.is_empty()) {
        return Err(Refusal::bad("Cofferdam has no MCP gateway"));
    }
    NetworkRequest::check_known(&body["network"])?;
    Ok(Operation::Create(input.json()?, input.json()?))
}

fn recipe(input: &Input<'_>) -> Answer<Recipe> {
    if !input.json::<Value>()?["fromImageRegistry"].is_null() {
        return Err(Refusal::bad("a build pulls nothing; ask the operator for the image"));
    }
    input.json()
}

fn filter(input: &Input<'_>) -> Answer<Filter> {
    let metadata = form(&input.text("metadata").unwrap_or_default());
    Ok(Filter {
        metadata: metadata.iter().map(|(name, value)| (decode(name), decode(value))).collect(),
        states: input.list("state"),
        template: input.text("template"),
        started_after: input.text("startedAfter").as_deref().map(parse_date).transpose()?,
    })
}

/// The SDKs write UTC as `Z` or as `+00:00`.
fn parse_date(text: &str) -> Answer<SystemTime> {
    humantime::parse_rfc3339_weak(text.strip_suffix("+00:00").unwrap_or(text))
        .map_err(|_| Refusal::bad("a date must be in RFC 3339, and in UTC"))
}
