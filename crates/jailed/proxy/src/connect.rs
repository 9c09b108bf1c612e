//! Serves a client that speaks to the proxy as a proxy: with whole URLs, or with CONNECT.

use std::sync::{Arc, Mutex};

use cofferdam_policy::Destination;
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use hyper::http::uri::Scheme;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;

use crate::Event;
use crate::client::Client;
use crate::forward::Origin;
use crate::gate::{Gate, Internet};
use crate::http::{answer, http1_server};
use crate::reply::{explain, text};
use crate::tunnel::Tunnel;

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
            Err(closed) => explain(&destination, closed, gate),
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

pub(crate) fn destination_of(request: &Request<Incoming>) -> Result<Destination, String> {
    let uri = request.uri();
    let default_port = match (request.method(), uri.scheme()) {
        (&Method::CONNECT, None) => 443,
        (method, Some(scheme)) if method != Method::CONNECT && *scheme == Scheme::HTTP => 80,
        _ => return Err("it takes `CONNECT HOST:PORT`, or a request for a whole http:// URL".into()),
    };
    let authority = uri.authority().ok_or("it names no host")?;
    Destination::parse(authority.as_str(), default_port).map_err(|invalid| invalid.to_string())
}
