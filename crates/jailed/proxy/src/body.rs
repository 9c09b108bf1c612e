//! Bodies on their way through: each piece is passed on as it comes.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{Either, Full};
use hyper::body::{Body, Frame, Incoming, SizeHint};
use hyper::header::{HeaderMap, HeaderValue};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Sleep, sleep};

use crate::secrets::{Scanner, mask};

/// How long the end of a piece is held back because a secret may begin with it.
const HOLD: Duration = Duration::from_millis(50);

type Polled = Poll<Option<io::Result<Frame<Bytes>>>>;

fn poll_timer(timer: &mut Option<Pin<Box<Sleep>>>, time: Duration, context: &mut Context<'_>) -> Poll<()> {
    timer.get_or_insert_with(|| Box::pin(sleep(time))).as_mut().poll(context)
}

/// The client's, or one that the proxy has put in its place.
pub(crate) type Outgoing = Either<Incoming, Full<Bytes>>;

/// A request's body.
pub(crate) struct Scanned {
    body: Outgoing,
    scanner: Scanner,
    /// How long the client may pause.
    patience: Option<Duration>,
    timer: Option<Pin<Box<Sleep>>>,
    /// It goes with the request, wherever that is queued.
    _place: OwnedSemaphorePermit,
}

impl Scanned {
    pub fn new(
        body: Outgoing,
        scanner: Scanner,
        patience: Option<Duration>,
        place: OwnedSemaphorePermit,
    ) -> Self {
        Self { body, scanner, patience, timer: None, _place: place }
    }
}

impl Body for Scanned {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Polled {
        let Poll::Ready(frame) = Pin::new(&mut self.body).poll_frame(context).map_err(io::Error::other)
        else {
            let Some(patience) = self.patience else { return Poll::Pending };
            return poll_timer(&mut self.timer, patience, context)
                .map(|()| Some(Err(io::ErrorKind::TimedOut.into())));
        };
        self.timer = None;
        frame.iter().flatten().filter_map(Frame::data_ref).for_each(|data| self.scanner.scan(data));
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

pub(crate) fn mask_headers(headers: &mut HeaderMap, secrets: &[Vec<u8>]) {
    for value in headers.values_mut().filter(|_| !secrets.is_empty()) {
        let mut bytes = value.as_bytes().to_vec();
        mask(&mut bytes, secrets);
        *value = HeaderValue::from_bytes(&bytes).unwrap_or(HeaderValue::from_static(""));
    }
}

/// An answer's body, with secrets overwritten and its length unchanged.
pub(crate) struct Masked {
    body: Incoming,
    secrets: Vec<Vec<u8>>,
    /// What a secret may have begun with, and how much of it has been passed on all the same.
    begun: Vec<u8>,
    passed: usize,
    timer: Option<Pin<Box<Sleep>>>,
    /// What came after the last data, and waits for that to be passed on.
    last: Option<Option<io::Result<Frame<Bytes>>>>,
}

impl Masked {
    pub fn new(body: Incoming, secrets: Vec<Vec<u8>>) -> Self {
        Self { body, secrets, begun: Vec::new(), passed: 0, timer: None, last: None }
    }

    /// For an answer that the proxy reads itself: the body as it is, and what must not be passed on.
    pub fn into_parts(self) -> (Incoming, Vec<Vec<u8>>) {
        (self.body, self.secrets)
    }

    fn held(&self) -> usize {
        self.begun.len() - self.passed
    }

    fn release(&mut self) -> Polled {
        let held = Bytes::copy_from_slice(&self.begun[self.passed..]);
        self.passed = self.begun.len();
        Poll::Ready(Some(Ok(Frame::data(held))))
    }
}

impl Body for Masked {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(self: Pin<&mut Self>, context: &mut Context<'_>) -> Polled {
        let this = self.get_mut();
        loop {
            let polled = this.last.take().map_or_else(
                || Pin::new(&mut this.body).poll_frame(context).map_err(io::Error::other),
                Poll::Ready,
            );
            match polled {
                polled if this.secrets.is_empty() => return polled,
                Poll::Pending if this.held() == 0 => return Poll::Pending,
                Poll::Pending => {
                    ready!(poll_timer(&mut this.timer, HOLD, context));
                    return this.release();
                }
                Poll::Ready(Some(Ok(frame))) if frame.is_data() => {
                    let mut bytes = std::mem::take(&mut this.begun);
                    bytes.extend(frame.data_ref().into_iter().flatten());
                    let begun = mask(&mut bytes, &this.secrets);
                    let (start, end) = (this.passed, (bytes.len() - begun).max(this.passed));
                    (this.begun, this.timer) = (bytes[bytes.len() - begun..].into(), None);
                    this.passed = end - (bytes.len() - begun);
                    if start < end {
                        return Poll::Ready(Some(Ok(Frame::data(Bytes::from(bytes).slice(start..end)))));
                    }
                }
                Poll::Ready(last) if this.held() > 0 => {
                    this.last = Some(last);
                    return this.release();
                }
                Poll::Ready(mut last) => {
                    last.iter_mut()
                        .flatten()
                        .filter_map(Frame::trailers_mut)
                        .for_each(|trailers| mask_headers(trailers, &this.secrets));
                    return Poll::Ready(last);
                }
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        self.held() == 0 && self.last.is_none() && self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body
            .size_hint()
            .exact()
            .map(|rest| SizeHint::with_exact(rest + self.held() as u64))
            .unwrap_or_default()
    }
}
