//! Connections: their number, their TLS, their idle time, and their end at shutdown.

use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll};
use std::time::Duration;

use cofferdam_runtime::{Result, Step};
use hyper_util::rt::{TokioIo, TokioTimer};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio::time::{Instant, Sleep, timeout};
use tokio_rustls::TlsAcceptor;

use crate::reply::Refusal;
use crate::route;
use crate::settings::Tls;
use crate::state::Server;

const MAX_CONNECTIONS: u32 = 4096;
/// For a handshake, or a request's head.
const PATIENCE: Duration = Duration::from_secs(30);
/// For the requests that are under way at shutdown.
pub(crate) const LAST_WAIT: Duration = Duration::from_secs(10);
const TICK: Duration = Duration::from_millis(200);

fn acceptor(Tls { certificates, key }: &Tls) -> Result<TlsAcceptor> {
    let chain = CertificateDer::pem_file_iter(certificates)
        .and_then(Iterator::collect)
        .step(format_args!("read {}", certificates.display()))?;
    let key = PrivateKeyDer::from_pem_file(key).step(format_args!("read {}", key.display()))?;
    let builder = rustls::ServerConfig::builder_with_provider(cofferdam_https::provider());
    let config = builder
        .with_safe_default_protocol_versions()
        .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key));
    config.map(|config| Arc::new(config).into()).step("use the certificate and its key")
}

pub(crate) async fn run(server: Arc<Server>) -> Result<()> {
    let (tls, address) = (server.settings.tls.as_ref().map(acceptor).transpose()?, server.settings.listen);
    let listener = TcpListener::bind(address).await.step(format_args!("listen on {address}"))?;
    let [terminate, interrupt] =
        [SignalKind::terminate(), SignalKind::interrupt()].map(|kind| signal(kind).step("watch signals"));
    let (mut terminate, mut interrupt) = (terminate?, interrupt?);
    let (slots, (closing, is_closing)) =
        (Arc::new(Semaphore::new(MAX_CONNECTIONS as usize)), watch::channel(()));
    let watched = Arc::clone(&server);
    std::thread::Builder::new()
        .spawn(move || {
            loop {
                std::thread::sleep(TICK);
                watched.end_those_due();
            }
        })
        .step("watch the time")?;
    crate::tell(format!(
        "listening on http{}://{}",
        if tls.is_some() { "s" } else { "" },
        listener.local_addr().unwrap_or(address)
    ));
    loop {
        let next = async {
            io::Result::Ok((
                Arc::clone(&slots).acquire_owned().await.map_err(io::Error::other)?,
                listener.accept().await?.0,
            ))
        };
        let accepted = tokio::select! {
            accepted = next => accepted,
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
        };
        // An error is a client that has gone, or a passing shortage of descriptors.
        let Ok((slot, socket)) = accepted else {
            tokio::time::sleep(Duration::from_millis(10)).await;
            continue;
        };
        let (socket, server, tls, is_closing) = (
            Client::new(socket, slot, server.settings.idle_time),
            Arc::clone(&server),
            tls.clone(),
            is_closing.clone(),
        );
        tokio::spawn(async move {
            let Some(tls) = tls else { return attend(socket, server, is_closing).await };
            if let Ok(Ok(socket)) = timeout(PATIENCE, tls.accept(socket)).await {
                attend(socket, server, is_closing).await;
            }
        });
    }
    crate::state::lock(&server.books).is_draining = true;
    drop((listener, closing));
    let _ = timeout(LAST_WAIT, slots.acquire_many(MAX_CONNECTIONS)).await;
    Ok(())
}

async fn attend(
    socket: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    server: Arc<Server>,
    mut is_closing: watch::Receiver<()>,
) {
    let service = hyper::service::service_fn(|request| {
        let server = Arc::clone(&server);
        async move {
            let reply = route::answer(Arc::clone(&server), request).await.unwrap_or_else(Refusal::into_reply);
            server.replies[usize::from(reply.status().as_u16() / 100).min(5)].fetch_add(1, Ordering::Relaxed);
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
