//! Where each request to the control plane goes.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use bytes::Bytes;
use cofferdam_api::protocol::Caller;
use cofferdam_api::{BASE, Forks, Tenant, Usage, lock, no_template};
use cofferdam_frontend::gateways::Vouched;
use cofferdam_frontend::reply::{Answer, Refusal, Reply};
use cofferdam_frontend::{reply, route};
use hyper::{Method, Response, Uri};
use serde_json::{Value, json};

use super::Gateway;
use super::admission::Pass;
use super::link::{Question, Target, path_of, remove_ours, unanswered};
use super::place::{Wanted, has_template};
use crate::view::View;

const MAX_TRIES: usize = 6;
/// A request may wait for its turn, for a boot, and for a ready command.
const PATIENCE: Duration = Duration::from_mins(6);

pub(super) struct ControlCall {
    pub tenant: String,
    /// The hash of the caller's key.
    pub key: String,
    pub terms: Tenant,
    pub origin: String,
    pub method: Method,
    pub uri: Uri,
    pub body: Bytes,
}

impl ControlCall {
    /// The node judges a body that is not valid.
    fn field(&self, name: &str) -> Value {
        serde_json::from_slice::<Value>(&self.body)
            .ok()
            .and_then(|mut body| body.get_mut(name).map(Value::take))
            .unwrap_or_default()
    }
}

fn pass_back(mut answer: Response<Bytes>) -> Reply {
    remove_ours(answer.headers_mut());
    answer.headers_mut().remove(hyper::header::CONNECTION);
    answer.map(reply::whole)
}

/// What the tenant has, leaving out the node with this tag. A node that is gone holds nothing of use.
fn usage(view: &View, tenant: &str, except: &str) -> Usage {
    let others = view.nodes().filter(|node| node.tag != except && !node.is_lost());
    others.map(|node| node.entry.usage(tenant)).sum()
}

impl Gateway {
    pub(super) async fn control(&self, call: &ControlCall) -> Answer {
        let parts = route::parts(call.uri.path());
        let parts: Vec<_> = parts.iter().map(String::as_str).collect();
        let (is_own, path) = route::unversioned(&parts);
        match (call.method.as_str(), path) {
            ("POST", ["sandboxes"]) if !is_own => self.create(call).await,
            ("GET", ["sandboxes" | "snapshots"]) if !is_own => self.list(call).await,
            ("POST", ["templates"]) if !is_own => {
                self.try_nodes(call, |view, tried| self.wanted(call).for_build(view, tried)).await
            }
            ("GET", ["templates", "aliases", name]) if !is_own => {
                if self.is_offered(call, name) {
                    return Ok(reply::json(200, &json!({ "templateID": name, "public": true })));
                }
                self.send(call, self.find_template(call, name).await?.pop(), no_template(name)).await
            }
            ("DELETE", ["templates", name]) if !is_own && *name != "tags" => {
                let mut answer = Err(Refusal::missing("template"));
                for node in self.find_template(call, name).await? {
                    answer = Ok(self.send(call, Some(node), Refusal::missing("template")).await?);
                }
                answer
            }
            ("GET" | "POST", ["templates", id, "files" | "builds", ..]) if !is_own => {
                self.send(call, self.holder_of(id), Refusal::missing("build")).await
            }
            (method, ["sandboxes", id, rest @ ..]) => {
                let _pass = match (method, rest) {
                    ("POST", ["fork"]) => Some(self.admit(call, Forks::count_in(&call.body)).await?),
                    ("POST", ["connect" | "resume" | "snapshots"]) => Some(self.admit(call, 1).await?),
                    _ => None,
                };
                self.send(call, self.holder_of(id), Refusal::missing("sandbox")).await
            }
            _ => Err(Refusal::lacking()),
        }
    }

    pub(super) fn wanted<'a>(&self, call: &'a ControlCall) -> Wanted<'a> {
        let isolation = call.terms.isolation.unwrap_or(self.settings.isolation);
        Wanted { tenant: &call.tenant, terms: &call.terms, isolation }
    }

    /// Whether it is one of the operator's templates.
    fn is_offered(&self, call: &ControlCall, template: &str) -> bool {
        lock(&self.view).nodes().any(|node| self.wanted(call).suits(&node) && has_template(&node, template))
    }

    /// For what may add as much as `count` sandboxes.
    async fn admit<'a>(&'a self, call: &'a ControlCall, count: u64) -> Answer<Pass<'a>> {
        let (count, mut most) = (count.max(1), Usage::default());
        for node in lock(&self.view).nodes().filter(|node| self.wanted(call).suits(node)) {
            let Usage { memory, disk, .. } = node.report.largest;
            // A snapshot puts memory on the disk too.
            (most.memory, most.disk) = (most.memory.max(memory), most.disk.max(disk.saturating_add(memory)));
        }
        let times = |bytes: u64| bytes.min(1 << 48) * count;
        let most = Usage { sandboxes: count, memory: times(most.memory), disk: times(most.disk) };
        let known = || usage(&lock(&self.view), &call.tenant, "");
        self.admission.enter(&call.tenant, call.terms.quota, most, known).await
    }

    async fn create(&self, call: &ControlCall) -> Answer {
        let (asked, wanted) = (call.field("templateID"), self.wanted(call));
        let template = asked.as_str().unwrap_or(BASE);
        if self.is_offered(call, template) {
            let _pass = self.admit(call, 1).await?;
            return self.try_nodes(call, |view, tried| wanted.for_sandbox(view, template, tried)).await;
        }
        if !lock(&self.view).nodes().any(|node| wanted.suits(&node)) {
            return Err(no_node(wanted));
        }
        let node = self.find_template(call, template).await?.pop();
        // The tenant's tier may have changed since it was made.
        let suits = |node: &Target| lock(&self.view).node(&node.tag).is_some_and(|node| wanted.suits(&node));
        let _pass = self.admit(call, 1).await?;
        self.send(call, node.filter(suits), no_template(template)).await
    }

    async fn relay(&self, call: &ControlCall, node: &Target) -> Answer<Option<Response<Bytes>>> {
        let elsewhere = usage(&lock(&self.view), &call.tenant, &node.tag);
        let caller = Caller {
            key: call.key.clone(),
            origin: call.origin.clone(),
            elsewhere,
            isolation: Some(self.wanted(call).isolation),
        };
        let vouched = Vouched { tenant: call.tenant.clone(), caller };
        let (method, path, body) = (&call.method, path_of(&call.uri), call.body.clone());
        self.ask(node, Question { vouched, method, path, body, patience: PATIENCE }).await
    }

    async fn send(&self, call: &ControlCall, node: Option<Target>, missing: Refusal) -> Answer {
        let Some(node) = node else { return Err(missing) };
        self.relay(call, &node).await?.map(pass_back).ok_or_else(|| self.unreachable(&node, missing))
    }

    /// Goes on to another node when the fault may be that node's alone.
    async fn try_nodes(
        &self,
        call: &ControlCall,
        pick: impl Fn(&View, &[Target]) -> Option<Target>,
    ) -> Answer {
        let (mut tried, mut last) = (Vec::new(), Err(no_node(self.wanted(call))));
        while let Some(node) =
            (tried.len() < MAX_TRIES).then(|| self.reserve(|view| pick(view, &tried))).flatten()
        {
            let answer = self.relay(call, &node).await;
            lock(&self.view).update(&node.tag, |entry| entry.pending = entry.pending.saturating_sub(1));
            match answer? {
                Some(answer) if ![404, 500, 503].contains(&answer.status().as_u16()) => {
                    return Ok(pass_back(answer));
                }
                Some(answer) => last = Ok(pass_back(answer)),
                None => last = last.map_err(|_| unanswered()),
            }
            tried.push(node);
        }
        last
    }

    fn reserve(&self, pick: impl FnOnce(&View) -> Option<Target>) -> Option<Target> {
        let (began, mut view) = (Instant::now(), lock(&self.view));
        let node = pick(&view)?;
        view.update(&node.tag, |entry| entry.pending += 1);
        self.placements.fetch_add(1, Ordering::Relaxed);
        let time = u64::try_from(began.elapsed().as_nanos()).unwrap_or_default();
        self.placement_nanoseconds.fetch_add(time, Ordering::Relaxed);
        Some(node)
    }
}

fn no_node(Wanted { isolation, terms, .. }: Wanted<'_>) -> Refusal {
    let own = if terms.is_dedicated { " of your own" } else { "" };
    Refusal(
        503,
        format!(
            "no node{own} of the tier {isolation} takes your sandboxes now; try again, or ask the operator"
        ),
    )
}
