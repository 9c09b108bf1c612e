//! Requests for a port inside a sandbox. Their bodies stream through, both ways, unread.

use std::os::unix::net::UnixStream;
use std::sync::Arc;

use cofferdam_envd::PORT as SERVICE;
use cofferdam_runtime::served;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::upgrade::OnUpgrade;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use sha2::{Digest, Sha256};
use tokio::sync::{oneshot, watch};

use crate::frames::Frames;
use crate::pace::Lane;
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
            return Ok(Some(Target { sandbox: signed.check(server)?, port: SERVICE }));
        }
        None => return Ok(None),
    };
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
    Ok(Some(Target { sandbox: server.by_public_id(id).filter(has_right).ok_or_else(gone)?, port }))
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
    Target { sandbox, port }: Target,
    mut request: Request<Incoming>,
    admit: oneshot::Sender<Pauses>,
) -> Answer {
    let (shared, tenant) = (Arc::clone(&server), sandbox.look(|facts| facts.build.tenant.clone()));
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
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await.map_err(|error| broken(&error))?;
    tokio::spawn(connection.with_upgrades());

    // The sandbox is hostile, and gets no credential.
    ["x-api-key", ACCESS, TRAFFIC].into_iter().for_each(|name| drop(request.headers_mut().remove(name)));
    let outer = hyper::upgrade::on(&mut request);
    Ok(relay(outer, sender.send_request(request).await.map_err(|error| broken(&error))?, port))
}

/// Passes on the answer from a port, and joins the two connections if it is an upgrade.
pub(crate) fn relay(outer: OnUpgrade, mut response: Response<Incoming>, port: u16) -> Reply {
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
    response.map(|body| if has_frames { Frames::new(body).boxed_unsync() } else { body.boxed_unsync() })
}
