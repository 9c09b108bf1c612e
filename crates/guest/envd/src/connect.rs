//! The Connect protocol's streams, in uncompressed JSON.

use std::task::Poll;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD_NO_PAD, URL_SAFE_NO_PAD};
use bytes::{Buf, Bytes, BytesMut};
use http_body_util::BodyExt;
use hyper::HeaderMap;
use hyper::body::Incoming;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until};

use crate::body;
use crate::body::{LARGEST_MESSAGE, Response, header};
use crate::error::{Code, Error, Result};

const CONTENT_TYPE: &str = "application/connect+json";
const HEADER: usize = 5;
const LAST: u8 = 2;

/// What a stream sends: framed messages, and perhaps an error that ends it.
pub(crate) type Sender = mpsc::Sender<Result<Bytes>>;
pub(crate) type Receiver = mpsc::Receiver<Result<Bytes>>;

pub(crate) fn channel() -> (Sender, Receiver) {
    mpsc::channel(4)
}

pub(crate) fn frame(message: &Value) -> Bytes {
    flagged(0, &message.to_string())
}

/// Frames JSON that is already text.
pub(crate) fn flagged(flag: u8, json: &str) -> Bytes {
    let length = u32::try_from(json.len()).unwrap_or(u32::MAX);
    [&[flag][..], &length.to_be_bytes(), json.as_bytes()].concat().into()
}

fn last_frame(error: Option<&Error>) -> Bytes {
    flagged(LAST, &error.map_or_else(|| json!({}), |error| json!({"error": error.for_connect()})).to_string())
}

/// Takes one message from the front of `buffer`, if it is all there.
fn unframe(buffer: &mut BytesMut) -> Result<Option<BytesMut>> {
    let Some(&[flag, ref length @ ..]) = buffer.first_chunk::<HEADER>() else { return Ok(None) };
    let length = u32::from_be_bytes(*length) as usize;
    if flag != 0 || length > LARGEST_MESSAGE {
        return Err(Code::Invalid.because("a message must be uncompressed, and at most 16 MiB"));
    }
    if buffer.len() < HEADER + length {
        return Ok(None);
    }
    buffer.advance(HEADER);
    Ok(Some(buffer.split_to(length)))
}

/// The messages of a request.
pub(crate) struct Messages {
    body: Incoming,
    buffer: BytesMut,
}

impl Messages {
    pub fn new(body: Incoming) -> Self {
        Self { body, buffer: BytesMut::new() }
    }

    pub async fn next<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        loop {
            if let Some(message) = unframe(&mut self.buffer)? {
                return body::parse(&message).map(Some);
            }
            match self.body.frame().await {
                Some(Ok(frame)) => self.buffer.extend_from_slice(&frame.into_data().unwrap_or_default()),
                None if self.buffer.is_empty() => return Ok(None),
                _ => return Err(Code::Invalid.because("the request ends inside a message")),
            }
        }
    }
}

/// The only message of a request that opens a stream.
pub(crate) async fn only_message<T: DeserializeOwned>(body: Incoming) -> Result<T> {
    let message = unframe(&mut body::collect(body).await?.into())?;
    body::parse(&message.ok_or_else(|| Code::Invalid.because("the request has no whole message"))?)
}

/// Protobuf's JSON permits either alphabet, padded or not.
pub(crate) fn decode(text: &str) -> Result<Vec<u8>> {
    let text = text.trim_end_matches('=');
    let bytes = STANDARD_NO_PAD.decode(text).or_else(|_| URL_SAFE_NO_PAD.decode(text));
    bytes.map_err(|error| Code::Invalid.because(format_args!("malformed base64: {error}")))
}

/// The times that a request's headers ask for.
#[derive(Clone, Copy)]
pub(crate) struct Timing {
    pub deadline: Option<Instant>,
    keepalive: Duration,
}

impl Timing {
    pub fn of(headers: &HeaderMap) -> Self {
        let number = |name| header(headers, name)?.parse::<u32>().ok().filter(|n| *n > 0).map(u64::from);
        Self {
            deadline: number("connect-timeout-ms").map(|ms| Instant::now() + Duration::from_millis(ms)),
            keepalive: Duration::from_secs(number("keepalive-ping-interval").unwrap_or(90)),
        }
    }

    /// Streams `events`, the first of which is already queued, with `keepalive` in the pauses.
    pub fn stream(self, events: Receiver, keepalive: &Value) -> Response {
        let (mut events, keepalive) = (Some(events), frame(keepalive));
        let mut deadline = self.deadline.map(|deadline| Box::pin(sleep_until(deadline)));
        let mut idle = Box::pin(sleep(self.keepalive));
        body::streamed(CONTENT_TYPE, move |context| {
            let Some(receiver) = &mut events else { return Poll::Ready(None) };
            // The deadline comes first, so that a process killed by it reads as a timeout.
            let next = if deadline.as_mut().is_some_and(|deadline| deadline.as_mut().poll(context).is_ready())
            {
                Some(Err(Code::Deadline.because("the request's timeout has passed")))
            } else if let Poll::Ready(next) = receiver.poll_recv(context) {
                next
            } else {
                std::task::ready!(idle.as_mut().poll(context));
                Some(Ok(keepalive.clone()))
            };
            idle.as_mut().reset(Instant::now() + self.keepalive);
            Poll::Ready(Some(Ok(match next {
                Some(Ok(frame)) => frame,
                ending => {
                    events = None;
                    last_frame(ending.and_then(Result::err).as_ref())
                }
            })))
        })
    }
}

/// A stream of one empty message.
pub(crate) fn acknowledgement() -> Response {
    body::whole(CONTENT_TYPE, [frame(&json!({})), last_frame(None)].concat())
}

/// A stream that fails at once.
pub(crate) fn refusal(error: Error) -> Response {
    body::whole(CONTENT_TYPE, last_frame(Some(&error)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_is_taken_only_when_whole() {
        let mut buffer = BytesMut::new();
        for byte in frame(&json!({"a": 1})) {
            assert!(unframe(&mut buffer).unwrap().is_none());
            buffer.extend([byte]);
        }
        assert_eq!(unframe(&mut buffer).unwrap().unwrap(), r#"{"a":1}"#);
        assert!(buffer.is_empty());
    }

    #[test]
    fn huge_and_compressed_messages_are_refused() {
        for header in [[0, 255, 255, 255, 255], [1, 0, 0, 0, 0]] {
            assert!(unframe(&mut header[..].into()).is_err());
        }
    }
}
