//! A stream of Connect frames from a sandbox. If the sandbox goes, the SDKs expect a last frame that says so.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use cofferdam_api::protocol::Cause;
use hyper::body::{Body, Frame, Incoming};

fn last_frame(cause: Cause) -> Bytes {
    let (code, message) = match cause {
        Cause::Ended => ("unavailable", "the sandbox was killed or reached its end of life"),
        Cause::OutOfMemory => ("unavailable", "the sandbox was killed, since it ran out of memory"),
        Cause::Paused => ("unavailable", "the sandbox was paused; connect to it, and then to the command"),
        Cause::Revoked => ("unauthenticated", "the key has been revoked"),
    };
    let text = serde_json::json!({ "error": { "code": code, "message": message } }).to_string();
    let length = u32::try_from(text.len()).unwrap_or_default().to_be_bytes();
    [&[2][..], &length, text.as_bytes()].concat().into()
}

/// Where the stream is in its frames. Only their lengths are read.
#[derive(Default)]
struct Position {
    head: [u8; 5],
    head_bytes: usize,
    rest_bytes: usize,
}

impl Position {
    fn advance(&mut self, mut bytes: &[u8]) {
        loop {
            let skipped = self.rest_bytes.min(bytes.len());
            self.rest_bytes -= skipped;
            let Some((next, rest)) = bytes[skipped..].split_first() else { return };
            (self.head[self.head_bytes], self.head_bytes, bytes) = (*next, (self.head_bytes + 1) % 5, rest);
            if let (0, [_, length @ ..]) = (self.head_bytes, self.head) {
                self.rest_bytes = u32::from_be_bytes(length) as usize;
            }
        }
    }

    fn is_between_frames(&self) -> bool {
        (self.head_bytes, self.rest_bytes) == (0, 0)
    }
}

pub struct Frames {
    /// It is `None` once it has broken off.
    body: Option<Incoming>,
    position: Position,
    /// It is `None` once it has been told.
    cause: Option<Pin<Box<dyn Future<Output = Cause> + Send>>>,
}

impl Frames {
    /// `cause` is run only if the stream breaks off.
    pub fn new(body: Incoming, cause: impl Future<Output = Cause> + Send + 'static) -> Self {
        Self { body: Some(body), position: Position::default(), cause: Some(Box::pin(cause)) }
    }
}

impl Body for Frames {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        if let Some(body) = &mut self.body {
            let next = ready!(Pin::new(body).poll_frame(context));
            if let Some(Ok(frame)) = &next {
                self.position.advance(frame.data_ref().map_or(&[], |bytes| bytes));
            }
            if !matches!(next, Some(Err(_))) || !self.position.is_between_frames() {
                return Poll::Ready(next);
            }
            self.body = None;
        }
        let Some(cause) = &mut self.cause else { return Poll::Ready(None) };
        let last = last_frame(ready!(cause.as_mut().poll(context)));
        self.cause = None;
        Poll::Ready(Some(Ok(Frame::data(last))))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn boundaries_are_found_however_the_bytes_come() {
        let stream = b"\0\0\0\0\x02{}\0\0\0\0\0\x02\0\0\0\x03abc";
        for size in 1..=stream.len() {
            let (mut position, mut seen) = (super::Position::default(), 0);
            for chunk in stream.chunks(size) {
                position.advance(chunk);
                seen += chunk.len();
                assert_eq!(position.is_between_frames(), [7, 12, 20].contains(&seen));
            }
        }
    }
}
