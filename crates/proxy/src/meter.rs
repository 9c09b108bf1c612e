//! Counts what the sandbox sends out.

use std::collections::HashMap;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll};

use cofferdam_policy::Destination;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

use crate::Event;

const REPORT_BYTES: u64 = 1 << 20;
const MAX_DESTINATIONS: usize = 256;

/// It reports when all connections together have sent enough, so that many small uploads add up.
pub(crate) struct Meter {
    pub unreported: Mutex<HashMap<Destination, u64>>,
    pub record: Box<dyn Fn(Event) + Send + Sync>,
}

impl Meter {
    fn add(&self, destination: &Destination, bytes: u64) {
        let mut counts = self.unreported.lock().unwrap_or_else(PoisonError::into_inner);
        match counts.get_mut(destination) {
            Some(count) => *count += bytes,
            None => drop(counts.insert(destination.clone(), bytes)),
        }
        if counts.len() == MAX_DESTINATIONS || counts.values().sum::<u64>() >= REPORT_BYTES {
            counts
                .drain()
                .for_each(|(destination, bytes)| (self.record)(Event::Uploaded { destination, bytes }));
        }
    }
}

/// A connection to a server.
pub(crate) struct Upstream {
    pub stream: TcpStream,
    pub destination: Destination,
    pub meter: Arc<Meter>,
}

impl Upstream {
    fn count(&self, written: Poll<io::Result<usize>>) -> Poll<io::Result<usize>> {
        if let Poll::Ready(Ok(count)) = written {
            self.meter.add(&self.destination, count as u64);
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
