//! Which route a request is for, and who is asking.

use std::sync::Arc;
use std::time::Duration;

use http_body_util::{BodyExt, Limited};
use hyper::Request;
use hyper::body::Incoming;

use crate::builds::upload;
use crate::fleet::{Fleet, lock};
use crate::reply::{self, Answer, Call, Refusal, decode, form};
use crate::{own, traffic};

const MAX_BODY_BYTES: usize = 1 << 20;
const BODY_TIME: Duration = Duration::from_secs(30);

/// Runs what may wait for a warden or the disk.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Answer<T> + Send + 'static,
) -> Answer<T> {
    tokio::task::spawn_blocking(work).await.map_err(|error| Refusal(500, error.to_string()))?
}

pub(crate) async fn answer(fleet: Arc<Fleet>, request: Request<Incoming>) -> Answer {
    if let Some(target) = traffic::target(&fleet, &request)? {
        return traffic::pass(fleet, target, request).await;
    }
    let (head, body) = request.into_parts();
    match (head.method.as_str(), head.uri.path()) {
        ("GET", "/health") => return blocking(move || Ok(fleet.health())).await,
        ("GET", "/metrics") => return blocking(move || Ok(fleet.prometheus())).await,
        ("GET", "/cofferdam/v1/openapi.json") => {
            return Ok(reply::text(200, "application/json", own::OPENAPI));
        }
        ("PUT", path)
            if let Some((id, token)) =
                path.strip_prefix("/cofferdam/v1/uploads/").and_then(|rest| rest.split_once('/')) =>
        {
            return upload::receive(fleet, id, token, body).await;
        }
        _ => {}
    }
    let (key, shared) = (
        head.headers.get("x-api-key").map(|key| key.as_bytes().to_vec()).unwrap_or_default(),
        Arc::clone(&fleet),
    );
    let tenant = blocking(move || Ok(lock(&shared.store).tenant_of(&key)?)).await?;
    let tenant = tenant.ok_or_else(|| {
        Refusal(401, "X-API-Key is missing, unknown or revoked; make one with `cofferdam key create`".into())
    })?;
    fleet.count_request(&tenant)?;
    let body = tokio::time::timeout(BODY_TIME, Limited::new(body, MAX_BODY_BYTES).collect()).await;
    let body = body
        .ok()
        .and_then(Result::ok)
        .ok_or_else(|| Refusal(413, "the body is over 1 MiB, or did not arrive whole in 30 s".into()))?;
    let header = |name: &str| head.headers.get(name).and_then(|value| value.to_str().ok());
    let is_secure =
        header("x-forwarded-proto").map_or(fleet.settings.tls.is_some(), |scheme| scheme == "https");
    let origin = format!("http{}://{}", if is_secure { "s" } else { "" }, header("host").unwrap_or_default());
    let call =
        Call { tenant, origin, query: form(head.uri.query().unwrap_or_default()), body: body.to_bytes() };
    blocking(move || {
        let parts: Vec<_> = head.uri.path().split('/').skip(1).map(decode).collect();
        dispatch(&fleet, &call, head.method.as_str(), &parts.iter().map(String::as_str).collect::<Vec<_>>())
    })
    .await
}

fn dispatch(fleet: &Arc<Fleet>, call: &Call, method: &str, path: &[&str]) -> Answer {
    let lacking = || Err(Refusal(501, "Cofferdam lacks this route; docs/serve.md lists what it has".into()));
    let (is_own, path) = match path {
        ["cofferdam", "v1", rest @ ..] => (true, rest),
        ["v2" | "v3", rest @ ..] | rest => (false, rest),
    };
    // Every route about one sandbox passes this check.
    let (sandbox, rest) = match (method, path) {
        ("POST", ["sandboxes"]) if !is_own => return fleet.create(call),
        ("GET", ["sandboxes"]) if !is_own => return fleet.list(call),
        ("GET", ["snapshots"]) if !is_own => return fleet.list_snapshots(call),
        ("DELETE", ["templates", id]) if !is_own && *id != "tags" => return fleet.delete_template(call, id),
        ("POST", ["templates"]) if !is_own => return fleet.request_build(call),
        ("GET", ["templates", "aliases", name]) if !is_own => return fleet.find_alias(call, name),
        ("GET", ["templates", id, "files", hash]) if !is_own => return fleet.offer_upload(call, id, hash),
        ("POST", ["templates", id, "builds", _]) if !is_own => return fleet.start_build(call, id),
        ("GET", ["templates", id, "builds", _, "status"]) if !is_own => return fleet.build_status(call, id),
        (_, ["sandboxes", id, rest @ ..]) => (fleet.owned(&call.tenant, id)?, rest),
        _ => return lacking(),
    };
    match (is_own, method, rest) {
        (false, "GET", []) => Ok(reply::json(200, &fleet.detail(&sandbox.facts()))),
        (false, "DELETE", []) => fleet.kill(&sandbox),
        (false, "POST", ["timeout"]) => fleet.set_timeout(call, &sandbox),
        (false, "POST", ["pause"]) => fleet.pause(call, &sandbox),
        (false, "POST", ["connect" | "resume"]) => fleet.connect(call, &sandbox),
        (false, "GET", ["metrics"]) => Fleet::metrics(call, &sandbox),
        (false, "POST", ["fork"]) => fleet.fork(call, &sandbox),
        (false, "POST", ["snapshots"]) => fleet.take_snapshot(call, &sandbox),
        (false, "PUT", ["network"]) => fleet.set_network(call, &sandbox),
        (true, "GET", ["log"]) => own::log(call, &sandbox, None),
        (true, "GET", ["alerts"]) => own::log(call, &sandbox, Some("alert")),
        (true, "GET", ["grants"]) => own::grants(&sandbox),
        (true, "POST", ["grants"]) => fleet.grant(call, &sandbox),
        (true, "DELETE", ["grants", host]) => own::revoke(&sandbox, host),
        _ => lacking(),
    }
}
