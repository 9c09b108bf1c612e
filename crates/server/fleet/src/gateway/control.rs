//! Where each request to the control plane goes.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use bytes::Bytes;
use cofferdam_api::protocol::Caller;
use cofferdam_api::{BASE, Forks, Tenant, Usage, lock, no_template};
use cofferdam_frontend::gateways::Vouched;
use cofferdam_frontend::observe::{Route, Trace};
use cofferdam_frontend::reply::{Answer, Refusal, Reply};
use cofferdam_frontend::{reply, route};
use hyper::{Method, Response, Uri};
use serde_json::{Value, json};

use super::Gateway;
use super::admission::Pass;
use super::link::{Question, Target, path_of, remove_ours, unanswered};
use super::place::Wanted;
use crate::view::View;

const MAX_TRIES: usize = 6;
/// A request may wait for its turn, for a boot, and for a ready command.
const PATIENCE: Duration = Duration::from_mins(6);

#[derive(Clone)]
pub(super) struct ControlCall {
    pub tenant: String,
    /// The hash of the caller's key.
    pub key: String,
    pub terms: Tenant,
    pub origin: String,
    pub method: Method,
    pub uri: Uri,
    pub body: Bytes,
    pub idempotency_key: Option<String>,
    pub trace: Arc<Trace>,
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

fn pass_back(call: &ControlCall, mut answer: Response<Bytes>) -> Reply {
    call.trace.note(answer.status().as_u16(), answer.body());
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
            ("GET", ["sandboxes" | "snapshots" | "templates"]) if !is_own => self.list(call).await,
            ("POST", ["templates"]) if !is_own => {
                self.try_nodes(call, |view, tried| self.wanted(call).for_build(view, tried)).await
            }
            ("GET", ["templates", "aliases", name]) if !is_own => {
                if self.is_offered(call, name) {
                    return Ok(reply::json(200, &json!({ "templateID": name, "public": true })));
                }
                self.send(call, self.find_template(call, name).await?.pop(), no_template(name)).await
            }
            ("POST", ["templates", "tags"]) if !is_own => self.assign_tags(call).await,
            ("DELETE", ["templates", name]) if !is_own => {
                let named = call.field("name");
                let name = if *name == "tags" { named.as_str().unwrap_or_default() } else { name };
                let mut answer = Err(Refusal::missing("template"));
                for node in self.find_template(call, name).await? {
                    match self.send(call, Some(node), Refusal::missing("template")).await? {
                        refused if !refused.status().is_success() => return Ok(refused),
                        done => answer = Ok(done),
                    }
                }
                answer
            }
            ("GET", ["templates", name] | ["templates", name, "tags" | "builds"]) if !is_own => {
                // A template whose first build has not succeeded is known only where that ran.
                let builder = || self.wanted(call).for_build(&lock(&self.view), &[]);
                self.send(
                    call,
                    self.find_template(call, name).await?.pop().or_else(builder),
                    no_template(name),
                )
                .await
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
                let missing = self.absence_of(id, Some(&call.tenant), Refusal::missing("sandbox"));
                self.send(call, self.holder_of(id), missing).await
            }
            _ => Err(Refusal::lacking()),
        }
    }

    /// The template's builds may be on several nodes, and the others must give the tags up.
    async fn assign_tags(&self, call: &ControlCall) -> Answer {
        let target = call.field("target");
        let target = target.as_str().unwrap_or_default();
        let (name, holder) =
            (target.split(':').next().unwrap_or_default(), self.find_template(call, target).await?.pop());
        let others = self.find_template(call, name).await?;
        let answer = self.send(call, holder.clone(), no_template(target)).await?;
        if !answer.status().is_success() {
            return Ok(answer);
        }
        let removal = ControlCall {
            method: Method::DELETE,
            body: json!({ "name": name, "tags": call.field("tags") }).to_string().into(),
            idempotency_key: None,
            ..call.clone()
        };
        let is_other = |node: &Target| holder.as_ref().is_some_and(|holder| holder.tag != node.tag);
        for node in others.into_iter().filter(is_other) {
            let removed = self.send(&removal, Some(node), unanswered()).await?;
            if !removed.status().is_success() {
                return Ok(removed);
            }
        }
        Ok(answer)
    }

    pub(super) fn wanted<'a>(&self, call: &'a ControlCall) -> Wanted<'a> {
        let isolation = call.terms.isolation.unwrap_or(self.settings.isolation);
        Wanted { tenant: &call.tenant, terms: &call.terms, isolation }
    }

    /// Whether it is one of the operator's templates.
    fn is_offered(&self, call: &ControlCall, template: &str) -> bool {
        lock(&self.view).nodes().any(|node| self.wanted(call).suits(&node) && node.has_template(template))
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
        let (template, _) = (asked.as_str().unwrap_or(BASE), call.trace.route.set(Route::Create));
        if self.is_offered(call, template) {
            let _pass = self.admit(call, 1).await?;
            let pick = |view: &View, tried: &[Target]| match &call.idempotency_key {
                Some(key) => wanted.for_repeatable(view, template, key, tried),
                None => wanted.for_sandbox(view, template, tried),
            };
            return self.try_nodes(call, pick).await;
        }
        if !lock(&self.view).nodes().any(|node| wanted.suits(&node)) {
            return Err(no_node(wanted));
        }
        let node = self.find_template(call, template).await?.pop();
        // The tenant's tier may have changed since it was made.
        let suits = |node: &Target| lock(&self.view).node(&node.tag).is_some_and(|node| wanted.suits(&node));
        let _pass = self.admit(call, 1).await?;
        self.send(
            call,
            node.filter(suits),
            self.absence_of(template, Some(&call.tenant), no_template(template)),
        )
        .await
    }

    async fn relay(&self, call: &ControlCall, node: &Target) -> Answer<Option<Response<Bytes>>> {
        let elsewhere = usage(&lock(&self.view), &call.tenant, &node.tag);
        let caller = Caller {
            key: call.key.clone(),
            origin: call.origin.clone(),
            elsewhere,
            isolation: Some(self.wanted(call).isolation),
            request: call.trace.id.clone(),
            idempotency_key: call.idempotency_key.clone(),
        };
        let vouched = Vouched { tenant: call.tenant.clone(), caller };
        let (method, path, body) = (&call.method, path_of(&call.uri), call.body.clone());
        self.ask(node, Question { vouched, method, path, body, patience: PATIENCE }).await
    }

    async fn send(&self, call: &ControlCall, node: Option<Target>, missing: Refusal) -> Answer {
        let Some(node) = node else { return Err(missing) };
        self.relay(call, &node)
            .await?
            .map(|answer| pass_back(call, answer))
            .ok_or_else(|| self.unreachable(&node, missing))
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
                    return Ok(pass_back(call, answer));
                }
                Some(answer) => last = Ok(answer),
                // It may have been done there, and the caller has asked that it be done only once.
                None if call.idempotency_key.is_some() => return Err(unanswered()),
                None => last = last.map_err(|_| unanswered()),
            }
            tried.push(node);
        }
        last.map(|answer| pass_back(call, answer))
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
