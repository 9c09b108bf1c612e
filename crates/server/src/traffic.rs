//! Requests for a port inside a sandbox. Their bodies stream through, both ways, unread.

use std::collections::BTreeMap;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use cofferdam_envd::PORT as SERVICE;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::{Request, StatusCode};
use hyper_util::rt::TokioIo;
use sha2::{Digest, Sha256};

use crate::fleet::{Fleet, Sandbox, State};
use crate::frames::Frames;
use crate::reply::{Answer, Refusal, form};
use crate::route::blocking;
use crate::service::INTERPRETER_PORT;

const ACCESS: &str = "x-access-token";
const TRAFFIC: &str = "e2b-traffic-access-token";

pub(crate) struct Target {
    sandbox: Arc<Sandbox>,
    port: u16,
}

/// The same for a sandbox that has stopped, one that never was, and one whose token the caller lacks.
fn gone() -> Refusal {
    Refusal(502, "the sandbox was not found".into())
}

/// Compared as hashes, so that the time that it takes says nothing of the secret.
pub(crate) fn is_same(given: &str, secret: &str) -> bool {
    Sha256::digest(given) == Sha256::digest(secret)
}

/// The port that a request is for, if it is for any, once the caller has shown a right to it.
pub(crate) fn target(fleet: &Fleet, request: &Request<Incoming>) -> Answer<Option<Target>> {
    let header = |name: &str| request.headers().get(name).and_then(|value| value.to_str().ok());
    let by_host = || {
        let (label, domain) = header("host")?.split(':').next()?.split_once('.')?;
        let (port, id) = label
            .split_once('-')
            .filter(|_| fleet.settings.domain.as_ref().is_some_and(|own| own.eq_ignore_ascii_case(domain)))?;
        Some((id, port.parse().ok()?))
    };
    let port = || {
        header("e2b-sandbox-port")
            .map_or(Ok(SERVICE), str::parse)
            .map_err(|_| Refusal::bad("E2b-Sandbox-Port is not a port"))
    };
    let named =
        header("e2b-sandbox-id").map(|id| port().map(|port| (id, port))).transpose()?.or_else(by_host);
    let query = form(request.uri().query().unwrap_or_default());
    if request.uri().path() == "/files"
        && query.contains_key("signature")
        && named.is_none_or(|(_, port)| port == SERVICE)
    {
        return signed(fleet, request, &query).map(Some);
    }
    let Some((id, port)) = named else { return Ok(None) };
    let has_right = |sandbox: &Arc<Sandbox>| {
        sandbox.look(|facts| {
            let shows = |name, token: &str| header(name).is_some_and(|given| is_same(given, token));
            let is_public = facts.wishes.allow_public_traffic != Some(false)
                && fleet.settings.tenancy.of(&facts.build.tenant).public_ports;
            shows(ACCESS, &facts.access_token)
                || match port {
                    SERVICE => false,
                    // The Python SDK sends only this token there. It must not suffice to run code.
                    INTERPRETER_PORT => {
                        request.uri().path().starts_with("/contexts") && shows(TRAFFIC, &facts.traffic_token)
                    }
                    _ => is_public || shows(TRAFFIC, &facts.traffic_token),
                }
        })
    };
    Ok(Some(Target { sandbox: fleet.by_id(id).filter(has_right).ok_or_else(gone)?, port }))
}

/// Such a URL names no sandbox, so each one's token is tried.
fn signed(fleet: &Fleet, request: &Request<Incoming>, query: &BTreeMap<String, String>) -> Answer<Target> {
    let field = |name: &str| query.get(name).map_or("", String::as_str);
    let (use_, expiry) = (
        if request.method() == hyper::Method::GET { "read" } else { "write" },
        query.get("signature_expiration"),
    );
    // The service might read a name that comes twice otherwise than it was signed, and with no path would take any.
    let names: Vec<_> = request.uri().query().unwrap_or_default().split('&').collect();
    let is_plain = names.len() == query.len() && !field("path").is_empty();
    let is_signer = |sandbox: &Arc<Sandbox>| {
        let text = sandbox
            .look(|facts| format!("{}:{use_}:{}:{}", field("path"), field("username"), facts.access_token));
        let digest = Sha256::digest(expiry.map_or_else(|| text.clone(), |expiry| format!("{text}:{expiry}")));
        is_same(field("signature"), &format!("v1_{}", BASE64_STANDARD_NO_PAD.encode(digest)))
    };
    let sandbox = fleet
        .all()
        .into_iter()
        .find(is_signer)
        .filter(|_| is_plain)
        .ok_or_else(|| Refusal(401, "the signature is not valid".into()))?;
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
    if expiry.is_some_and(|expiry| !expiry.parse::<u64>().is_ok_and(|expiry| now <= expiry)) {
        return Err(Refusal(401, "signature is already expired".into()));
    }
    Ok(Target { sandbox, port: SERVICE })
}

pub(crate) async fn pass(
    fleet: Arc<Fleet>,
    Target { sandbox, port }: Target,
    mut request: Request<Incoming>,
) -> Answer {
    let stream = blocking(move || {
        match sandbox.look(|facts| (facts.state, facts.resumes_on_traffic)) {
            (State::Running, _) => {}
            (State::Paused, true) => fleet.wake_for_traffic(&sandbox)?,
            _ => return Err(gone()),
        }
        let mut stream = sandbox.handle.dial(port).map_err(|_| gone())?;
        if stream.is_none() && port == INTERPRETER_PORT {
            let _turn = fleet.take_turn(&sandbox).map_err(|_| gone())?;
            if sandbox.handle.dial(port).map_err(|_| gone())?.is_none() {
                fleet.start_interpreter(&sandbox.handle, &sandbox.facts().build)?;
            }
            stream = sandbox.handle.dial(port).map_err(|_| gone())?;
        }
        // It is a TCP socket on the container tier, which reads and writes alike.
        stream
            .map(UnixStream::from)
            .ok_or_else(|| Refusal(502, format!("the sandbox is running, but its port {port} is not open")))
    });
    let broken = |error: &dyn std::fmt::Display| {
        Refusal(502, format!("the port {port} gave no valid answer: {error}"))
    };
    let stream = stream.await?;
    let stream = stream
        .set_nonblocking(true)
        .and_then(|()| tokio::net::UnixStream::from_std(stream))
        .map_err(|error| broken(&error))?;
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await.map_err(|error| broken(&error))?;
    tokio::spawn(connection.with_upgrades());

    // The sandbox is hostile, and gets no credential.
    ["x-api-key", ACCESS, TRAFFIC].into_iter().for_each(|name| drop(request.headers_mut().remove(name)));
    let outer = hyper::upgrade::on(&mut request);
    let mut response = sender.send_request(request).await.map_err(|error| broken(&error))?;
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        let inner = hyper::upgrade::on(&mut response);
        tokio::spawn(async move {
            if let Ok((outer, inner)) = tokio::try_join!(outer, inner) {
                let _ =
                    tokio::io::copy_bidirectional(&mut TokioIo::new(outer), &mut TokioIo::new(inner)).await;
            }
        });
    } else {
        // That is about the connection inside. The caller's can serve again.
        response.headers_mut().remove(hyper::header::CONNECTION);
        *response.version_mut() = hyper::Version::HTTP_11;
    }
    let has_frames = port == SERVICE
        && response
            .headers()
            .get(hyper::header::CONTENT_TYPE)
            .is_some_and(|kind| kind == "application/connect+json");
    Ok(response.map(|body| if has_frames { Frames::new(body).boxed_unsync() } else { body.boxed_unsync() }))
}
