//! Connections: their number, their TLS, their idle time, and their end at shutdown.

use std::io;
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use cofferdam_wire::{Failure, Result, Step};
use hyper::Request;
use hyper::body::Incoming;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio::time::{Instant, Sleep, timeout};
use tokio_rustls::TlsAcceptor;

use crate::metrics::Replies;
use crate::reply::Answer;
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
    fn answer(self: Arc<Self>, request: Request<Incoming>, peer: Peer)
    -> impl Future<Output = Answer> + Send;

    fn replies(&self) -> &Replies;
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

    pub fn announce(&self, address: SocketAddr) {
        cofferdam_api::tell(format!(
            "listening on http{}://{address}",
            if self.tls.is_some() { "s" } else { "" }
        ));
    }
}

/// The server's URL, as the caller knows it.
pub fn origin(headers: &hyper::HeaderMap, has_tls: bool) -> String {
    let header = |name| crate::reply::header(headers, name);
    let is_secure = header("x-forwarded-proto").map_or(has_tls, |scheme| scheme == "https");
    format!("http{}://{}", if is_secure { "s" } else { "" }, header("host").unwrap_or_default())
}

pub struct Listener {
    socket: TcpListener,
    tls: Option<TlsAcceptor>,
    idle_time: Duration,
}

impl Listener {
    pub fn new(socket: std::net::TcpListener, tls: Option<TlsAcceptor>, idle_time: Duration) -> Result<Self> {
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
            let (socket, service, tls, is_closing) =
                (Client::new(socket, slot, idle_time), Arc::clone(&service), tls.clone(), is_closing.clone());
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
    (address, strangers): (std::net::IpAddr, Arc<Strangers>),
    service: Arc<impl Service>,
    mut is_closing: watch::Receiver<()>,
) {
    let service = hyper::service::service_fn(|request| {
        let (service, strangers) = (Arc::clone(&service), Arc::clone(&strangers));
        async move {
            let is_signed = matches!(crate::traffic::signed(&request), Ok(Some(_)));
            let answer = Arc::clone(&service).answer(request, peer);
            // A gateway has limited its own clients.
            let answer = if peer == Peer::Gateway {
                answer.await
            } else {
                strangers.limit(address, is_signed, answer).await
            };
            let reply = answer.unwrap_or_else(crate::reply::refuse);
            service.replies().count(reply.status());
            io::Result::Ok(reply)
        }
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

/// It fails once nothing has moved either way for a while. It keeps its slot even when it has been upgraded.
struct Client {
    socket: TcpStream,
    idle_time: Duration,
    idle: Pin<Box<Sleep>>,
    _slot: OwnedSemaphorePermit,
}

impl Client {
    fn new(socket: TcpStream, slot: OwnedSemaphorePermit, idle_time: Duration) -> Self {
        let _ = socket.set_nodelay(true);
        Self { socket, idle_time, idle: Box::pin(tokio::time::sleep(idle_time)), _slot: slot }
    }

    fn watch<T>(&mut self, context: &mut Context<'_>, result: Poll<io::Result<T>>) -> Poll<io::Result<T>> {
        if result.is_ready() {
            self.idle.as_mut().reset(Instant::now() + self.idle_time);
            return result;
        }
        self.idle.as_mut().poll(context).map(|()| Err(io::ErrorKind::TimedOut.into()))
    }
}

impl AsyncRead for Client {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let result = Pin::new(&mut self.socket).poll_read(context, buffer);
        self.watch(context, result)
    }
}

impl AsyncWrite for Client {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let result = Pin::new(&mut self.socket).poll_write(context, bytes);
        self.watch(context, result)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}
