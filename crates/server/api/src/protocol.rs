//! All that the front end can ask of the broker.
//!
//! The front end may have been taken over. So each request that concerns a tenant carries that tenant's key or token,
//! and the broker checks it. Each has a channel of its own, which the front end makes and sends as a [`Session`].

use std::time::Duration;

use cofferdam_events::Activity;
use cofferdam_policy::Isolation;
use cofferdam_wire::Message;
use serde::{Deserialize, Serialize};

use crate::operation::Operation;
use crate::reply::{Refusal, Reply};
use crate::signed::Signed;
use crate::usage::Usage;

/// The broker's first message. It sends another to have the certificates replaced.
#[derive(Clone, Serialize, Deserialize)]
pub struct Configuration {
    pub tls: Option<Certificates>,
    /// Ports inside are at `PORT-ID.domain`.
    pub domain: Option<String>,
    pub idle_time: Duration,
    pub threads: usize,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Certificates {
    pub chain: Pem,
    pub key: Pem,
    /// The authority of the gateways' certificates, which only a node has.
    pub gateways: Option<Pem>,
}

/// A file's name, for messages, and its text.
#[derive(Clone, Serialize, Deserialize)]
pub struct Pem {
    pub name: String,
    pub text: String,
}

/// What the front end sends on its first channel. The broker shuts that channel down to stop the front end.
#[derive(Serialize, Deserialize)]
pub enum Session {
    Ready,
    Failed(String),
    /// It comes with a channel for one [`Request`].
    Open,
    /// For the operator's log, which the front end cannot write.
    Refused(RefusedRequest),
}

#[derive(Serialize, Deserialize)]
pub struct RefusedRequest {
    pub request: String,
    pub client: std::net::IpAddr,
    pub method: String,
    /// Without its query, or any token.
    pub path: String,
    pub status: u16,
    pub tenant: Option<String>,
    pub message: String,
    /// How many of this tenant's, or of strangers', were left out since the last.
    pub skipped: u64,
}

impl RefusedRequest {
    pub fn log(self) {
        let Self { request, client, method, path, status, tenant, message, skipped } = self;
        let fields = serde_json::json!({
            "request": request, "client": client, "method": method, "path": path, "status": status, "tenant": tenant,
            "skipped": (skipped > 0).then_some(skipped),
        });
        crate::log::warn("request.refused", message, fields);
    }
}

/// What a request for a sandbox does there, for that sandbox's log.
#[derive(Default, Serialize, Deserialize)]
pub struct Visit {
    pub request: String,
    pub activities: Vec<Activity>,
}

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Answered by `Status`. It needs no credential.
    Status,
    /// Answered by `Metrics`. It needs no credential.
    Metrics,
    /// Whose is the key with this hash? Answered by `Tenant`.
    Identify(String),
    /// Answered by `Reply`.
    Control(Caller, Box<Operation>),
    /// Whose sandbox does this open? Answered by `Tenant`.
    Admit(Ticket),
    /// Answered by `Connected`. `Paused` may come before or after that, and `Revoked` after. The connection lasts only
    /// as long as the channel.
    Dial(Ticket, Visit),
    /// For what turns up in the body of a request that has been dialled for. Answered by `Recorded`.
    Record(Ticket, Visit),
    /// Why has a stream of this ticket's broken off? Answered by `Ended`.
    Explain(Ticket),
    /// Answered by `Signature`.
    FindSigner(Signed),
    /// It comes with a socket that has a build's archive. Answered by `Reply`.
    Upload { build: String, token: String, bytes: u64 },
}

#[derive(Serialize, Deserialize)]
pub enum Response {
    Refused(Refusal),
    Status(Status),
    Tenant {
        name: String,
        requests_per_minute: u32,
        /// The `Host` that the ticket's port is to see.
        host: Option<String>,
    },
    Metrics(String),
    Recorded,
    Reply(Reply),
    /// It comes with a connection to the port.
    Connected,
    Paused,
    Revoked,
    Ended(Cause),
    Signature([u8; 32]),
}

/// Why a stream has broken off.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Cause {
    Ended,
    OutOfMemory,
    Paused,
    Revoked,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Status {
    pub is_tainted: bool,
    pub is_draining: bool,
}

/// Who is calling the control plane.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Caller {
    /// The hash of its key.
    pub key: String,
    /// The server's URL, as the caller knows it.
    pub origin: String,
    /// From a gateway, what the tenant has on other nodes.
    pub elsewhere: Usage,
    /// From a gateway, the only tier on which it may start a sandbox.
    pub isolation: Option<Isolation>,
    /// The request's id.
    #[serde(default)]
    pub request: String,
    /// Its header `Idempotency-Key`.
    #[serde(default)]
    pub idempotency_key: Option<String>,
}

/// A claim of the right to reach a port in a sandbox. Which requests then go there is up to the front end.
#[derive(Clone, Serialize, Deserialize)]
pub enum Ticket {
    Port {
        sandbox: String,
        port: u16,
        access_token: Option<String>,
        traffic_token: Option<String>,
        /// The request only manages the code interpreter's contexts.
        is_about_contexts: bool,
    },
    /// For the port of E2B's service.
    Signed(Signed),
}

impl Message for Configuration {
    const MAX_BYTES: usize = 16 << 20;
}

impl Message for Session {
    const MAX_BYTES: usize = 16 << 10;
}

impl Message for Request {
    const MAX_BYTES: usize = 2 << 20;
}

impl Message for Response {
    const MAX_BYTES: usize = 256 << 20;
}
