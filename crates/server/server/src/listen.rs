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
use crate::reply::{Answer, Refusal};
use crate::tls::Tls;

const MAX_CONNECTIONS: u32 = 4096;
/// For a handshake, or a request's head.
pub(crate) const PATIENCE: Duration = Duration::from_secs(30);
/// For the requests that are under way at shutdown.
pub(crate) const LAST_WAIT: Duration = Duration::from_secs(10);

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
pub(crate) enum Peer {
    Anyone,
    /// It has shown a gateway's certificate.
    Gateway,
}

pub(crate) trait Service: Send + Sync + 'static {
    fn answer(self: Arc<Self>, request: Request<Incoming>, peer: Peer)
    -> impl Future<Output = Answer> + Send;

    fn replies(&self) -> &Replies;

    /// It has been told to stop.
    fn close(&self) {}
}

/// Ends at SIGTERM or SIGINT.
pub(crate) fn stop_signal() -> Result<impl Future<Output = ()>> {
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
    pub(crate) fn check(&self) -> Result<()> {
        if !self.listen.ip().is_loopback() && self.tls.is_none() && !self.allows_plain_http {
            return Err(Failure::new(
                format_args!("listen on {}", self.listen),
                "keys would cross the network in the clear",
            )
            .remedy("pass --tls-cert and --tls-key, or behind a proxy that ends TLS, --allow-plain-http"));
        }
        Ok(())
    }

    /// The server's URL, as the caller knows it.
    pub(crate) fn origin(&self, headers: &hyper::HeaderMap) -> String {
        let header = |name| crate::reply::header(headers, name);
        let is_secure = header("x-forwarded-proto").map_or(self.tls.is_some(), |scheme| scheme == "https");
        format!("http{}://{}", if is_secure { "s" } else { "" }, header("host").unwrap_or_default())
    }

    /// `gateways` is the authority of the clients that count as gateways.
    pub(crate) async fn open(&self, gateways: Option<&std::path::Path>) -> Result<Listener> {
        let tls = self.tls.as_ref().map(|tls| tls.acceptor(gateways)).transpose()?;
        let step = format!("listen on {}", self.listen);
        let socket = TcpListener::bind(self.listen).await.step(&step)?;
        Ok(Listener { address: socket.local_addr().step(&step)?, socket, tls, idle_time: self.idle_time })
    }
}

pub(crate) struct Listener {
    pub address: SocketAddr,
    socket: TcpListener,
    tls: Option<TlsAcceptor>,
    idle_time: Duration,
}

impl Listener {
    pub async fn run(self, service: Arc<impl Service>) -> Result<()> {
        let Self { address, socket: listener, tls, idle_time } = self;
        let mut stop = pin!(stop_signal()?);
        let (slots, (closing, is_closing)) =
            (Arc::new(Semaphore::new(MAX_CONNECTIONS as usize)), watch::channel(()));
        crate::tell(format!("listening on http{}://{address}", if tls.is_some() { "s" } else { "" }));
        loop {
            let next = async {
                io::Result::Ok((
                    Arc::clone(&slots).acquire_owned().await.map_err(io::Error::other)?,
                    listener.accept().await?.0,
                ))
            };
            let accepted = tokio::select! {
                accepted = next => accepted,
                () = &mut stop => break,
            };
            // An error is a client that has gone, or a passing shortage of descriptors.
            let Ok((slot, socket)) = accepted else {
                tokio::time::sleep(Duration::from_millis(10)).await;
                continue;
            };
            let (socket, service, tls, is_closing) =
                (Client::new(socket, slot, idle_time), Arc::clone(&service), tls.clone(), is_closing.clone());
            tokio::spawn(async move {
                let Some(tls) = tls else { return attend(socket, Peer::Anyone, service, is_closing).await };
                if let Ok(Ok(socket)) = timeout(PATIENCE, tls.accept(socket)).await {
                    // The handshake has verified any that it has.
                    let peer = socket.get_ref().1.peer_certificates().map_or(Peer::Anyone, |_| Peer::Gateway);
                    attend(socket, peer, service, is_closing).await;
                }
            });
        }
        service.close();
        drop((listener, closing));
        let _ = timeout(LAST_WAIT, slots.acquire_many(MAX_CONNECTIONS)).await;
        Ok(())
    }
}

async fn attend(
    socket: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    peer: Peer,
    service: Arc<impl Service>,
    mut is_closing: watch::Receiver<()>,
) {
    let service = hyper::service::service_fn(|request| {
        let service = Arc::clone(&service);
        async move {
            let reply = Arc::clone(&service).answer(request, peer).await.unwrap_or_else(Refusal::into_reply);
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
