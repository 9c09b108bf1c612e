//! A stream of Connect frames from a sandbox. If the sandbox goes, the SDKs expect a last frame that says so.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming};

const LAST: &str =
    r#"{"error":{"code":"unavailable","message":"the sandbox was killed or reached its end of life"}}"#;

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

pub(crate) struct Frames(Option<Incoming>, Position);

impl Frames {
    pub fn new(body: Incoming) -> Self {
        Self(Some(body), Position::default())
    }
}

impl Body for Frames {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let Some(body) = &mut self.0 else { return Poll::Ready(None) };
        let next = ready!(Pin::new(body).poll_frame(context));
        match &next {
            Some(Ok(frame)) => self.1.advance(frame.data_ref().map_or(&[], |bytes| bytes)),
            Some(Err(_)) if self.1.is_between_frames() => {
                self.0 = None;
                let length = u32::try_from(LAST.len()).unwrap_or_default().to_be_bytes();
                return Poll::Ready(Some(Ok(Frame::data(
                    [&[2][..], &length, LAST.as_bytes()].concat().into(),
                ))));
            }
            _ => {}
        }
        Poll::Ready(next)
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
