//! The `[network]` table, and its values that are not rules.

use std::fmt;
use std::num::NonZeroU32;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::destination::Destination;
use crate::entry::Entry;
use crate::host::Host;
use crate::login::{Login, SecretSource};
use crate::policy_path::PolicyPath;
use crate::rule::{Pin, Rule};
use crate::text::{InvalidValue, keywords, text_value};
use crate::units::Size;

/// Egress. Nothing is reachable unless it is allowed here.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table, `[network]`")]
pub struct Network {
    /// Hosts that may be reached, or requests to them. No port means 80 and 443.
    pub allow: Vec<Entry>,
    /// Hosts or requests that are refused whatever `allow` says. No port means every port.
    pub deny: Vec<Entry>,
    /// What becomes of a connection that no rule allows.
    pub on_deny: OnDeny,
    /// Allowed names that may lead to a private network's addresses, as a company's mirror does.
    pub internal: Vec<Rule>,
    /// Names pinned to an address, which may be a private one.
    pub resolve: Vec<Pin>,
    /// Variables of the caller's that the proxy puts into requests to one host.
    pub secrets: Vec<Secret>,
    /// Where their values come from, in place of the variables.
    pub secret_from: Vec<SecretSource>,
    /// Logins whose real tokens stay outside.
    pub logins: Vec<Login>,
    /// Hosts for which SSH may use the caller's SSH agent.
    pub ssh: Vec<Rule>,
    /// Ports inside that the host's loopback leads to.
    pub publish: Vec<Publish>,
    /// A proxy to go through.
    pub upstream_proxy: Option<UpstreamProxy>,
    /// Hosts to reach without that proxy.
    pub upstream_except: Vec<Rule>,
    /// PEM files of further certificate authorities to trust.
    pub upstream_ca: Vec<PolicyPath>,
    /// How many connections to servers may be open at once.
    pub max_connections: Option<NonZeroU32>,
    /// Tunnels, and HTTP requests that the proxy reads, in any minute.
    pub max_requests_per_minute: Option<NonZeroU32>,
    /// How much the sandbox may send in all.
    pub max_upload: Option<Size>,
}

keywords!(
    /// With `ask`, a connection that no rule allows waits while the user decides.
    OnDeny, "a choice", { Refuse = "refuse", Ask = "ask" }
);

/// `NAME@HOST`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Secret {
    pub name: String,
    pub host: Host,
}

impl FromStr for Secret {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let is_name = |name: &str| {
            !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
        };
        match text.trim().split_once('@').map(|(name, host)| (name, host.parse())) {
            Some((name, Ok(host))) if is_name(name) => Ok(Self { name: name.into(), host }),
            // What follows `=` would be the secret itself.
            _ => Err(InvalidValue::new(
                text.split('=').next().unwrap_or_default(),
                "is not NAME@HOST; name a variable that holds the secret, and one host without a port, as in \
                 `TOKEN@api.example.com`",
            )),
        }
    }
}

impl fmt::Display for Secret {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}@{}", self.name, self.host)
    }
}

text_value!(Secret, "a variable and its host, such as \"TOKEN@api.example.com\"");

/// `[HOSTPORT:]PORT`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Publish {
    pub outside: u16,
    pub inside: u16,
}

impl FromStr for Publish {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let (outside, inside) = text.split_once(':').unwrap_or((text, text));
        match (outside.trim().parse(), inside.trim().parse()) {
            (Ok(outside @ 1..), Ok(inside @ 1..)) => Ok(Self { outside, inside }),
            _ => Err(InvalidValue::new(
                text,
                "is not [HOSTPORT:]PORT; write `8000` or `18000:8000`, with no address",
            )),
        }
    }
}

impl fmt::Display for Publish {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}", self.outside, self.inside)
    }
}

text_value!(Publish, "a port, or \"HOSTPORT:PORT\"", numbers: true, { "type": ["string", "integer"] });

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum UpstreamProxy {
    /// The caller's `https_proxy` and `no_proxy`.
    FromEnvironment,
    /// The credentials are `USER:PASSWORD`, as escaped in the URL.
    At { server: Destination, credentials: Option<String> },
}

impl FromStr for UpstreamProxy {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let text = text.trim();
        if text == "env" {
            return Ok(Self::FromEnvironment);
        }
        let (scheme, rest) = text.split_once("://").unwrap_or(("http", text));
        let (credentials, server) =
            rest.rsplit_once('@').map_or((None, rest), |(first, last)| (Some(first.into()), last));
        match Destination::parse(server.trim_end_matches('/'), 80) {
            Ok(server) if scheme.eq_ignore_ascii_case("http") => Ok(Self::At { server, credentials }),
            _ => Err(InvalidValue::new(
                &format!("{scheme}://{server}"),
                "is not an HTTP proxy; write `http://[USER:PASSWORD@]HOST:PORT`, or `env`",
            )),
        }
    }
}

impl fmt::Display for UpstreamProxy {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::FromEnvironment => formatter.write_str("env"),
            Self::At { server, credentials: Some(credentials) } => {
                write!(formatter, "http://{credentials}@{server}")
            }
            Self::At { server, credentials: None } => write!(formatter, "http://{server}"),
        }
    }
}

text_value!(UpstreamProxy, "a URL in quotes, or \"env\"");
