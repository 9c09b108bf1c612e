//! Answers, and the parts of a request that every route reads.

use std::collections::BTreeMap;

use bytes::Bytes;
use cofferdam_wire::Failure;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{Response, StatusCode};
use percent_encoding::percent_decode_str;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::quota::Account;

const MAX_BODY_BYTES: usize = 1 << 20;
const BODY_TIME: std::time::Duration = std::time::Duration::from_secs(30);

pub(crate) type Body = UnsyncBoxBody<Bytes, hyper::Error>;
pub(crate) type Reply = Response<Body>;
pub(crate) type Answer<T = Reply> = Result<T, Refusal>;

/// A status, and why.
#[derive(Debug)]
pub(crate) struct Refusal(pub u16, pub String);

impl Refusal {
    pub fn bad(cause: impl ToString) -> Self {
        Self(400, cause.to_string())
    }

    /// The same for what is another tenant's as for what does not exist.
    pub fn missing(what: &str) -> Self {
        Self(404, format!("the {what} was not found"))
    }

    pub fn unknown_key(flag: &str) -> Self {
        Self(
            401,
            format!("X-API-Key is missing, unknown or revoked; make one with `cofferdam key create{flag}`"),
        )
    }

    pub fn lacking() -> Self {
        Self(501, "Cofferdam lacks this route; docs/serve.md lists what it has".into())
    }

    pub fn into_reply(self) -> Reply {
        let mut reply = json(self.0, &json!({ "code": self.0, "message": self.1 }));
        // The SDKs would otherwise try a 429 or a 502 again for a while.
        reply.headers_mut().insert("should-retry", HeaderValue::from_static("false"));
        reply
    }
}

impl From<Failure> for Refusal {
    fn from(failure: Failure) -> Self {
        // The cause may name the host's paths and settings, so only the operator gets it.
        let mark = cofferdam_state::random_hex(4).unwrap_or_default();
        crate::tell(format_args!("failure {mark}: {failure}"));
        let step = failure.failed_step().split(['/', '`', '\'']).next().unwrap_or_default().trim();
        Self(500, format!("the server could not {step}; its operator's log has the cause, as failure {mark}"))
    }
}

pub(crate) fn whole(body: impl Into<Bytes>) -> Body {
    Full::new(body.into()).map_err(|never| match never {}).boxed_unsync()
}

/// The body of a request to the control plane.
pub(crate) async fn read(body: Incoming) -> Answer<Bytes> {
    let body = tokio::time::timeout(BODY_TIME, Limited::new(body, MAX_BODY_BYTES).collect()).await;
    let body = body.ok().and_then(Result::ok).map(http_body_util::Collected::to_bytes);
    body.ok_or_else(|| Refusal(413, "the body is over 1 MiB, or did not arrive whole in 30 s".into()))
}

/// Sets a header, if `value` can be one.
pub(crate) fn put(headers: &mut hyper::HeaderMap, name: &'static str, value: impl ToString) {
    if let Ok(value) = HeaderValue::from_str(&value.to_string()) {
        headers.insert(name, value);
    }
}

pub(crate) fn header<'a>(headers: &'a hyper::HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

pub(crate) fn text(status: u16, kind: &'static str, body: impl Into<Bytes>) -> Reply {
    let mut reply = Response::new(whole(body));
    *reply.status_mut() = StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    reply.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(kind));
    reply
}

pub(crate) fn json(status: u16, body: &Value) -> Reply {
    text(status, "application/json", body.to_string())
}

pub(crate) fn done() -> Reply {
    text(204, "application/json", "")
}

pub(crate) fn decode(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into()
}

/// A name that comes again has its values joined by commas.
pub(crate) fn form(text: &str) -> BTreeMap<String, String> {
    let mut fields = BTreeMap::<_, String>::new();
    for (name, value) in text.split('&').filter_map(|pair| pair.split_once('=')) {
        let [name, value] = [name, value].map(|part| decode(&part.replace('+', " ")));
        fields.entry(name).and_modify(|known| *known += &format!(",{value}")).or_insert(value);
    }
    fields
}

/// A request to the control plane, from a known tenant.
pub(crate) struct Call {
    pub account: Account,
    /// The server's URL, as the caller knows it.
    pub origin: String,
    pub query: BTreeMap<String, String>,
    pub body: Bytes,
}

impl Call {
    pub fn parse<T: DeserializeOwned>(&self) -> Answer<T> {
        let body = if self.body.is_empty() { b"{}" } else { &self.body[..] };
        serde_json::from_slice(body).map_err(|error| Refusal::bad(format!("the body is not valid: {error}")))
    }
}
