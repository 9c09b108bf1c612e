//! Requests for a port inside a sandbox. Their bodies stream through, both ways, unread.

use std::collections::BTreeMap;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use cofferdam_envd::PORT as SERVICE;
use cofferdam_runtime::served;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::{Request, StatusCode};
use hyper_util::rt::TokioIo;
use sha2::{Digest, Sha256};

use crate::frames::Frames;
use crate::pace::Lane;
use crate::reply::{Answer, Refusal, form};
use crate::service::INTERPRETER_PORT;
use crate::state::{Sandbox, Server, State};

const ACCESS: &str = "x-access-token";
const SIGNED_FIELDS: [&str; 4] = ["path", "username", "signature", "signature_expiration"];
const MAX_SIGNED_BYTES: usize = 16 << 10;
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
pub(crate) fn target(server: &Server, request: &Request<Incoming>) -> Answer<Option<Target>> {
    let header = |name: &str| request.headers().get(name).and_then(|value| value.to_str().ok());
    let by_host = || {
        let (label, domain) = header("host")?.split(':').next()?.split_once('.')?;
        let (port, id) = label.split_once('-').filter(|_| {
            server.settings.domain.as_ref().is_some_and(|own| own.eq_ignore_ascii_case(domain))
        })?;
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
        return signed(server, request, &query).map(Some);
    }
    let Some((id, port)) = named else { return Ok(None) };
    if port == served::PROXY_PORT || request.method() == hyper::Method::CONNECT {
        return Err(Refusal::bad("a sandbox's own way out is not reached from outside"));
    }
    let has_right = |sandbox: &Arc<Sandbox>| {
        sandbox.look(|facts| {
            let shows = |name, token: &str| header(name).is_some_and(|given| is_same(given, token));
            let is_public = facts.wishes.allow_public_traffic != Some(false)
                && server.terms(&facts.build.tenant).public_ports;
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
    Ok(Some(Target { sandbox: server.by_id(id).filter(has_right).ok_or_else(gone)?, port }))
}

/// Such a URL names no sandbox, so each one's token is tried.
fn signed(server: &Server, request: &Request<Incoming>, query: &BTreeMap<String, String>) -> Answer<Target> {
    let field = |name: &str| query.get(name).map_or("", String::as_str);
    let (use_, expiry) = (
        if request.method() == hyper::Method::GET { "read" } else { "write" },
        query.get("signature_expiration"),
    );
    // The service would read a name that is encoded, or comes twice, otherwise than it was signed. With no path it
    // would take any.
    let text = request.uri().query().unwrap_or_default();
    let names: Vec<_> = text.split('&').map(|pair| pair.split('=').next().unwrap_or_default()).collect();
    let is_plain = names.len() == query.len()
        && names.iter().all(|name| SIGNED_FIELDS.contains(name))
        && !field("path").is_empty();
    let invalid = || Refusal(401, "the signature is not valid".into());
    if !is_plain || text.len() > MAX_SIGNED_BYTES || expiry.is_some_and(|expiry| expiry.len() > 20) {
        return Err(invalid());
    }
    let start = Sha256::new_with_prefix(format!("{}:{use_}:{}:", field("path"), field("username")));
    let (end, given) = (
        expiry.map(|expiry| format!(":{expiry}")).unwrap_or_default(),
        field("signature").strip_prefix("v1_").ok_or_else(invalid)?,
    );
    let given = Sha256::digest(BASE64_STANDARD_NO_PAD.decode(given).map_err(|_| invalid())?);
    let is_signer = |sandbox: &Arc<Sandbox>| {
        Sha256::digest(
            sandbox
                .look(|facts| start.clone().chain_update(&facts.access_token))
                .chain_update(&end)
                .finalize(),
        ) == given
    };
    let sandbox = server.all().into_iter().find(is_signer).ok_or_else(invalid)?;
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
    if expiry.is_some_and(|expiry| !expiry.parse::<u64>().is_ok_and(|expiry| now <= expiry)) {
        return Err(Refusal(401, "signature is already expired".into()));
    }
    Ok(Target { sandbox, port: SERVICE })
}

pub(crate) async fn pass(
    server: Arc<Server>,
    Target { sandbox, port }: Target,
    mut request: Request<Incoming>,
) -> Answer {
    let (shared, tenant) = (Arc::clone(&server), sandbox.look(|facts| facts.build.tenant.clone()));
    let stream = shared.pace.run(Lane::Traffic, &tenant, move || {
        match sandbox.look(|facts| (facts.state, facts.resumes_on_traffic)) {
            (State::Running, _) => {}
            (State::Paused, true) => server.wake_for_traffic(&sandbox)?,
            // The SDKs look for the first words.
            _ => {
                return Err(Refusal(
                    502,
                    "the sandbox was not found running, but paused; connect to it first".into(),
                ));
            }
        }
        let mut stream = sandbox.handle.dial(port).map_err(|_| gone())?;
        if stream.is_none() && port == INTERPRETER_PORT {
            let _turn = server.take_turn(&sandbox).map_err(|_| gone())?;
            if sandbox.handle.dial(port).map_err(|_| gone())?.is_none() {
                server.start_interpreter(&sandbox.handle, &sandbox.facts().build)?;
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
