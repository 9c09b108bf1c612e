//! Connections: their number, their TLS, and their end at shutdown.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use cofferdam_api::protocol::RefusedRequest;
use cofferdam_api::{lock, log};
use cofferdam_policy::printable;
use cofferdam_wire::{Failure, Result, Step};
use hyper::Request;
use hyper::body::Incoming;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::{Semaphore, watch};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use crate::client::Client;
use crate::observe::{Observer, REQUEST_ID, Trace};
use crate::reply::{self, Answer, Reply};
use crate::strangers::Strangers;
use crate::tls::Tls;

const MAX_CONNECTIONS: u32 = 4096;
/// For a handshake, or a request's head.
pub const PATIENCE: Duration = Duration::from_secs(30);
/// For the requests that are under way at shutdown.
pub const LAST_WAIT: Duration = Duration::from_secs(10);

/// Where and how a server or a gateway is reached.
pub struct ListenSettings {
    pub listen: SocketAddr,
    pub tls: Option<Tls>,
    pub allows_plain_http: bool,
    /// Ports inside are at `PORT-ID.domain`.
    pub domain: Option<String>,
    pub idle_time: Duration,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Peer {
    Anyone,
    /// It has shown a gateway's certificate.
    Gateway,
}

pub trait Service: Send + Sync + 'static {
    fn answer(
        self: Arc<Self>,
        request: Request<Incoming>,
        peer: Peer,
        trace: Arc<Trace>,
    ) -> impl Future<Output = Answer> + Send;

    fn observer(&self) -> &Observer;

    fn log(&self, refused: RefusedRequest);
}

/// From now on SIGHUP ends nothing, and comes here.
pub fn reload_signal() -> Result<Signal> {
    signal(SignalKind::hangup()).step("watch signals")
}

/// Ends at SIGTERM or SIGINT.
pub fn stop_signal() -> Result<impl Future<Output = ()>> {
    let [terminate, interrupt] =
        [SignalKind::terminate(), SignalKind::interrupt()].map(|kind| signal(kind).step("watch signals"));
    let (mut terminate, mut interrupt) = (terminate?, interrupt?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

impl ListenSettings {
    pub fn check(&self) -> Result<()> {
        if !self.listen.ip().is_loopback() && self.tls.is_none() && !self.allows_plain_http {
            return Err(Failure::new(
                format_args!("listen on {}", self.listen),
                "keys would cross the network in the clear",
            )
            .remedy("pass --tls-cert and --tls-key, or behind a proxy that ends TLS, --allow-plain-http"));
        }
        Ok(())
    }

    /// The front end of a server that was killed may hold the address for a moment more.
    pub fn bind(&self) -> Result<std::net::TcpListener> {
        let deadline = std::time::Instant::now() + Duration::from_secs(1);
        loop {
            match std::net::TcpListener::bind(self.listen) {
                Err(error)
                    if error.kind() == io::ErrorKind::AddrInUse && std::time::Instant::now() < deadline =>
                {
                    std::thread::sleep(Duration::from_millis(20));
                }
                bound => {
                    let deepened =
                        bound.and_then(|socket| Ok(rustix::net::listen(&socket, 1024).map(|()| socket)?));
                    return deepened.step(format_args!("listen on {}", self.listen));
                }
            }
        }
    }
}

pub fn announce(address: SocketAddr, has_tls: bool) {
    let url = format!("http{}://{address}", if has_tls { "s" } else { "" });
    log::info("listen", format_args!("listening on {url}"), serde_json::json!({ "url": url }));
}

/// The server's URL, as the caller knows it.
pub fn origin(headers: &hyper::HeaderMap, has_tls: bool) -> String {
    let header = |name| crate::reply::header(headers, name);
    let is_secure = header("x-forwarded-proto").map_or(has_tls, |scheme| scheme == "https");
    format!("http{}://{}", if is_secure { "s" } else { "" }, header("host").unwrap_or_default())
}

pub struct Listener {
    socket: TcpListener,
    tls: Acceptor,
    idle_time: Duration,
}

/// The TLS of the connections that come next. Those that are open keep theirs.
pub type Acceptor = Arc<Mutex<Option<TlsAcceptor>>>;

impl Listener {
    pub fn new(socket: std::net::TcpListener, tls: Acceptor, idle_time: Duration) -> Result<Self> {
        let socket =
            socket.set_nonblocking(true).and_then(|()| TcpListener::from_std(socket)).step("listen")?;
        Ok(Self { socket, tls, idle_time })
    }

    pub async fn run(self, service: Arc<impl Service>, stop: impl Future<Output = ()>) {
        let Self { socket: listener, tls, idle_time } = self;
        let (mut stop, strangers) = (pin!(stop), Arc::<Strangers>::default());
        let (slots, (closing, is_closing)) =
            (Arc::new(Semaphore::new(MAX_CONNECTIONS as usize)), watch::channel(()));
        loop {
            let next = async {
                io::Result::Ok((
                    Arc::clone(&slots).acquire_owned().await.map_err(io::Error::other)?,
                    listener.accept().await?,
                ))
            };
            let accepted = tokio::select! {
                accepted = next => accepted,
                () = &mut stop => break,
            };
            // An error is a client that has gone, or a passing shortage of descriptors.
            let Ok((slot, (socket, address))) = accepted else {
                tokio::time::sleep(Duration::from_millis(10)).await;
                continue;
            };
            let (socket, service, tls, is_closing) = (
                Client::new(socket, slot, idle_time),
                Arc::clone(&service),
                lock(&tls).clone(),
                is_closing.clone(),
            );
            let from = (address.ip(), Arc::clone(&strangers));
            tokio::spawn(async move {
                let Some(tls) = tls else {
                    return attend(socket, Peer::Anyone, from, service, is_closing).await;
                };
                if let Ok(Ok(socket)) = timeout(PATIENCE, tls.accept(socket)).await {
                    // The handshake has verified any that it has.
                    let peer = socket.get_ref().1.peer_certificates().map_or(Peer::Anyone, |_| Peer::Gateway);
                    attend(socket, peer, from, service, is_closing).await;
                }
            });
        }
        drop((listener, closing));
        let _ = timeout(LAST_WAIT, slots.acquire_many(MAX_CONNECTIONS)).await;
    }
}

async fn attend(
    socket: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    peer: Peer,
    (address, strangers): (IpAddr, Arc<Strangers>),
    service: Arc<impl Service>,
    mut is_closing: watch::Receiver<()>,
) {
    let service = hyper::service::service_fn(|request| {
        let (service, strangers) = (Arc::clone(&service), Arc::clone(&strangers));
        async move { io::Result::Ok(respond(request, peer, (address, &strangers), service).await) }
    });
    let mut builder = hyper::server::conn::http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(PATIENCE);
    let mut connection = pin!(builder.serve_connection(TokioIo::new(socket), service).with_upgrades());
    tokio::select! {
        _ = connection.as_mut() => return,
        _ = is_closing.changed() => connection.as_mut().graceful_shutdown(),
    }
    let _ = connection.await;
}

async fn respond(
    request: Request<Incoming>,
    peer: Peer,
    (client, strangers): (IpAddr, &Strangers),
    service: Arc<impl Service>,
) -> Reply {
    let trace = Trace::new(reply::header(request.headers(), REQUEST_ID).filter(|_| peer == Peer::Gateway));
    let (began, method, uri) = (Instant::now(), request.method().clone(), request.uri().clone());
    let is_signed = matches!(crate::traffic::signed(&request), Ok(Some(_)));
    let answer = Arc::clone(&service).answer(request, peer, Arc::clone(&trace));
    // A gateway has limited its own clients.
    let answer =
        if peer == Peer::Gateway { answer.await } else { strangers.limit(client, is_signed, answer).await };
    let mut reply = answer.unwrap_or_else(|refusal| {
        let _ = trace.refusal.set(refusal.1.clone());
        reply::refuse(refusal)
    });
    let (status, tenant) = (reply.status().as_u16(), trace.tenant.get());
    service.observer().count(&trace, status, began.elapsed());
    if let Some(message) = trace.refusal.get()
        && let Some(skipped) = service.observer().admit_to_log(tenant)
    {
        service.log(RefusedRequest {
            request: printable(trace.id.as_bytes(), 32),
            client,
            method: printable(method.as_str().as_bytes(), 20),
            path: printable(crate::route::without_token(uri.path()).as_bytes(), 200),
            status,
            tenant: tenant.map(|tenant| printable(tenant.as_bytes(), 253)),
            message: printable(cofferdam_api::reply::without_details(message).as_bytes(), 400),
            skipped,
        });
    }
    reply::put(reply.headers_mut(), REQUEST_ID, &trace.id);
    reply
}
