//! Judges one request, fills in its secrets, and sends it to the server.

use std::io;
use std::sync::{Mutex, PoisonError};

use cofferdam_policy::{Destination, Refusal};
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper::header::{HeaderMap, HeaderValue};
use hyper::{Request, Response, StatusCode, Version, header};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncRead, AsyncWrite};

use crate::body::{Masked, Outgoing, Scanned, mask_headers};
use crate::gate::{Closed, Gate, Internet, Use, within};
use crate::secrets::Given;
use crate::{Event, PATIENCE, tls};

const MAX_KEPT: usize = 8;
/// Some servers take the method or the path from these instead.
const OVERRIDES: [&str; 5] =
    ["x-http-method-override", "x-http-method", "x-method-override", "x-original-url", "x-rewrite-url"];

pub(crate) enum Failed {
    Closed(Closed),
    /// The server closed a connection that was being kept. The client knows whether to try again.
    Stale,
}

impl From<Closed> for Failed {
    fn from(closed: Closed) -> Self {
        Self::Closed(closed)
    }
}

enum Sender {
    Http1 { sender: http1::SendRequest<Scanned>, is_proxy: bool },
    Http2(http2::SendRequest<Scanned>),
}

/// A server, and the connections to it that one client's connection keeps.
pub(crate) struct Origin {
    pub destination: Destination,
    pub is_tls: bool,
    kept: Mutex<Vec<Sender>>,
    /// One dial at a time, since the first may give a connection that all can share.
    dialling: tokio::sync::Mutex<()>,
}

impl Origin {
    pub fn new(destination: Destination, is_tls: bool) -> Self {
        Self { destination, is_tls, kept: Mutex::default(), dialling: Default::default() }
    }

    pub async fn forward(
        &self,
        mut request: Request<Outgoing>,
        gate: &Gate<impl Internet>,
    ) -> Result<Response<Masked>, Failed> {
        gate.ask(&self.destination).await;
        let mut scanner = gate.secrets.scanner(&self.destination, self.is_tls);
        scanner.scan_head(&request);
        let (path, inspects) =
            self.judge(&request, gate).map_err(|refusal| gate.close(&self.destination, refusal))?;
        // Any other protocol, such as HTTP/2, could carry requests past the rules.
        let wants_socket = request
            .headers()
            .get(header::UPGRADE)
            .is_some_and(|to| to.as_bytes().eq_ignore_ascii_case(b"websocket"));
        let socket = wants_socket.then(|| hyper::upgrade::on(&mut request));
        let place = gate.meter.take_place().map_err(|refusal| gate.close(&self.destination, refusal))?;
        let (was_kept, sender) = self.sender(gate, wants_socket).await?;

        let given = self
            .rewrite(&mut request, &path, &sender, wants_socket, gate)
            .map_err(|_| gate.close(&self.destination, Refusal::Ambiguous))?;
        if inspects {
            let (method, path) =
                (request.method().as_str().chars().take(20).collect(), path.chars().take(300).collect());
            gate.record(Event::Request {
                destination: self.destination.clone(),
                method,
                path,
                secrets: given.names,
            });
        }
        // An HTTP/2 stream may rest, as gRPC's do, and pings show that its client lives.
        let patience = (request.version() != Version::HTTP_2).then_some(2 * PATIENCE);
        let mut response =
            match self.send(sender, request.map(|body| Scanned::new(body, scanner, patience, place))).await {
                Ok(response) => response,
                Err(_) if gate.meter.is_spent() => {
                    return Err(Closed::Denied(Refusal::Capped("max_upload".into())).into());
                }
                Err(_) if was_kept => return Err(Failed::Stale),
                Err(cause) => return Err(gate.close(&self.destination, io::Error::other(cause)).into()),
            };
        let fault = |cause: &str| Err(gate.close(&self.destination, io::Error::other(cause)).into());
        match (response.status(), socket) {
            (StatusCode::SWITCHING_PROTOCOLS, Some(client)) => {
                let server = hyper::upgrade::on(&mut response);
                tokio::spawn(async move {
                    let (client, server) = tokio::try_join!(client, server).ok()?;
                    tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(server))
                        .await
                        .ok()
                });
            }
            (StatusCode::SWITCHING_PROTOCOLS, None) => return fault("the server switched protocols unasked"),
            (StatusCode::PROXY_AUTHENTICATION_REQUIRED, _) => {
                return fault("the upstream proxy answered 407; give it a user and password in its URL");
            }
            _ => remove_hop_headers(response.headers_mut()),
        }
        *response.version_mut() = Version::HTTP_11;
        response.extensions_mut().remove::<hyper::ext::ReasonPhrase>();
        mask_headers(response.headers_mut(), &given.values);
        Ok(response.map(|body| Masked::new(body, given.values)))
    }

    /// Returns the path to send, and whether the host is one whose requests are read.
    fn judge(
        &self,
        request: &Request<Outgoing>,
        gate: &Gate<impl Internet>,
    ) -> Result<(String, bool), Refusal> {
        let permit = gate.egress().decide(&self.destination)?;
        if gate.egress().has_request_rules(&self.destination)
            && request
                .headers()
                .keys()
                .any(|name| OVERRIDES.contains(&name.as_str().replace('_', "-").as_str()))
        {
            return Err(Refusal::Ambiguous);
        }
        // Its answer would be the request, with whatever credentials were added.
        if request.method().as_str().eq_ignore_ascii_case("trace") && (permit.inspects || gate.via.is_some())
        {
            return Err(Refusal::Denied("TRACE *".into()));
        }
        let path = gate.egress().decide_request(
            &self.destination,
            request.method().as_str(),
            request.uri().path(),
        )?;
        gate.meter.count_request().map(|()| (path, permit.inspects))
    }

    fn rewrite(
        &self,
        request: &mut Request<Outgoing>,
        path: &str,
        sender: &Sender,
        wants_socket: bool,
        gate: &Gate<impl Internet>,
    ) -> hyper::http::Result<Given> {
        let (scheme, usual_port) = if self.is_tls { ("https", 443) } else { ("http", 80) };
        // The client's own Host header could pick another site on the same server.
        let Destination { host, port } = &self.destination;
        let authority = if *port == usual_port { host.to_string() } else { self.destination.to_string() };
        let target = request.uri().query().map_or_else(|| path.into(), |query| format!("{path}?{query}"));
        let is_whole = !matches!(sender, Sender::Http1 { is_proxy: false, .. });
        *request.uri_mut() =
            if is_whole { format!("{scheme}://{authority}{target}") } else { target }.try_into()?;

        let headers = request.headers_mut();
        let wants_trailers = headers.get(header::TE).is_some_and(|value| value == "trailers");
        remove_hop_headers(headers);
        let mut given = if self.is_tls { gate.secrets.substitute(host, headers) } else { Given::default() };
        let login = gate
            .via
            .as_ref()
            .and_then(|via| via.authorization.as_ref())
            .filter(|_| matches!(sender, Sender::Http1 { is_proxy: true, .. }));
        // A proxy's error page may quote the request.
        given.values.extend(login.map(|login| login.trim_start_matches("Basic ").into()));
        if !given.values.is_empty() {
            // A secret could not be found in a compressed answer.
            headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        }
        match sender {
            Sender::Http2(_) => {
                headers.remove(header::HOST);
                headers.extend(wants_trailers.then_some((header::TE, HeaderValue::from_static("trailers"))));
            }
            Sender::Http1 { .. } => {
                headers.insert(header::HOST, authority.try_into()?);
                // HTTP/2 may split this one.
                let cookies: Vec<_> =
                    headers.get_all(header::COOKIE).iter().map(HeaderValue::as_bytes).collect();
                if cookies.len() > 1 {
                    headers.insert(header::COOKIE, cookies.join(&b"; "[..]).try_into()?);
                }
                if let Some(login) = login {
                    headers.insert(header::PROXY_AUTHORIZATION, login.try_into()?);
                }
                if wants_socket {
                    headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
                    headers.insert(header::UPGRADE, HeaderValue::from_static("websocket"));
                }
            }
        }
        Ok(given)
    }

    /// Also says whether it was kept from an earlier request.
    async fn sender(&self, gate: &Gate<impl Internet>, wants_socket: bool) -> Result<(bool, Sender), Closed> {
        let _turn = self.dialling.lock().await;
        match (!wants_socket).then(|| self.take_kept()).flatten() {
            Some(sender) => Ok((true, sender)),
            None => Ok((false, self.connect(gate, !wants_socket).await?)),
        }
    }

    fn take_kept(&self) -> Option<Sender> {
        let mut kept = self.kept.lock().unwrap_or_else(PoisonError::into_inner);
        let state = |sender: &Sender| match sender {
            Sender::Http1 { sender, .. } => (sender.is_closed(), sender.is_ready()),
            Sender::Http2(sender) => (sender.is_closed(), true),
        };
        kept.retain(|sender| !state(sender).0);
        let index = kept.iter().position(|sender| state(sender).1)?;
        Some(kept.swap_remove(index))
    }

    /// The connection is kept from the moment that the request is on its way.
    async fn send(
        &self,
        mut sender: Sender,
        mut request: Request<Scanned>,
    ) -> hyper::Result<Response<Incoming>> {
        type Answer = std::pin::Pin<Box<dyn Future<Output = hyper::Result<Response<Incoming>>> + Send>>;
        let answer: Answer = match &mut sender {
            Sender::Http1 { sender, .. } => {
                // Otherwise hyper takes a GET of unknown length to have no body.
                if hyper::body::Body::size_hint(request.body()).exact().is_none()
                    && !request.headers().contains_key(header::CONTENT_LENGTH)
                {
                    request
                        .headers_mut()
                        .insert(header::TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
                }
                *request.version_mut() = Version::HTTP_11;
                Box::pin(sender.send_request(request))
            }
            Sender::Http2(sender) => Box::pin(sender.send_request(request)),
        };
        if let Some(mut kept) = self.kept.lock().ok().filter(|kept| kept.len() < MAX_KEPT) {
            kept.push(sender);
        }
        answer.await
    }

    async fn connect(&self, gate: &Gate<impl Internet>, offers_http2: bool) -> Result<Sender, Closed> {
        let upstream =
            gate.open(&self.destination, if self.is_tls { Use::Stream } else { Use::PlainHttp }).await?;
        let greet = async {
            if !self.is_tls {
                let is_proxy = upstream.is_proxy;
                return start_http1(upstream, is_proxy).await;
            }
            let tls = gate.tls.as_ref().ok_or(io::ErrorKind::Unsupported)?;
            let stream = tls.connect(&self.destination.host, upstream, offers_http2).await?;
            if stream.get_ref().1.alpn_protocol() != Some(tls::HTTP2) {
                return start_http1(stream, false).await;
            }
            let mut client = http2::Builder::new(TokioExecutor::new());
            client.initial_connection_window_size(2 * WINDOW_BYTES).initial_stream_window_size(WINDOW_BYTES);
            client.max_header_list_size(MAX_HEAD_BYTES).max_send_buf_size(MAX_HEAD_BYTES as usize);
            let (sender, connection) =
                client.handshake(TokioIo::new(stream)).await.map_err(io::Error::other)?;
            tokio::spawn(connection);
            Ok(Sender::Http2(sender))
        };
        within(PATIENCE, greet).await.map_err(|cause| gate.close(&self.destination, cause))
    }
}

async fn start_http1(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    is_proxy: bool,
) -> io::Result<Sender> {
    let mut client = http1::Builder::new();
    client.preserve_header_case(true).max_buf_size(MAX_HEAD_BYTES as usize);
    let (sender, connection) = client.handshake(TokioIo::new(stream)).await.map_err(io::Error::other)?;
    tokio::spawn(connection.with_upgrades());
    Ok(Sender::Http1 { sender, is_proxy })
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

/// For a head, and for what either side has sent ahead.
pub(crate) const MAX_HEAD_BYTES: u32 = 64 << 10;

pub(crate) const WINDOW_BYTES: u32 = 512 << 10;
