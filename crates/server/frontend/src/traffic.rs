//! Which port in which sandbox a request is for, and the answer on its way back.

use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use cofferdam_api::protocol::{Cause, Ticket};
use cofferdam_api::{SERVICE_PORT, Signed};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::upgrade::OnUpgrade;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use sha2::{Digest, Sha256};

use crate::frames::Frames;
use crate::reply::{Answer, Refusal, Reply, form, header};

pub(crate) const ACCESS: &str = "x-access-token";
pub(crate) const TRAFFIC: &str = "e2b-traffic-access-token";
const SIGNED_FIELDS: [&str; 4] = ["path", "username", "signature", "signature_expiration"];
const MAX_SIGNED_BYTES: usize = 16 << 10;

/// What a request says of the sandbox that it is for.
pub enum Address<'a> {
    Port(&'a str, u16),
    /// The id, if it has one.
    Signed(Option<&'a str>, Signed),
}

pub(crate) fn signed(request: &Request<Incoming>) -> Answer<Option<Signed>> {
    let text = request.uri().query().filter(|_| request.uri().path() == "/files").unwrap_or_default();
    let query = form(text);
    let Some(signature) = query.get("signature") else { return Ok(None) };
    let field = |name: &str| query.get(name).map_or("", String::as_str);
    let purpose = if request.method() == Method::GET { "read" } else { "write" };
    let expiry = query.get("signature_expiration").cloned();
    // The service would read a name that is encoded, or comes twice, otherwise than it was signed. With no path it
    // would take any.
    let names: Vec<_> = text.split('&').map(|pair| pair.split('=').next().unwrap_or_default()).collect();
    let is_plain = names.len() == query.len()
        && names.iter().all(|name| SIGNED_FIELDS.contains(name))
        && !field("path").is_empty();
    if !is_plain || text.len() > MAX_SIGNED_BYTES || expiry.as_ref().is_some_and(|expiry| expiry.len() > 20) {
        return Err(Refusal::bad_signature());
    }
    let signature = signature.strip_prefix("v1_").and_then(|text| BASE64_STANDARD_NO_PAD.decode(text).ok());
    let hash = Sha256::digest(signature.ok_or_else(Refusal::bad_signature)?).into();
    Ok(Some(Signed { start: format!("{}:{purpose}:{}:", field("path"), field("username")), expiry, hash }))
}

/// `None` for a request to the control plane.
pub fn address<'a>(domain: Option<&str>, request: &'a Request<Incoming>) -> Answer<Option<Address<'a>>> {
    let header = |name| header(request.headers(), name);
    let by_host = || {
        let (label, rest) = header("host")?.split(':').next()?.split_once('.')?;
        let (port, id) =
            label.split_once('-').filter(|_| domain.is_some_and(|own| own.eq_ignore_ascii_case(rest)))?;
        Some((id, port.parse().ok()?))
    };
    let port = || {
        header("e2b-sandbox-port")
            .map_or(Ok(SERVICE_PORT), str::parse)
            .map_err(|_| Refusal::bad("E2b-Sandbox-Port is not a port"))
    };
    let named =
        header("e2b-sandbox-id").map(|id| port().map(|port| (id, port))).transpose()?.or_else(by_host);
    if named.is_none_or(|(_, port)| port == SERVICE_PORT)
        && let Some(signed) = signed(request)?
    {
        return Ok(Some(Address::Signed(named.map(|(id, _)| id), signed)));
    }
    Ok(named.map(|(id, port)| Address::Port(id, port)))
}

pub(crate) fn ticket(domain: Option<&str>, request: &Request<Incoming>) -> Answer<Option<Ticket>> {
    let token = |name| header(request.headers(), name).map(Into::into);
    Ok(match address(domain, request)? {
        None => None,
        Some(_) if request.method() == Method::CONNECT => {
            return Err(Refusal::bad("a sandbox's own way out is not reached from outside"));
        }
        Some(Address::Signed(_, signed)) => Some(Ticket::Signed(signed)),
        Some(Address::Port(id, port)) => Some(Ticket::Port {
            sandbox: id.into(),
            port,
            access_token: token(ACCESS),
            traffic_token: token(TRAFFIC),
            is_about_contexts: request.uri().path().starts_with("/contexts"),
        }),
    })
}

/// Passes on the answer from a port, and joins the two connections if it is an upgrade.
pub fn relay(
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
        // That header is about the connection inside. The caller's can serve again.
        response.headers_mut().remove(hyper::header::CONNECTION);
        *response.version_mut() = hyper::Version::HTTP_11;
    }
    let has_frames = port == SERVICE_PORT
        && header(response.headers(), "content-type") == Some("application/connect+json");
    response
        .map(|body| if has_frames { Frames::new(body, cause).boxed_unsync() } else { body.boxed_unsync() })
}
