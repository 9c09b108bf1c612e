//! Answers, and the parts of a request that every route reads.

use std::collections::BTreeMap;

use bytes::Bytes;
pub use cofferdam_api::Refusal;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{Response, StatusCode};
use percent_encoding::percent_decode_str;
use serde_json::Value;

const MAX_BODY_BYTES: usize = 1 << 20;
const BODY_TIME: std::time::Duration = std::time::Duration::from_secs(30);

pub type Body = UnsyncBoxBody<Bytes, hyper::Error>;
pub type Reply = Response<Body>;
pub type Answer<T = Reply> = Result<T, Refusal>;

pub fn whole(body: impl Into<Bytes>) -> Body {
    Full::new(body.into()).map_err(|never| match never {}).boxed_unsync()
}

/// The body of a request to the control plane.
pub async fn read(body: Incoming) -> Answer<Bytes> {
    read_up_to(body, MAX_BODY_BYTES).await
}

pub(crate) async fn read_up_to(body: Incoming, max_bytes: usize) -> Answer<Bytes> {
    let body = tokio::time::timeout(BODY_TIME, Limited::new(body, max_bytes).collect()).await;
    let body = body.ok().and_then(Result::ok).map(http_body_util::Collected::to_bytes);
    body.ok_or_else(|| {
        Refusal(413, format!("the body is over {} MiB, or did not arrive whole in 30 s", max_bytes >> 20))
    })
}

pub fn idempotency_key(headers: &hyper::HeaderMap) -> Answer<Option<String>> {
    match headers.get("idempotency-key").map(HeaderValue::to_str) {
        None => Ok(None),
        Some(Ok(key)) if (1..=255).contains(&key.len()) => Ok(Some(key.into())),
        Some(_) => Err(Refusal::bad("Idempotency-Key has from 1 to 255 characters of ASCII")),
    }
}

/// Sets a header, if `value` can be one.
pub fn put(headers: &mut hyper::HeaderMap, name: &'static str, value: impl ToString) {
    if let Ok(value) = HeaderValue::from_str(&value.to_string()) {
        headers.insert(name, value);
    }
}

pub fn header<'a>(headers: &'a hyper::HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

pub fn text(status: u16, kind: &'static str, body: impl Into<Bytes>) -> Reply {
    let mut reply = Response::new(whole(body));
    *reply.status_mut() = StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    reply.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(kind));
    reply
}

pub fn json(status: u16, body: &Value) -> Reply {
    text(status, "application/json", body.to_string())
}

pub fn done() -> Reply {
    text(204, "application/json", "")
}

pub fn decode(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into()
}

/// A name that comes again has its values joined by commas.
pub fn form(text: &str) -> BTreeMap<String, String> {
    let mut fields = BTreeMap::<_, String>::new();
    for (name, value) in text.split('&').filter_map(|pair| pair.split_once('=')) {
        let [name, value] = [name, value].map(|part| decode(&part.replace('+', " ")));
        fields.entry(name).and_modify(|known| *known += &format!(",{value}")).or_insert(value);
    }
    fields
}

pub fn refuse(refusal: Refusal) -> Reply {
    render(refusal.into_reply())
}

pub fn render(cofferdam_api::Reply { status, headers, body }: cofferdam_api::Reply) -> Reply {
    let mut reply = text(status, "application/json", body);
    for (name, value) in headers {
        if let (Ok(name), Ok(value)) = (name.parse::<hyper::header::HeaderName>(), value.parse()) {
            reply.headers_mut().insert(name, value);
        }
    }
    reply
}
