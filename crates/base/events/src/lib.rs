//! The events in a sandbox's audit log, and which of their fields a server's tenant may read.
//!
//! `docs/audit-log.md` says what each means. Logs are stored, so a kind or a field is only ever added.

mod access;

use std::net::IpAddr;

pub use access::{Access, Activity};
use cofferdam_policy::{Action, Entry, Policy, Rule, Severity};
use cofferdam_wire::init::Class;
use serde::Serialize;
use serde_json::{Map, Value, json};

/// The fields that the log adds to an event's own, less the chain's hash.
const COMMON_FIELDS: [&str; 6] = ["version", "seq", "time", "sandbox", "kind", "count"];

/// The kinds that record something which a workload tried, and was refused.
pub const DENIALS: [&str; 4] = ["egress.deny", "syscall.deny", "file.deny", "decoy.touch"];

/// Each row is a variant, its kind, the fields that a tenant may read, and after `+` those that it may not.
macro_rules! events {
    ($($variant:ident $kind:literal { $($field:ident: $type:ty),* } $(+ { $($hidden:ident: $hidden_type:ty),* })?)*) => {
        #[derive(Clone, Debug, Serialize)]
        #[serde(untagged)]
        pub enum Event {
            $($variant { $($field: $type,)* $($($hidden: $hidden_type,)*)? },)*
        }

        impl Event {
            pub fn kind(&self) -> &'static str {
                match self {
                    $(Self::$variant { .. } => $kind,)*
                }
            }
        }

        const TENANT_FIELDS: &[(&str, &[&str])] = &[$(($kind, &[$(stringify!($field)),*])),*];
    };
}

events! {
    SandboxStart "sandbox.start" {
        name: Option<String>, command: Vec<String>, workspace: Option<String>, image: Option<String>,
        emulated: Option<bool>, snapshot: Option<String>, warm: Option<bool>, tenant: Option<String>
    } + { policy: Box<Policy>, layers: Value, sees: Value, webhook: Option<String> }
    SandboxFreeze "sandbox.freeze" {}
    SandboxPause "sandbox.pause" {}
    SandboxResume "sandbox.resume" {}
    SandboxExtend "sandbox.extend" { until: String }
    SandboxFork "sandbox.fork" { memory: bool }
    SandboxRollback "sandbox.rollback" { snapshot: String, memory: bool, cause: &'static str }
    SandboxExit "sandbox.exit" { status: u8, reason: &'static str } + { error: Option<String> }
    SnapshotCreate "snapshot.create" { name: String, memory: bool }

    ExecStart "exec.start" { job: String, command: Vec<String>, detached: Option<bool> }
    ExecExit "exec.exit" { job: String, status: u8 }
    FileCopy "file.copy" { direction: &'static str, path: String }

    ApiCommand "api.command" {
        key: Option<String>, request: String, user: Option<String>, command: Vec<String>, bytes: usize,
        directory: Option<String>, variables: Vec<String>
    }
    ApiCode "api.code" {
        key: Option<String>, request: String, language: Option<String>, context: Option<String>, code: String,
        bytes: usize, variables: Vec<String>
    }
    ApiFile "api.file" {
        key: Option<String>, request: String, call: String, user: Option<String>, path: String,
        destination: Option<String>
    }
    ApiCall "api.call" { key: Option<String>, call: String }
    ApiPort "api.port" { key: Option<String>, port: u16 }

    EgressLookup "egress.lookup" { host: String }
    EgressAllow "egress.allow" { host: String, port: u16, reason: &'static str, rule: String }
        + { address: Option<IpAddr> }
    EgressRequest "egress.request" { host: String, port: u16, method: String, path: String, secrets: Vec<String> }
    EgressClose "egress.close" { host: String, port: u16, sent: u64, received: u64 }
    EgressFail "egress.fail" { host: String, port: u16, reason: String }
    ConnectionDeny "egress.deny" { host: String, port: u16, reason: &'static str }
    RequestDeny "egress.deny" { host: String, port: u16, reason: &'static str, method: String, path: String }
    LookupDeny "egress.deny" { host: String, port: u16, reason: &'static str, lookup: bool }
    EgressGrant "egress.grant" { rule: Rule, until: String }
    EgressAsk "egress.ask" { host: String, port: u16 }
    EgressAnswer "egress.answer" { host: String, port: u16, answer: String, by: &'static str }
    LoginRefresh "login.refresh" { file: String, new: bool }
    SshSign "ssh.sign" { host: String, allowed: bool }
    EgressRevoke "egress.revoke" { rule: Rule }
    EgressExpire "egress.expire" { rule: Rule }
    EgressRules "egress.rules" {} + { allow: Vec<Entry>, deny: Vec<Entry> }
    EgressStop "egress.stop" { cause: &'static str }
    EgressResume "egress.resume" {}
    IngressOpen "ingress.open" { host_port: u16, port: u16 }
    SecretLeak "secret.leak" { what: String, host: String, port: u16 }

    SyscallDeny "syscall.deny" { syscall: &'static str, class: Class }
    FileDeny "file.deny" { path: String, access: String }
    DecoyTouch "decoy.touch" { path: String }
    ChannelMalformed "channel.malformed" { cause: String }
    LimitHit "limit.hit" { limit: &'static str, value: String }
    Alert "alert" { rule: String, severity: Severity, action: Action, subject: String, detail: String, count: u64 }
    AlertUndelivered "alert.undelivered" { count: u64, cause: String }

    WorkspaceProtected "workspace.protected" { path: String, change: &'static str }
    WorkspaceHeld "workspace.held" { path: String, reason: &'static str }
    LogDropped "log.dropped" { of: &'static str, count: u64 }
}

impl Event {
    /// The event's own fields, as a JSON object.
    pub fn fields(&self) -> Value {
        json!(self)
    }

    /// Whether identical ones may be summed in a flood.
    pub fn may_be_summed(&self) -> bool {
        DENIALS.contains(&self.kind()) || matches!(self, Self::ApiCall { .. } | Self::ApiPort { .. })
    }
}

/// What a tenant may read of a stored record. A field that is not listed for its kind is left out.
pub fn tenant_view(mut record: Map<String, Value>) -> Map<String, Value> {
    let kind = record.get("kind").cloned().unwrap_or_default();
    let listed =
        |name: &str| TENANT_FIELDS.iter().any(|(its, fields)| kind == *its && fields.contains(&name));
    record.retain(|name, _| COMMON_FIELDS.contains(&name.as_str()) || listed(name));
    record
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tenant_sees_only_what_is_listed() {
        let view = |record: Value| Value::from(tenant_view(record.as_object().unwrap().clone()));
        let allowed = json!({ "kind": "egress.allow", "host": "a.test", "address": "192.0.2.1", "later": 1, "hash": "" });
        assert_eq!(view(allowed), json!({ "kind": "egress.allow", "host": "a.test" }));
        assert_eq!(
            view(json!({ "kind": "later", "seq": 1, "host": "a.test" })),
            json!({ "kind": "later", "seq": 1 })
        );
    }

    #[test]
    fn an_event_without_fields_is_an_empty_object() {
        assert_eq!(Event::SandboxPause {}.fields(), json!({}));
    }
}
