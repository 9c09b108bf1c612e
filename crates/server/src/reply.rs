//! Answers, and the parts of a request that every route reads.

use std::collections::BTreeMap;

use bytes::Bytes;
use cofferdam_runtime::Failure;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{Response, StatusCode};
use percent_encoding::percent_decode_str;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::quota::{Account, Usage};

pub(crate) type Reply = Response<UnsyncBoxBody<Bytes, hyper::Error>>;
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
        let mark = cofferdam_runtime::random_hex(4).unwrap_or_default();
        crate::tell(format_args!("failure {mark}: {failure}"));
        let step = failure.failed_step().split(['/', '`', '\'']).next().unwrap_or_default().trim();
        Self(500, format!("the server could not {step}; its operator's log has the cause, as failure {mark}"))
    }
}

pub(crate) fn text(status: u16, kind: &'static str, body: impl Into<Bytes>) -> Reply {
    let mut reply = Response::new(Full::new(body.into()).map_err(|never| match never {}).boxed_unsync());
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
    pub tenant: String,
    /// What the tenant has on the fleet's other nodes.
    pub elsewhere: Usage,
    /// The server's URL, as the caller knows it.
    pub origin: String,
    pub query: BTreeMap<String, String>,
    pub body: Bytes,
}

impl Call {
    pub fn account(&self) -> Account {
        Account { tenant: self.tenant.clone(), elsewhere: self.elsewhere }
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Answer<T> {
        let body = if self.body.is_empty() { b"{}" } else { &self.body[..] };
        serde_json::from_slice(body).map_err(|error| Refusal::bad(format!("the body is not valid: {error}")))
    }

    /// The items are in order, and each has a key that keeps its place when others come and go.
    pub fn page(&self, items: Vec<(u128, Value)>, is_ascending: bool) -> Answer {
        let number = |name: &str| {
            self.query
                .get(name)
                .map(|text| text.parse::<u128>().map_err(|_| Refusal::bad(format!("{name} is not valid"))))
                .transpose()
        };
        let (limit, start) = (
            usize::try_from(number("limit")?.unwrap_or(100).clamp(1, 100)).unwrap_or(100),
            number("nextToken")?,
        );
        let mut rest = items.into_iter().filter(|(key, _)| {
            start.is_none_or(|start| if is_ascending { *key >= start } else { *key <= start })
        });
        let mut reply = json(200, &rest.by_ref().take(limit).map(|(_, item)| item).collect());
        let token = rest.next().and_then(|(key, _)| HeaderValue::from_str(&key.to_string()).ok());
        reply
            .headers_mut()
            .extend(token.map(|token| (hyper::header::HeaderName::from_static("x-next-token"), token)));
        Ok(reply)
    }
}
