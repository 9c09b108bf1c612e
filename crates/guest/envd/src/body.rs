//! Request and response bodies.

use std::convert::Infallible;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::{Body, Frame, Incoming};
use hyper::header::{CONTENT_TYPE, HeaderMap, HeaderValue};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::error::{Code, Result};

pub(crate) type Request = hyper::Request<Incoming>;
pub(crate) type Response = hyper::Response<UnsyncBoxBody<Bytes, io::Error>>;

pub(crate) const LARGEST_MESSAGE: usize = 16 << 20;

pub(crate) fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

pub(crate) async fn collect(body: Incoming) -> Result<Bytes> {
    match Limited::new(body, LARGEST_MESSAGE).collect().await {
        Ok(body) => Ok(body.to_bytes()),
        Err(error) => Err(Code::Invalid.because(format_args!("cannot read the request: {error}"))),
    }
}

pub(crate) fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T> {
    serde_json::from_slice(if json.is_empty() { b"{}" } else { json })
        .map_err(|error| Code::Invalid.because(format_args!("malformed request: {error}")))
}

pub(crate) fn whole(kind: &'static str, bytes: impl Into<Bytes>) -> Response {
    typed(kind, Full::new(bytes.into()).map_err(|never: Infallible| match never {}))
}

pub(crate) fn json(value: &Value) -> Response {
    whole("application/json", value.to_string())
}

pub(crate) fn no_content() -> Response {
    let mut response = Response::default();
    *response.status_mut() = hyper::StatusCode::NO_CONTENT;
    response
}

/// A response whose body is what `next` yields, as fast as the client reads.
pub(crate) fn streamed(
    kind: &'static str,
    next: impl FnMut(&mut Context<'_>) -> Poll<Option<io::Result<Bytes>>> + Send + Unpin + 'static,
) -> Response {
    typed(kind, Polled(next))
}

fn typed(kind: &'static str, body: impl Body<Data = Bytes, Error = io::Error> + Send + 'static) -> Response {
    let mut response = Response::new(body.boxed_unsync());
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(kind));
    response
}

struct Polled<F>(F);

impl<F: FnMut(&mut Context<'_>) -> Poll<Option<io::Result<Bytes>>> + Unpin> Body for Polled<F> {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        (self.0)(context).map_ok(Frame::data)
    }
}
