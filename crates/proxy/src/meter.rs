//! Counts what the sandbox sends out.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll};

use cofferdam_policy::Destination;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

use crate::Event;

const REPORT_BYTES: u64 = 1 << 20;

/// One count for all connections, so that many small uploads add up.
pub(crate) struct Meter {
    pub unreported: AtomicU64,
    pub record: Box<dyn Fn(Event) + Send + Sync>,
}

/// A connection to a server.
pub(crate) struct Upstream {
    pub stream: TcpStream,
    pub destination: Destination,
    pub meter: Arc<Meter>,
}

impl Upstream {
    fn count(&self, written: Poll<io::Result<usize>>) -> Poll<io::Result<usize>> {
        let Meter { unreported, record } = &*self.meter;
        if let Poll::Ready(Ok(count)) = written
            && unreported.fetch_add(count as u64, Ordering::Relaxed) + count as u64 >= REPORT_BYTES
        {
            let bytes = unreported.swap(0, Ordering::Relaxed);
            record(Event::Uploaded { destination: self.destination.clone(), bytes });
        }
        written
    }
}

impl AsyncRead for Upstream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for Upstream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.stream).poll_write(context, bytes);
        self.count(written)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.stream).poll_write_vectored(context, parts);
        self.count(written)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
