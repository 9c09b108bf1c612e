//! Which route a request is for, and who is asking.

use std::sync::Arc;

use hyper::Request;
use hyper::body::Incoming;
use hyper::http::request::Parts;

use crate::builds::upload;
use crate::fleet::Vouched;
use crate::listen::{Peer, Service};
use crate::metrics::Replies;
use crate::pace::{Lane, blocking};
use crate::quota::Account;
use crate::reply::{Answer, Call, Refusal, decode, form};
use crate::state::{Server, lock};
use crate::{fleet, own, reply, store, traffic};

pub(crate) const OPENAPI: &str = "/cofferdam/v1/openapi.json";

/// The build's id, and the token.
pub(crate) fn upload_of(path: &str) -> Option<(&str, &str)> {
    path.strip_prefix("/cofferdam/v1/uploads/")?.split_once('/')
}

pub(crate) fn parts(path: &str) -> Vec<String> {
    path.split('/').skip(1).map(decode).collect()
}

/// Whether it is one of our own routes, and the path without its version.
pub(crate) fn unversioned<'a>(path: &'a [&'a str]) -> (bool, &'a [&'a str]) {
    match path {
        ["cofferdam", "v1", rest @ ..] => (true, rest),
        ["v2" | "v3", rest @ ..] | rest => (false, rest),
    }
}

impl Service for Server {
    async fn answer(self: Arc<Self>, request: Request<Incoming>, peer: Peer) -> Answer {
        // A node serves the rest only through a gateway, which has checked any key.
        let is_open = self.member.is_none() || peer == Peer::Gateway;
        if peer == Peer::Gateway
            && let Some(vouched) = Vouched::read(request.headers())?
        {
            return fleet::answer(self, vouched, request).await;
        }
        if is_open && let Some(target) = traffic::target(&self, &request)? {
            return traffic::pass(self, target, request).await;
        }
        let (head, body) = request.into_parts();
        match (head.method.as_str(), head.uri.path()) {
            ("GET", "/health") => return blocking(move || Ok(self.health())).await,
            ("GET", "/metrics") => return blocking(move || Ok(self.prometheus())).await,
            ("GET", OPENAPI) => return Ok(reply::text(200, "application/json", own::OPENAPI)),
            ("PUT", path) if is_open && let Some((id, token)) = upload_of(path) => {
                return upload::receive(self, id, token, body).await;
            }
            _ if self.member.is_some() => {
                return Err(Refusal(401, "this is a node of a fleet; call its gateway".into()));
            }
            _ => {}
        }
        let key = store::hash(head.headers.get("x-api-key").map_or(&[][..], |key| key.as_bytes()));
        let tenant = lock(&self.keys).tenant_of(&key)?.ok_or_else(|| Refusal::unknown_key(""))?;
        self.pace.count_request(&tenant, self.terms(&tenant).requests_per_minute)?;
        let vouched = Vouched {
            account: Account { key, ..Account::of(&tenant) },
            origin: self.settings.door.origin(&head.headers),
        };
        control(self, vouched, head, body).await
    }

    fn replies(&self) -> &Replies {
        &self.replies
    }

    fn close(&self) {
        lock(&self.ledger).is_closing = true;
    }
}

/// Serves a request to the control plane, for a tenant who is known.
pub(crate) async fn control(server: Arc<Server>, vouched: Vouched, head: Parts, body: Incoming) -> Answer {
    let (tenant, Vouched { account, origin }) = (vouched.account.tenant.clone(), vouched);
    let (query, body) = (form(head.uri.query().unwrap_or_default()), reply::read(body).await?);
    let (call, shared) = (Call { account, origin, query, body }, Arc::clone(&server));
    let work = move || {
        let parts = parts(head.uri.path());
        let _terms = server.member.as_ref().map(|member| member.rely_on_terms(&call.account.tenant));
        dispatch(&server, &call, head.method.as_str(), &parts.iter().map(String::as_str).collect::<Vec<_>>())
    };
    shared.pace.run(Lane::Control, &tenant, work).await
}

fn dispatch(server: &Arc<Server>, call: &Call, method: &str, path: &[&str]) -> Answer {
    let (is_own, path) = unversioned(path);
    // Every route about one sandbox passes this check.
    let (sandbox, rest) = match (method, path) {
        ("POST", ["sandboxes"]) if !is_own => return server.create(call),
        ("GET", ["sandboxes"]) if !is_own => return server.list(call),
        ("GET", ["snapshots"]) if !is_own => return server.list_snapshots(call),
        ("DELETE", ["templates", id]) if !is_own && *id != "tags" => return server.delete_template(call, id),
        ("POST", ["templates"]) if !is_own => return server.request_build(call),
        ("GET", ["templates", "aliases", name]) if !is_own => return server.find_alias(call, name),
        ("GET", ["templates", id, "files", hash]) if !is_own => return server.offer_upload(call, id, hash),
        ("POST", ["templates", id, "builds", _]) if !is_own => return server.start_build(call, id),
        ("GET", ["templates", id, "builds", _, "status"]) if !is_own => return server.build_status(call, id),
        (_, ["sandboxes", id, rest @ ..]) => (server.owned(&call.account.tenant, id)?, rest),
        _ => return Err(Refusal::lacking()),
    };
    match (is_own, method, rest) {
        (false, "GET", []) => Ok(reply::json(200, &server.detail(&sandbox.facts()))),
        (false, "DELETE", []) => server.kill(&sandbox),
        (false, "POST", ["timeout"]) => server.set_timeout(call, &sandbox),
        (false, "POST", ["pause"]) => server.pause(call, &sandbox),
        (false, "POST", ["connect" | "resume"]) => server.connect(call, &sandbox),
        (false, "GET", ["metrics"]) => Server::metrics(call, &sandbox),
        (false, "POST", ["fork"]) => server.fork(call, &sandbox),
        (false, "POST", ["snapshots"]) => server.take_snapshot(call, &sandbox),
        (false, "PUT", ["paused-retention"]) => server.set_retention(call, &sandbox),
        (false, "PUT", ["network"]) => server.set_network(call, &sandbox),
        (true, "GET", ["log"]) => own::log(call, &sandbox, None),
        (true, "GET", ["alerts"]) => own::log(call, &sandbox, Some("alert")),
        (true, "GET", ["grants"]) => own::grants(&sandbox),
        (true, "POST", ["grants"]) => server.grant(call, &sandbox),
        (true, "DELETE", ["grants", host]) => own::revoke(&sandbox, host),
        _ => Err(Refusal::lacking()),
    }
}
