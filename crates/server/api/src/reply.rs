//! The answers to requests, before they are HTTP.

use cofferdam_wire::Failure;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub type Answer<T = Reply> = Result<T, Refusal>;

#[derive(Clone, Serialize, Deserialize)]
pub struct Reply {
    pub status: u16,
    pub headers: Vec<(String, String)>,
    /// JSON, or nothing.
    pub body: String,
}

pub fn json(status: u16, body: &Value) -> Reply {
    Reply { status, headers: Vec::new(), body: body.to_string() }
}

pub fn done() -> Reply {
    Reply { status: 204, headers: Vec::new(), body: String::new() }
}

/// A status, and why.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Refusal(pub u16, pub String);

/// In a refusal, what follows this may quote a tenant's data. The caller gets that, and the server's log does not.
pub const DETAILS: &str = ". Details: ";

pub fn without_details(message: &str) -> &str {
    message.split(DETAILS).next().unwrap_or_default()
}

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
        Self(501, "Cofferdam lacks this route; docs/e2b.md lists what it has".into())
    }

    /// The same for a sandbox that has stopped, one that never was, and one whose token the caller lacks.
    pub fn gone() -> Self {
        Self(502, "the sandbox was not found".into())
    }

    pub fn into_reply(self) -> Reply {
        let mut reply = json(self.0, &serde_json::json!({ "code": self.0, "message": self.1 }));
        // The SDKs would otherwise try a 429 or a 502 again for a while.
        if self != Self::moving() {
            reply.headers.push(("should-retry".into(), "false".into()));
        }
        reply
    }

    pub fn paused() -> Self {
        // The SDKs look for the first words.
        Self(502, "the sandbox was not found running, but paused; connect to it first".into())
    }

    pub fn no_traffic_token() -> Self {
        Self(403, "this port needs the sandbox's token, in the header E2B-Traffic-Access-Token".into())
    }

    /// In a fleet, for a paused sandbox, a snapshot or a template.
    pub fn moving() -> Self {
        Self(503, "that is being moved to another node; try again in a moment".into())
    }

    pub fn bad_signature() -> Self {
        Self(401, "the signature is not valid".into())
    }
}

impl From<Failure> for Refusal {
    fn from(failure: Failure) -> Self {
        // The cause may name the host's paths and settings, so only the operator gets it.
        crate::log::error(&failure);
        let step = failure.failed_step().split(['/', '`', '\'']).next().unwrap_or_default().trim();
        let mark = crate::log::request().map(|id| format!(", under the request {id}")).unwrap_or_default();
        Self(500, format!("the server could not {step}; its operator's log has the cause{mark}"))
    }
}
