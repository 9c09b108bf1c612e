//! Requests for a port inside a sandbox. Their bodies stream through, both ways, unread.

use std::os::unix::net::UnixStream;
use std::sync::Arc;

use cofferdam_blueprint::served;
use cofferdam_envd::PORT as SERVICE;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::upgrade::OnUpgrade;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use sha2::{Digest, Sha256};
use tokio::sync::{oneshot, watch};

use crate::access::{Holder, Revocable, Tokens};
use crate::frames::{Cause, Frames};
use crate::pace::{Lane, blocking};
use crate::reply::{Answer, Refusal, Reply, header};
use crate::service::INTERPRETER_PORT;
use crate::signed::Signed;
use crate::state::{Sandbox, Server, State};

const ACCESS: &str = "x-access-token";
const TRAFFIC: &str = "e2b-traffic-access-token";

type Pauses = watch::Receiver<()>;

pub(crate) struct Target {
    sandbox: Arc<Sandbox>,
    port: u16,
    /// `None` if the port is public.
    holder: Option<Holder>,
}

/// The same for a sandbox that has stopped, one that never was, and one whose token the caller lacks.
pub(crate) fn gone() -> Refusal {
    Refusal(502, "the sandbox was not found".into())
}

fn paused() -> Refusal {
    // The SDKs look for the first words.
    Refusal(502, "the sandbox was not found running, but paused; connect to it first".into())
}

/// Compared as hashes, so that the time that it takes says nothing of the secret.
pub(crate) fn is_same(given: &str, secret: &str) -> bool {
    Sha256::digest(given) == Sha256::digest(secret)
}

/// What a request says of the sandbox that it is for.
pub(crate) enum Address<'a> {
    Port(&'a str, u16),
    /// The id, if it has one.
    Signed(Option<&'a str>, Signed),
}

/// `None` for a request to the control plane.
pub(crate) fn address<'a>(
    domain: Option<&str>,
    request: &'a Request<Incoming>,
) -> Answer<Option<Address<'a>>> {
    let header = |name| header(request.headers(), name);
    let by_host = || {
        let (label, rest) = header("host")?.split(':').next()?.split_once('.')?;
        let (port, id) =
            label.split_once('-').filter(|_| domain.is_some_and(|own| own.eq_ignore_ascii_case(rest)))?;
        Some((id, port.parse().ok()?))
    };
    let port = || {
        header("e2b-sandbox-port")
            .map_or(Ok(SERVICE), str::parse)
            .map_err(|_| Refusal::bad("E2b-Sandbox-Port is not a port"))
    };
    let named =
        header("e2b-sandbox-id").map(|id| port().map(|port| (id, port))).transpose()?.or_else(by_host);
    if named.is_none_or(|(_, port)| port == SERVICE)
        && let Some(signed) = Signed::of(request)?
    {
        return Ok(Some(Address::Signed(named.map(|(id, _)| id), signed)));
    }
    Ok(named.map(|(id, port)| Address::Port(id, port)))
}

/// The port that a request is for, if it is for any, once the caller has shown a right to it.
pub(crate) fn target(server: &Server, request: &Request<Incoming>) -> Answer<Option<Target>> {
    let header = |name| header(request.headers(), name);
    let (id, port) = match address(server.settings.door.domain.as_deref(), request)? {
        Some(Address::Port(id, port)) => (id, port),
        Some(Address::Signed(_, signed)) => {
            let (sandbox, holder) = signed.check(server)?;
            return Ok(Some(Target { sandbox, port: SERVICE, holder: Some(holder) }));
        }
        None => return Ok(None),
    };
    if port == served::PROXY_PORT || request.method() == hyper::Method::CONNECT {
        return Err(Refusal::bad("a sandbox's own way out is not reached from outside"));
    }
    let sandbox = server.by_public_id(id).ok_or_else(gone)?;
    let (tenant, may_be_public) =
        sandbox.look(|facts| (facts.build.tenant.clone(), facts.wishes.allow_public_traffic != Some(false)));
    if ![SERVICE, INTERPRETER_PORT].contains(&port) && may_be_public && server.terms(&tenant).public_ports {
        return Ok(Some(Target { sandbox, port, holder: None }));
    }
    let takes_traffic_token = match port {
        SERVICE => false,
        // The Python SDK sends only this token there. It must not suffice to run code.
        INTERPRETER_PORT => request.uri().path().starts_with("/contexts"),
        _ => true,
    };
    let shows = |name, token: &str| header(name).is_some_and(|given| is_same(given, token));
    let is_shown = |tokens: &&Tokens| {
        shows(ACCESS, &tokens.access) || takes_traffic_token && shows(TRAFFIC, &tokens.traffic)
    };
    let keys = sandbox.look(|facts| facts.tokens.iter().find(is_shown).map(|tokens| tokens.keys.clone()));
    let keys = keys.ok_or_else(gone)?;
    if !server.has_keys(&tenant, &keys) {
        return Err(Refusal(401, "the key that was given this token has been revoked".into()));
    }
    Ok(Some(Target { sandbox, port, holder: Some((tenant, keys)) }))
}

/// Why a stream from the sandbox's service has broken off.
async fn find_cause(sandbox: Arc<Sandbox>, right: Option<watch::Receiver<()>>) -> Cause {
    if right.is_some_and(|right| right.has_changed().is_err()) {
        return Cause::Revoked;
    }
    match blocking(move || Ok(sandbox.handle.await_end_reason())).await.ok().flatten().as_deref() {
        Some("memory") => Cause::OutOfMemory,
        _ => Cause::Ended,
    }
}

pub(crate) async fn pass(server: Arc<Server>, target: Target, request: Request<Incoming>) -> Answer {
    let (admit, admitted) = oneshot::channel::<Pauses>();
    let pause = async { admitted.await.ok()?.changed().await.ok() };
    tokio::select! {
        biased;
        answer = ask(server, target, request, admit) => answer,
        // Nothing inside would answer until the sandbox is resumed.
        Some(()) = pause => Err(paused()),
    }
}

/// Tells `admit` once the sandbox runs. Until then a pause is no refusal, since the request may wake it.
async fn ask(
    server: Arc<Server>,
    Target { sandbox, port, holder }: Target,
    mut request: Request<Incoming>,
    admit: oneshot::Sender<Pauses>,
) -> Answer {
    let (shared, tenant) = (Arc::clone(&server), sandbox.look(|facts| facts.build.tenant.clone()));
    let right = holder.map(|holder| server.watch_right(holder));
    let cause = find_cause(Arc::clone(&sandbox), right.clone());
    let stream = shared.pace.run(Lane::Traffic, &tenant, move || {
        if sandbox.look(|facts| facts.state == State::Paused && facts.resumes_on_traffic) {
            server.wake_for_traffic(&sandbox)?;
        }
        let _ = admit.send(sandbox.pauses.subscribe());
        if sandbox.look(|facts| facts.state != State::Running) {
            return Err(paused());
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
        hyper::client::conn::http1::handshake(TokioIo::new(Revocable::new(stream, right)))
            .await
            .map_err(|error| broken(&error))?;
    tokio::spawn(connection.with_upgrades());

    // The sandbox is hostile, and gets no credential.
    ["x-api-key", ACCESS, TRAFFIC].into_iter().for_each(|name| drop(request.headers_mut().remove(name)));
    let outer = hyper::upgrade::on(&mut request);
    Ok(relay(outer, sender.send_request(request).await.map_err(|error| broken(&error))?, port, cause))
}

/// Passes on the answer from a port, and joins the two connections if it is an upgrade.
pub(crate) fn relay(
    outer: OnUpgrade,
    mut response: Response<Incoming>,
    port: u16,
    cause: impl Future<Output = Cause> + Send + 'static,
) -> Reply {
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
    let has_frames =
        port == SERVICE && header(response.headers(), "content-type") == Some("application/connect+json");
    response
        .map(|body| if has_frames { Frames::new(body, cause).boxed_unsync() } else { body.boxed_unsync() })
}
