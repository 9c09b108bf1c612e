//! A client's socket: its idle time, and its orderly close.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, Sleep, timeout};

/// How long a client that has had its answer may go on sending, and how long it may pause in that.
const LINGER_TIME: Duration = Duration::from_secs(30);
const LINGER_PAUSE: Duration = Duration::from_millis(500);

/// It fails once nothing has moved either way for a while. It keeps its slot even when it has been upgraded.
pub(crate) struct Client {
    /// It is `None` only while this is dropped.
    held: Option<(TcpStream, OwnedSemaphorePermit)>,
    idle_time: Duration,
    idle: Pin<Box<Sleep>>,
}

impl Client {
    pub fn new(socket: TcpStream, slot: OwnedSemaphorePermit, idle_time: Duration) -> Self {
        let _ = socket.set_nodelay(true);
        Self { held: Some((socket, slot)), idle_time, idle: Box::pin(tokio::time::sleep(idle_time)) }
    }

    fn with_socket<T>(
        &mut self,
        act: impl FnOnce(Pin<&mut TcpStream>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        match &mut self.held {
            Some((socket, _)) => act(Pin::new(socket)),
            None => Poll::Ready(Err(io::ErrorKind::NotConnected.into())),
        }
    }

    fn watch<T>(&mut self, context: &mut Context<'_>, result: Poll<io::Result<T>>) -> Poll<io::Result<T>> {
        if result.is_ready() {
            self.idle.as_mut().reset(Instant::now() + self.idle_time);
            return result;
        }
        self.idle.as_mut().poll(context).map(|()| Err(io::ErrorKind::TimedOut.into()))
    }
}

/// Closing a socket with unread input resets it. A client that was refused in the middle of its body would then see a
/// broken pipe, and never the refusal. So the rest is read and dropped.
impl Drop for Client {
    fn drop(&mut self) {
        let (Some((mut socket, slot)), Ok(runtime)) =
            (self.held.take(), tokio::runtime::Handle::try_current())
        else {
            return;
        };
        runtime.spawn(timeout(LINGER_TIME, async move {
            let (_slot, mut buffer) = (slot, vec![0; 16 << 10]);
            let _ = socket.shutdown().await;
            while let Ok(Ok(1..)) = timeout(LINGER_PAUSE, socket.read(&mut buffer)).await {}
        }));
    }
}

impl AsyncRead for Client {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let result = self.with_socket(|socket| socket.poll_read(context, buffer));
        self.watch(context, result)
    }
}

impl AsyncWrite for Client {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let result = self.with_socket(|socket| socket.poll_write(context, bytes));
        self.watch(context, result)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.with_socket(|socket| socket.poll_flush(context))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.with_socket(|socket| socket.poll_shutdown(context))
    }
}
