//! A client's HTTP: to the proxy itself, or inside a tunnel to what it takes for the server.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use cofferdam_policy::{Destination, Refusal};
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use hyper::header::HeaderValue;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode, header};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};

use crate::PATIENCE;
use crate::body::Masked;
use crate::client::Client;
use crate::forward::{Failed, MAX_HEAD_BYTES, Origin, WINDOW_BYTES};
use crate::gate::{Closed, Gate, Internet, within};

const MAX_STREAMS: u32 = 100;
const HTTP2_PREFACE_BYTES: usize = 24;

pub(crate) type Reply = Response<Either<Masked, Full<Bytes>>>;

pub(crate) fn http1_server() -> http1::Builder {
    let mut server = http1::Builder::new();
    server.timer(TokioTimer::new()).header_read_timeout(PATIENCE).max_buf_size(MAX_HEAD_BYTES as usize);
    server.preserve_header_case(true).auto_date_header(false).half_close(true);
    server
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
                true if origin.is_tls && gate.logins.is_token_request(&origin.destination, &request) => {
                    // A client that hangs up must not lose the tokens that the server has issued by then.
                    let shared = Arc::clone(&shared);
                    tokio::spawn(async move { crate::tokens::exchange(request, &shared.0, &shared.2).await })
                        .await?
                }
                true => answer(request, origin, is_ambiguous, gate).await?,
                false => {
                    explain(&origin.destination, gate.close(&origin.destination, Refusal::OtherHost), gate)
                }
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
pub(crate) async fn answer(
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
        return Ok(explain(&origin.destination, gate.close(&origin.destination, Refusal::Ambiguous), gate));
    }
    match origin.forward(request.map(Either::Left), gate).await {
        Ok(response) => Ok(response.map(Either::Left)),
        Err(Failed::Closed(closed)) => Ok(explain(&origin.destination, closed, gate)),
        Err(Failed::Stale) => Err(io::ErrorKind::ConnectionReset.into()),
    }
}

pub(crate) fn explain(destination: &Destination, closed: Closed, gate: &Gate<impl Internet>) -> Reply {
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
    let grant = gate.sandbox.as_ref().filter(|_| gate.egress().may_ask(destination)).map(|sandbox| {
        format!(
            "\nAsk your user to run this outside the sandbox: cofferdam grant {sandbox} {} --for 1h",
            destination.rule()
        )
    });
    let remedy = refusal
        .remedy(destination)
        .map(|flag| format!("{}\nTo permit it, start the sandbox with: {flag}", grant.unwrap_or_default()));
    text(status, &format!("Cofferdam blocked {destination}: {refusal}.{}", remedy.unwrap_or_default()))
}

pub(crate) fn text(status: StatusCode, message: &str) -> Reply {
    let mut response = Response::new(Either::Right(Full::from(format!("{message}\n"))));
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
    response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    response
}
