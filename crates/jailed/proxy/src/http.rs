//! A client's HTTP: to the proxy itself, or inside a tunnel to what it takes for the server.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use cofferdam_policy::{Destination, Refusal};
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use hyper::header::HeaderValue;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper::{Method, Request, header};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};

use crate::PATIENCE;
use crate::client::Client;
use crate::forward::{Failed, MAX_HEAD_BYTES, Origin, WINDOW_BYTES};
use crate::gate::{Gate, Internet, within};
use crate::reply::{Reply, explain};

const MAX_STREAMS: u32 = 100;
const HTTP2_PREFACE_BYTES: usize = 24;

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
