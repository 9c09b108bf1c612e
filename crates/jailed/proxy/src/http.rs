//! A client's HTTP: to the proxy itself, or inside a tunnel to what it takes for the server.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use cofferdam_policy::{Destination, Refusal};
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use hyper::header::HeaderValue;
use hyper::http::uri::Scheme;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode, header};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio::net::TcpStream;

use crate::body::Masked;
use crate::client::Client;
use crate::forward::{Failed, Origin};
use crate::gate::{Closed, Gate, Internet, within};
use crate::tunnel::Tunnel;
use crate::{Event, PATIENCE};

/// For a head, and for what either side has sent ahead.
pub(crate) const MAX_HEAD_BYTES: u32 = 64 << 10;
pub(crate) const WINDOW_BYTES: u32 = 512 << 10;
const MAX_STREAMS: u32 = 100;
const HTTP2_PREFACE_BYTES: usize = 24;

type Reply = Response<Either<Masked, Full<Bytes>>>;

fn http1_server() -> http1::Builder {
    let mut server = http1::Builder::new();
    server.timer(TokioTimer::new()).header_read_timeout(PATIENCE).max_buf_size(MAX_HEAD_BYTES as usize);
    server.preserve_header_case(true).auto_date_header(false).half_close(true);
    server
}

/// Forwards requests for whole URLs. Returns the tunnel that a CONNECT has opened, if one has.
pub(crate) async fn serve_proxy(
    mut client: Client<TcpStream>,
    gate: Arc<Gate<impl Internet>>,
) -> Option<(Tunnel, Client<TcpStream>)> {
    let (opened, is_ambiguous, gate) = (Mutex::new(None), client.watch_framing(), &gate);
    let service = service_fn(|request: Request<Incoming>| async {
        let destination = match destination_of(&request) {
            Ok(destination) => destination,
            Err(problem) => {
                gate.record(Event::Malformed);
                return Ok(text(
                    StatusCode::BAD_REQUEST,
                    &format!("Cofferdam's proxy cannot read this request: {problem}."),
                ));
            }
        };
        if request.method() != Method::CONNECT {
            // A connection for each request, so that none can ride on another's permission.
            return answer(request, &Origin::new(destination, false), &is_ambiguous, gate).await;
        }
        Ok(match Tunnel::open(destination.clone(), gate).await {
            Ok(tunnel) => {
                let _ = opened.lock().map(|mut opened| *opened = Some((tunnel, hyper::upgrade::on(request))));
                Response::new(Either::Right(Full::default()))
            }
            Err(closed) => explain(&destination, closed),
        })
    });
    let served = http1_server().serve_connection(TokioIo::new(client), service).with_upgrades().await;
    if served.is_err_and(|error| error.is_parse()) {
        gate.record(Event::Malformed);
    }
    let (tunnel, upgrade) = opened.into_inner().ok()??;
    let parts = upgrade.await.ok()?.downcast::<TokioIo<Client<TcpStream>>>().ok()?;
    let client = parts.io.into_inner();
    Some((tunnel, Client::new(client.stream, [parts.read_buf, client.seen].concat())))
}

/// Forwards requests that must all be for `origin`.
pub(crate) async fn serve_origin<S>(
    mut client: Client<S>,
    origin: Origin,
    is_http2: bool,
    gate: Arc<Gate<impl Internet>>,
) where
    S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
{
    let is_ambiguous = if is_http2 { Arc::default() } else { client.watch_framing() };
    let shared = Arc::new((origin, is_ambiguous, gate));
    let service = service_fn(|request| {
        let shared = Arc::clone(&shared);
        async move {
            let (origin, is_ambiguous, gate) = &*shared;
            let is_head = request.method() == Method::HEAD;
            let reply = match names_only(&request, &origin.destination) {
                true => answer(request, origin, is_ambiguous, gate).await?,
                false => explain(&origin.destination, gate.close(&origin.destination, Refusal::OtherHost)),
            };
            // Over HTTP/2, hyper would send a refusal's text even in answer to HEAD.
            io::Result::Ok(
                reply.map(|body| if is_head && is_http2 { Either::Right(Full::default()) } else { body }),
            )
        }
    });
    let served = if is_http2 {
        // hyper would wait for this without end.
        let mut preface = vec![0; HTTP2_PREFACE_BYTES];
        let Ok(_) = within(PATIENCE, client.read_exact(&mut preface)).await else { return };
        let mut server = http2::Builder::new(TokioExecutor::new());
        server
            .timer(TokioTimer::new())
            .keep_alive_interval(PATIENCE)
            .keep_alive_timeout(PATIENCE)
            .auto_date_header(false);
        server
            .max_concurrent_streams(MAX_STREAMS)
            .max_header_list_size(MAX_HEAD_BYTES)
            .max_send_buf_size(MAX_HEAD_BYTES as usize);
        server.initial_connection_window_size(WINDOW_BYTES).initial_stream_window_size(WINDOW_BYTES / 2);
        server.serve_connection(TokioIo::new(Client::new(client, preface)), service).await
    } else {
        http1_server().serve_connection(TokioIo::new(client), service).with_upgrades().await
    };
    if served.is_err_and(|error| error.is_parse()) {
        shared.2.close(&shared.0.destination, Refusal::NotHttp);
    }
}

/// Whether the URL and every `Host` header agree with the tunnel. A request that names no host gets the tunnel's.
fn names_only(request: &Request<Incoming>, destination: &Destination) -> bool {
    let hosts =
        request.headers().get_all(header::HOST).iter().map(|value| value.to_str().unwrap_or_default());
    let mut names = hosts.chain(request.uri().authority().map(|authority| authority.as_str()));
    request.method() != Method::CONNECT
        && names.all(|name| Destination::parse(name, destination.port).as_ref() == Ok(destination))
}

/// An error makes hyper close the connection, or reset the stream.
async fn answer(
    request: Request<Incoming>,
    origin: &Origin,
    is_ambiguous: &AtomicBool,
    gate: &Gate<impl Internet>,
) -> io::Result<Reply> {
    let mut encodings = request.headers().get_all(header::TRANSFER_ENCODING).iter();
    let is_clear = |encoding: &HeaderValue| {
        encoding.as_bytes().eq_ignore_ascii_case(b"chunked") && !is_ambiguous.load(Ordering::Relaxed)
    };
    if !encodings.next().is_none_or(is_clear) || encodings.next().is_some() {
        return Ok(explain(&origin.destination, gate.close(&origin.destination, Refusal::Ambiguous)));
    }
    match origin.forward(request, gate).await {
        Ok(response) => Ok(response.map(Either::Left)),
        Err(Failed::Closed(closed)) => Ok(explain(&origin.destination, closed)),
        Err(Failed::Stale) => Err(io::ErrorKind::ConnectionReset.into()),
    }
}

fn explain(destination: &Destination, closed: Closed) -> Reply {
    let refusal = match closed {
        Closed::Denied(refusal) => refusal,
        Closed::Unreachable(cause) => {
            return text(
                StatusCode::BAD_GATEWAY,
                &format!("Cofferdam allows {destination}, but cannot reach it: {cause}."),
            );
        }
    };
    let status = match refusal {
        Refusal::Capped(_) => StatusCode::TOO_MANY_REQUESTS,
        Refusal::Ambiguous => StatusCode::BAD_REQUEST,
        _ => StatusCode::FORBIDDEN,
    };
    let remedy =
        refusal.remedy(destination).map(|flag| format!("\nTo permit it, start the sandbox with: {flag}"));
    text(status, &format!("Cofferdam blocked {destination}: {refusal}.{}", remedy.unwrap_or_default()))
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

fn text(status: StatusCode, message: &str) -> Reply {
    let mut response = Response::new(Either::Right(Full::from(format!("{message}\n"))));
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
    response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    response
}
