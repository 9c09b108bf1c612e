//! Which route a request is for, and who is asking.

use std::sync::Arc;
use std::time::Duration;

use http_body_util::{BodyExt, Limited};
use hyper::Request;
use hyper::body::Incoming;

use crate::builds::upload;
use crate::pace::{Lane, blocking};
use crate::quota::Usage;
use crate::reply::{self, Answer, Call, Refusal, decode, form};
use crate::state::{Server, lock};
use crate::{own, traffic};

const MAX_BODY_BYTES: usize = 1 << 20;
const BODY_TIME: Duration = Duration::from_secs(30);

pub(crate) async fn answer(server: Arc<Server>, request: Request<Incoming>) -> Answer {
    if let Some(target) = traffic::target(&server, &request)? {
        return traffic::pass(server, target, request).await;
    }
    let (head, body) = request.into_parts();
    match (head.method.as_str(), head.uri.path()) {
        ("GET", "/health") => return blocking(move || Ok(server.health())).await,
        ("GET", "/metrics") => return blocking(move || Ok(server.prometheus())).await,
        ("GET", "/cofferdam/v1/openapi.json") => {
            return Ok(reply::text(200, "application/json", own::OPENAPI));
        }
        ("PUT", path)
            if let Some((id, token)) =
                path.strip_prefix("/cofferdam/v1/uploads/").and_then(|rest| rest.split_once('/')) =>
        {
            return upload::receive(server, id, token, body).await;
        }
        _ => {}
    }
    let (key, shared) = (
        head.headers.get("x-api-key").map(|key| key.as_bytes().to_vec()).unwrap_or_default(),
        Arc::clone(&server),
    );
    let tenant = blocking(move || Ok(lock(&shared.store).tenant_of(&key)?)).await?;
    let tenant = tenant.ok_or_else(|| {
        Refusal(401, "X-API-Key is missing, unknown or revoked; make one with `cofferdam key create`".into())
    })?;
    server.pace.count_request(&tenant, server.terms(&tenant).requests_per_minute)?;
    let body = tokio::time::timeout(BODY_TIME, Limited::new(body, MAX_BODY_BYTES).collect()).await;
    let body = body
        .ok()
        .and_then(Result::ok)
        .ok_or_else(|| Refusal(413, "the body is over 1 MiB, or did not arrive whole in 30 s".into()))?;
    let header = |name: &str| head.headers.get(name).and_then(|value| value.to_str().ok());
    let is_secure =
        header("x-forwarded-proto").map_or(server.settings.tls.is_some(), |scheme| scheme == "https");
    let origin = format!("http{}://{}", if is_secure { "s" } else { "" }, header("host").unwrap_or_default());
    let call = Call {
        tenant: tenant.clone(),
        elsewhere: Usage::default(),
        origin,
        query: form(head.uri.query().unwrap_or_default()),
        body: body.to_bytes(),
    };
    Arc::clone(&server)
        .pace
        .run(Lane::Control, &tenant, move || {
            let parts: Vec<_> = head.uri.path().split('/').skip(1).map(decode).collect();
            dispatch(
                &server,
                &call,
                head.method.as_str(),
                &parts.iter().map(String::as_str).collect::<Vec<_>>(),
            )
        })
        .await
}

fn dispatch(server: &Arc<Server>, call: &Call, method: &str, path: &[&str]) -> Answer {
    let lacking = || Err(Refusal(501, "Cofferdam lacks this route; docs/serve.md lists what it has".into()));
    let (is_own, path) = match path {
        ["cofferdam", "v1", rest @ ..] => (true, rest),
        ["v2" | "v3", rest @ ..] | rest => (false, rest),
    };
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
        (_, ["sandboxes", id, rest @ ..]) => (server.owned(&call.tenant, id)?, rest),
        _ => return lacking(),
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
        (false, "PUT", ["network"]) => server.set_network(call, &sandbox),
        (true, "GET", ["log"]) => own::log(call, &sandbox, None),
        (true, "GET", ["alerts"]) => own::log(call, &sandbox, Some("alert")),
        (true, "GET", ["grants"]) => own::grants(&sandbox),
        (true, "POST", ["grants"]) => server.grant(call, &sandbox),
        (true, "DELETE", ["grants", host]) => own::revoke(&sandbox, host),
        _ => lacking(),
    }
}
