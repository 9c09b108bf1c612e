//! A connection to a server: counted, capped, and closed when its rule expires or is revoked.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::num::NonZeroU32;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant, SystemTime};

use cofferdam_policy::{Destination, Egress, Network, Permit, Refusal};
use rustix::pipe::SpliceFlags;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};

use crate::{Event, MAX_CONNECTIONS};

/// Uploads are reported when all connections together have sent this much, so that small ones add up.
const REPORT_BYTES: u64 = 1 << 20;
const MAX_DESTINATIONS: usize = 256;
/// Requests that are yet to be sent in full. This bounds the memory that HTTP/2's streams take.
const MAX_IN_FLIGHT: usize = 1024;

#[derive(Default)]
struct Counts {
    open: usize,
    requests: VecDeque<Instant>,
    uploaded: u64,
    unreported: HashMap<Destination, u64>,
}

pub(crate) struct Meter {
    counts: Mutex<Counts>,
    max_connections: usize,
    max_rate: Option<NonZeroU32>,
    max_upload: u64,
    in_flight: Arc<Semaphore>,
    pub record: Box<dyn Fn(Event) + Send + Sync>,
}

fn capped<T>(key: &str) -> Result<T, Refusal> {
    Err(Refusal::Capped(key.into()))
}

impl Meter {
    pub fn new(network: &Network, uploaded: u64, record: impl Fn(Event) + Send + Sync + 'static) -> Self {
        Self {
            counts: Mutex::new(Counts { uploaded, ..Counts::default() }),
            in_flight: Arc::new(Semaphore::new(MAX_IN_FLIGHT)),
            max_connections: network
                .max_connections
                .map_or(usize::MAX, |cap| cap.get() as usize)
                .min(MAX_CONNECTIONS),
            max_rate: network.max_requests_per_minute,
            max_upload: network.max_upload.map_or(u64::MAX, |cap| cap.bytes()),
            record: Box::new(record),
        }
    }

    fn counts(&self) -> MutexGuard<'_, Counts> {
        self.counts.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn count_request(&self) -> Result<(), Refusal> {
        let (mut counts, now) = (self.counts(), Instant::now());
        if counts.uploaded >= self.max_upload {
            return capped("max_upload");
        }
        let Some(rate) = self.max_rate else { return Ok(()) };
        while counts.requests.pop_front_if(|time| now - *time >= Duration::from_mins(1)).is_some() {}
        if counts.requests.len() >= rate.get() as usize {
            return capped("max_requests_per_minute");
        }
        counts.requests.push_back(now);
        Ok(())
    }

    pub fn is_spent(&self) -> bool {
        self.counts().uploaded >= self.max_upload
    }

    pub fn take_place(&self) -> Result<OwnedSemaphorePermit, Refusal> {
        Arc::clone(&self.in_flight).try_acquire_owned().or_else(|_| capped("limit of requests in flight"))
    }

    pub fn take_slot(self: &Arc<Self>) -> Result<Slot, Refusal> {
        let mut counts = self.counts();
        if counts.open >= self.max_connections {
            return capped("max_connections");
        }
        counts.open += 1;
        Ok(Slot(Arc::clone(self)))
    }

    fn add(&self, destination: &Destination, bytes: u64) {
        let mut counts = self.counts();
        counts.uploaded += bytes;
        let unreported = &mut counts.unreported;
        match unreported.get_mut(destination) {
            Some(count) => *count += bytes,
            None => drop(unreported.insert(destination.clone(), bytes)),
        }
        if unreported.len() == MAX_DESTINATIONS || unreported.values().sum::<u64>() >= REPORT_BYTES {
            unreported
                .drain()
                .for_each(|(destination, bytes)| (self.record)(Event::Uploaded { destination, bytes }));
        }
    }
}

/// One of the connections that may be open at once.
pub(crate) struct Slot(Arc<Meter>);

impl Drop for Slot {
    fn drop(&mut self) {
        self.0.counts().open -= 1;
    }
}

type Lapse = Pin<Box<dyn Future<Output = ()> + Send + Sync>>;

/// Ends when a rule expires or is revoked that the permit may have rested on.
async fn lapse(mut rules: watch::Receiver<Arc<Egress>>, destination: Destination, permit: Permit) {
    loop {
        let egress = Arc::clone(&rules.borrow_and_update());
        let next = egress.next_expiry(&destination);
        if !egress.decide(&destination).is_ok_and(|now| now.allows_raw_tcp() || !permit.allows_raw_tcp()) {
            return;
        }
        let expired = async {
            let Some(expiry) = next else { return std::future::pending().await };
            // In short steps, since the clock may be set, or the machine suspended.
            while let Ok(left) = expiry.duration_since(SystemTime::now()) {
                tokio::time::sleep(left.min(Duration::from_secs(1))).await;
            }
        };
        tokio::select! {
            () = expired => if egress.has_request_rules(&destination) { return },
            changed = rules.changed() => if changed.is_err() { return },
        }
    }
}

pub(crate) struct Upstream {
    stream: TcpStream,
    destination: Destination,
    slot: Slot,
    lapse: Option<Lapse>,
    is_cut: bool,
    sent: u64,
    received: u64,
    /// It leads to the upstream proxy, which awaits a request for a whole URL.
    pub is_proxy: bool,
}

impl Upstream {
    pub fn new(
        stream: TcpStream,
        slot: Slot,
        rules: watch::Receiver<Arc<Egress>>,
        destination: &Destination,
        permit: &Permit,
    ) -> Self {
        let lapse: Option<Lapse> = Some(Box::pin(lapse(rules, destination.clone(), permit.clone())));
        Self {
            stream,
            destination: destination.clone(),
            slot,
            lapse,
            is_cut: false,
            sent: 0,
            received: 0,
            is_proxy: false,
        }
    }

    /// As a read, but into a pipe, and with 0 for nothing yet.
    pub fn splice(
        &mut self,
        context: &mut Context<'_>,
        pipe: &io::PipeWriter,
        most: usize,
    ) -> io::Result<usize> {
        self.check(context)?;
        let count = match rustix::pipe::splice(&self.stream, None, pipe, None, most, SpliceFlags::NONBLOCK) {
            Err(rustix::io::Errno::AGAIN) => 0,
            count => count?,
        };
        self.received += count as u64;
        Ok(count)
    }

    fn cut(&mut self, refusal: Refusal) {
        if !std::mem::replace(&mut self.is_cut, true) {
            (self.slot.0.record)(Event::Denied { destination: self.destination.clone(), refusal });
        }
    }

    fn check(&mut self, context: &mut Context<'_>) -> io::Result<()> {
        if self.lapse.take_if(|lapse| lapse.as_mut().poll(context).is_ready()).is_some() {
            self.cut(Refusal::Expired);
        }
        if self.is_cut { Err(io::ErrorKind::ConnectionAborted.into()) } else { Ok(()) }
    }
}

impl Drop for Upstream {
    fn drop(&mut self) {
        (self.slot.0.record)(Event::Closed {
            destination: self.destination.clone(),
            sent: self.sent,
            received: self.received,
        });
    }
}

impl AsyncRead for Upstream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.check(context)?;
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(context, buffer))?;
        self.received += (buffer.filled().len() - before) as u64;
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Upstream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let room = self.slot.0.max_upload.saturating_sub(self.slot.0.counts().uploaded);
        if room == 0 {
            self.cut(Refusal::Capped("max_upload".into()));
        }
        self.check(context)?;
        let bytes = &bytes[..bytes.len().min(room.try_into().unwrap_or(usize::MAX))];
        let count = ready!(Pin::new(&mut self.stream).poll_write(context, bytes))?;
        self.sent += count as u64;
        self.slot.0.add(&self.destination, count as u64);
        Poll::Ready(Ok(count))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
