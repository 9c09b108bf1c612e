//! Wrappers for a client's connection.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// A connection that first gives again what was already read from it.
pub(crate) struct Client<S> {
    pub stream: S,
    pub seen: Bytes,
    framing: Option<Framing>,
}

/// Notices a head that has both `Content-Length` and `Transfer-Encoding`. hyper drops the first without a word.
#[derive(Default)]
struct Framing {
    line: Vec<u8>,
    has_length: bool,
    has_encoding: bool,
    is_ambiguous: Arc<AtomicBool>,
}

const LENGTH: &[u8] = b"content-length:";
const ENCODING: &[u8] = b"transfer-encoding:";

impl Framing {
    fn read(&mut self, bytes: &[u8]) {
        for part in bytes.split_inclusive(|byte| *byte == b'\n') {
            self.line.extend(part.iter().take(ENCODING.len() - self.line.len()).map(u8::to_ascii_lowercase));
            if part.ends_with(b"\n") {
                let goes_on = !self.line.trim_ascii().is_empty();
                self.has_length = goes_on && (self.has_length || self.line.starts_with(LENGTH));
                self.has_encoding = goes_on && (self.has_encoding || self.line.starts_with(ENCODING));
                self.is_ambiguous.fetch_or(self.has_length && self.has_encoding, Ordering::Relaxed);
                self.line.clear();
            }
        }
    }
}

impl<S> Client<S> {
    pub fn new(stream: S, seen: impl Into<Bytes>) -> Self {
        Self { stream, seen: seen.into(), framing: None }
    }

    /// The flag is set once such a head has been read. Text in a body can set it too.
    pub fn watch_framing(&mut self) -> Arc<AtomicBool> {
        Arc::clone(&self.framing.get_or_insert_default().is_ambiguous)
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Client<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        match self.seen.len().min(buffer.remaining()) {
            0 => ready!(Pin::new(&mut self.stream).poll_read(context, buffer))?,
            count => buffer.put_slice(&self.seen.split_to(count)),
        }
        self.framing.iter_mut().for_each(|framing| framing.read(&buffer.filled()[before..]));
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Client<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
