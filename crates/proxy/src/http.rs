//! One client connection: plain requests are forwarded, and CONNECT hands over to a tunnel.

use std::convert::Infallible;
use std::sync::Mutex;
use std::time::Duration;

use bytes::Bytes;
use cofferdam_policy::Destination;
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::http::uri::Scheme;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode, Uri};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::TcpStream;

use crate::Event;
use crate::gate::{Closed, Gate, Internet};
use crate::meter::Upstream;
use crate::tunnel::Tunnel;

const HEADER_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_BUFFER_BYTES: usize = 64 << 10;

type Reply = Response<Either<Incoming, Full<Bytes>>>;

pub(crate) async fn serve(client: TcpStream, gate: &Gate<impl Internet>) {
    let opened = Mutex::new(None);
    let service = service_fn(|request| async { Ok::<_, Infallible>(answer(request, gate, &opened).await) });
    let mut server = hyper::server::conn::http1::Builder::new();
    server.timer(TokioTimer::new()).header_read_timeout(HEADER_TIMEOUT).max_buf_size(MAX_BUFFER_BYTES);
    server.preserve_header_case(true).auto_date_header(false).half_close(true);
    let served = server.serve_connection(TokioIo::new(client), service).with_upgrades().await;
    if served.is_err_and(|error| error.is_parse()) {
        gate.record(Event::Malformed);
    }

    let Ok(Some((tunnel, upgrade))) = opened.into_inner() else { return };
    let Ok(Ok(parts)) = upgrade.await.map(|upgraded| upgraded.downcast::<TokioIo<TcpStream>>()) else {
        return;
    };
    let destination = tunnel.destination.clone();
    let refuse = |refusal| gate.record(Event::Denied { destination, refusal });
    // Either side may hang up at any time, and there is nobody left to tell.
    let _ = tunnel.run(parts.io.into_inner(), parts.read_buf.into(), refuse).await;
}

async fn answer(
    request: Request<Incoming>,
    gate: &Gate<impl Internet>,
    opened: &Mutex<Option<(Tunnel, hyper::upgrade::OnUpgrade)>>,
) -> Reply {
    let destination = match destination_of(&request) {
        Ok(destination) => destination,
        Err(problem) => {
            gate.record(Event::Malformed);
            return text(
                StatusCode::BAD_REQUEST,
                &format!("Cofferdam's proxy cannot read this request: {problem}."),
            );
        }
    };
    match gate.open(&destination).await {
        Ok((upstream, permit)) if request.method() == Method::CONNECT => {
            if let Ok(mut opened) = opened.lock() {
                *opened = Some((Tunnel { destination, permit, upstream }, hyper::upgrade::on(request)));
            }
            Response::new(Either::Right(Full::default()))
        }
        Ok((upstream, _)) => forward(request, &destination, upstream)
            .await
            .unwrap_or_else(|cause| unreachable(&destination, &*cause)),
        Err(Closed::Unreachable(cause)) => unreachable(&destination, &cause),
        Err(Closed::Denied(refusal)) => {
            let remedy = refusal
                .remedy(&destination)
                .map(|flag| format!("\nTo permit it, start the sandbox with: {flag}"));
            let message =
                format!("Cofferdam blocked {destination}: {refusal}.{}", remedy.unwrap_or_default());
            text(StatusCode::FORBIDDEN, &message)
        }
    }
}

fn destination_of(request: &Request<Incoming>) -> Result<Destination, String> {
    let uri = request.uri();
    let default_port = match (request.method(), uri.scheme()) {
        (&Method::CONNECT, None) => 443,
        (method, Some(scheme)) if method != Method::CONNECT && *scheme == Scheme::HTTP => 80,
        _ => return Err("it takes `CONNECT HOST:PORT`, or a request for a whole http:// URL".into()),
    };
    let authority = uri.authority().ok_or("it names no host")?;
    Destination::parse(authority.as_str(), default_port).map_err(|invalid| invalid.to_string())
}

/// Sends one request on a connection of its own, so that no request can ride on another's permission.
async fn forward(
    mut request: Request<Incoming>,
    destination: &Destination,
    upstream: Upstream,
) -> Result<Reply, Box<dyn std::error::Error + Send + Sync>> {
    *request.uri_mut() = request.uri().path_and_query().cloned().map(Uri::from).unwrap_or_default();
    remove_hop_headers(request.headers_mut());
    // The client's own Host header could pick another site on the same server.
    let host = if destination.port == 80 { destination.host.to_string() } else { destination.to_string() };
    request.headers_mut().insert(header::HOST, HeaderValue::try_from(host)?);

    let mut client = hyper::client::conn::http1::Builder::new();
    client.preserve_header_case(true).max_buf_size(MAX_BUFFER_BYTES);
    let (mut sender, connection) = client.handshake(TokioIo::new(upstream)).await?;
    tokio::spawn(connection);
    let mut response = sender.send_request(request).await?;
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        return Err("the server switched protocols, which needs CONNECT".into());
    }
    remove_hop_headers(response.headers_mut());
    Ok(response.map(Either::Left))
}

/// Leaves the framing headers, which hyper has checked and applies afresh on the next hop.
fn remove_hop_headers(headers: &mut HeaderMap) {
    let listed = headers
        .get_all(header::CONNECTION)
        .iter()
        .flat_map(HeaderValue::to_str)
        .flat_map(|list| list.split(','));
    let mut names: Vec<_> = listed.map(|name| name.trim().to_ascii_lowercase()).collect();
    names.retain(|name| name != "content-length" && name != "transfer-encoding");
    let always = [
        "connection",
        "keep-alive",
        "proxy-connection",
        "proxy-authorization",
        "proxy-authenticate",
        "te",
        "upgrade",
    ];
    for name in names.iter().map(String::as_str).chain(always) {
        headers.remove(name);
    }
    if headers.contains_key(header::TRANSFER_ENCODING) {
        headers.remove(header::CONTENT_LENGTH);
    }
}

fn unreachable(destination: &Destination, cause: &dyn std::error::Error) -> Reply {
    text(StatusCode::BAD_GATEWAY, &format!("Cofferdam allows {destination}, but cannot reach it: {cause}."))
}

fn text(status: StatusCode, message: &str) -> Reply {
    let mut response = Response::new(Either::Right(Full::from(format!("{message}\n"))));
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
    response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    response
}
