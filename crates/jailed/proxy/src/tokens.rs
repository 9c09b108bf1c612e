//! Requests to a login's token endpoint. The real tokens go to the supervisor, and the sandbox gets placeholders.

use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Either, Full, Limited};
use hyper::body::{Body, Incoming};
use hyper::header::HeaderValue;
use hyper::{Request, Response, StatusCode, header};
use serde_json::{Map, Value};
use tokio::time::timeout;

use crate::forward::{Failed, Origin};
use crate::gate::{Gate, Internet};
use crate::messages::{LoginPlaceholders, Tokens};
use crate::reply::{Reply, explain, text};
use crate::{Event, PATIENCE};

const MAX_BODY_BYTES: usize = 32 << 10;
/// How long a request may have the login to itself. The supervisor allows a little more.
pub const EXCHANGE_TIME: Duration = Duration::from_secs(30);
const NEW_LOGINS: [&str; 2] = ["authorization_code", "urn:ietf:params:oauth:grant-type:device_code"];
const JSON: &str = "application/json";

/// An ID token whose claims can be read, and that no server accepts.
pub fn unsigned(token: &str) -> String {
    format!("{}.unsigned", token.rsplit_once('.').map_or("", |(claims, _)| claims))
}

async fn collect(body: impl Body<Error: Into<Box<dyn std::error::Error + Send + Sync>>>) -> Option<Bytes> {
    Some(timeout(PATIENCE, Limited::new(body, MAX_BODY_BYTES).collect()).await.ok()?.ok()?.to_bytes())
}

/// A request's fields. They are written out afresh, so that the server reads no other token in them than the proxy did.
struct Fields {
    values: Map<String, Value>,
    is_json: bool,
}

impl Fields {
    fn parse(body: &[u8]) -> Self {
        let form = || form_urlencoded::parse(body).map(|(name, value)| (name.into(), value.into())).collect();
        let json = serde_json::from_slice(body).ok();
        Self { is_json: json.is_some(), values: json.unwrap_or_else(form) }
    }

    fn get(&self, name: &str) -> &str {
        self.values.get(name).and_then(Value::as_str).unwrap_or_default()
    }

    /// Leaves only what a refresh needs, since some servers would take `Refresh_Token` for that field too.
    fn keep_only_refresh(&mut self, token: &str) {
        self.values
            .retain(|name, _| ["grant_type", "client_id", "client_secret", "scope"].contains(&name.as_str()));
        self.values.insert("refresh_token".into(), token.into());
    }

    /// Its type, and its bytes.
    fn encode(self) -> (&'static str, String) {
        if self.is_json {
            return (JSON, Value::from(self.values).to_string());
        }
        let pairs = self.values.iter().filter_map(|(name, value)| Some((name, value.as_str()?)));
        (
            "application/x-www-form-urlencoded",
            form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish(),
        )
    }
}

fn refusal(cause: &str) -> Reply {
    text(StatusCode::BAD_REQUEST, &format!("Cofferdam keeps this login's tokens, and {cause}."))
}

pub(crate) async fn exchange(
    request: Request<Incoming>,
    origin: &Origin,
    gate: &Gate<impl Internet>,
) -> Reply {
    let (found, (head, body)) = (gate.logins.find(&origin.destination, &request), request.into_parts());
    let Some(((index, login), body)) = found.zip(collect(body).await) else {
        return refusal("cannot read this request");
    };
    let mut fields = Fields::parse(&body);
    let is_new_login = NEW_LOGINS.contains(&fields.get("grant_type"));
    if !is_new_login
        && (fields.get("grant_type"), fields.get("refresh_token")) != ("refresh_token", &login.refresh)
    {
        return refusal("passes on only a first login, or a refresh of its own placeholder");
    }

    let mut turn = gate.logins.turn.lock().await;
    gate.record(Event::Refreshing(index));
    let real = turn.recv().await.flatten().filter(|_| !is_new_login);
    let (reply, tokens) = match real {
        None if !is_new_login => (refusal("there are none now; log in again"), None),
        _ => {
            real.iter().for_each(|token| fields.keep_only_refresh(token));
            let request = rebuild(head, fields);
            let sent = timeout(EXCHANGE_TIME, send(request, origin, gate)).await;
            match sent {
                Ok(Ok(mut answer)) => {
                    answer.secrets.extend(real.map(Into::into));
                    conceal(answer, login, is_new_login)
                }
                Ok(Err(reply)) => (reply, None),
                Err(_) => (text(StatusCode::GATEWAY_TIMEOUT, "The login's server did not answer."), None),
            }
        }
    };
    tokens.iter().for_each(|tokens| gate.secrets.renew(&login.name, tokens.access.as_bytes()));
    gate.record(Event::Refreshed(tokens));
    reply
}

fn rebuild(mut head: hyper::http::request::Parts, fields: Fields) -> Request<crate::body::Outgoing> {
    let (kind, body) = fields.encode();
    // A query could name another token.
    head.uri = head.uri.path().parse().unwrap_or_default();
    for name in [header::TRANSFER_ENCODING, header::CONTENT_ENCODING, header::UPGRADE] {
        head.headers.remove(name);
    }
    head.headers.insert(header::CONTENT_TYPE, HeaderValue::from_static(kind));
    head.headers.insert(header::CONTENT_LENGTH, body.len().into());
    head.headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
    Request::from_parts(head, Either::Right(Full::from(body)))
}

struct Answer {
    status: StatusCode,
    body: Bytes,
    /// Those that the request had.
    secrets: Vec<Vec<u8>>,
}

async fn send(
    request: Request<crate::body::Outgoing>,
    origin: &Origin,
    gate: &Gate<impl Internet>,
) -> Result<Answer, Reply> {
    let unreadable =
        || text(StatusCode::BAD_GATEWAY, "Cofferdam cannot read the answer of the login's server.");
    match origin.forward(request, gate).await {
        Ok(response) => {
            let (status, (body, secrets)) = (response.status(), response.into_body().into_parts());
            Ok(Answer { status, body: collect(body).await.ok_or_else(unreadable)?, secrets })
        }
        Err(Failed::Closed(closed)) => Err(explain(&origin.destination, closed, gate)),
        Err(Failed::Stale) => Err(unreadable()),
    }
}

/// The answer for the sandbox, and the tokens that were in it.
fn conceal(
    Answer { status, body, mut secrets }: Answer,
    login: &LoginPlaceholders,
    is_new_login: bool,
) -> (Reply, Option<Tokens>) {
    let mut fields: Map<String, Value> = serde_json::from_slice(&body).unwrap_or_default();
    let mut swap = |name: &str, shown: &dyn Fn(&str) -> String| {
        let real = fields.get(name)?.as_str()?.to_owned();
        fields.insert(name.into(), shown(&real).into());
        Some(real).filter(|real| !real.is_empty())
    };
    let access = swap("access_token", &|_| login.access.clone());
    let refresh = swap("refresh_token", &|_| login.refresh.clone());
    let identity = swap("id_token", &unsigned);
    let seconds = fields.get("expires_in").and_then(Value::as_u64);
    // An error may quote what was sent.
    secrets.extend([&access, &refresh, &identity].into_iter().flatten().map(|token| token.clone().into()));
    let mut body = Value::from(fields).to_string().into_bytes();
    crate::secrets::mask(&mut body, &secrets);

    let mut reply = Response::new(Either::Right(Full::from(body)));
    *reply.status_mut() = status;
    reply.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(JSON));
    let access = access.filter(|_| status.is_success());
    (reply, access.map(|access| Tokens { is_new_login, access, refresh, identity, seconds }))
}
