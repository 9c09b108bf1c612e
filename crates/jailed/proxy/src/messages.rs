//! What the supervisor and the proxy say to each other.

use std::net::IpAddr;

use cofferdam_policy::{Destination, Host, Network, Refusal, Rule};
use cofferdam_wire::Message;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{Authority, Via};

/// The first message that the proxy receives.
#[derive(Default, Serialize, Deserialize)]
pub struct Configuration {
    #[serde(serialize_with = "as_json", deserialize_with = "from_json")]
    pub network: Network,
    pub allows_public_hosts: bool,
    pub substitutions: Vec<Substitution>,
    pub marks: Vec<Mark>,
    /// Only where some host's requests must be read.
    pub authority: Option<Authority>,
    /// The authorities that vouch for those hosts, in DER.
    pub roots: Vec<Vec<u8>>,
    pub via: Option<Via>,
    pub logins: Vec<LoginPlaceholders>,
    /// Each host for which the SSH agent may sign, with one of its keys as SSH encodes it.
    pub ssh_hosts: Vec<(Host, Vec<u8>)>,
    /// What its user calls the sandbox, if that user can grant it a host.
    pub sandbox: Option<String>,
    /// What earlier proxies of this sandbox have sent.
    pub uploaded: u64,
}

// A policy's values need a format that describes itself.
fn as_json<S: Serializer>(network: &Network, serializer: S) -> Result<S::Ok, S::Error> {
    serde_json::to_string(network).map_err(serde::ser::Error::custom)?.serialize(serializer)
}

fn from_json<'de, D: Deserializer<'de>, T: DeserializeOwned>(deserializer: D) -> Result<T, D::Error> {
    serde_json::from_str(&String::deserialize(deserializer)?).map_err(serde::de::Error::custom)
}

impl Message for Configuration {
    const MAX_BYTES: usize = 16 << 20;
}

#[derive(Serialize, Deserialize)]
pub enum ProxyRequest {
    /// With a connection that the workload made to this destination's address inside.
    Carry(Destination),
    /// With two connections, of which one came to a published port.
    Join,
    /// Decide by these rules from now on, close what they do not allow, and answer [`Event::Updated`].
    Update(#[serde(serialize_with = "as_json", deserialize_with = "from_json")] Box<Network>),
    /// The question about this destination is settled, and the rules say how.
    Answered(Destination),
    /// The secret of this name has a new value.
    Renewed(String, Vec<u8>),
    /// Answers [`Event::Refreshing`] with the login's refresh token, if it has one.
    RefreshToken(Option<String>),
    /// With a connection from inside, and one to the caller's SSH agent.
    Ssh,
    /// Close every connection, report it, and exit.
    Finish,
}

impl Message for ProxyRequest {
    const MAX_BYTES: usize = Configuration::MAX_BYTES;
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Event {
    /// The proxy is about to look up this allowed name.
    LookingUp(Host),
    /// The proxy is about to dial this address, or with none, to have the upstream proxy look the name up.
    Allowed {
        destination: Destination,
        rule: Rule,
        address: Option<IpAddr>,
    },
    Denied {
        destination: Destination,
        refusal: Refusal,
    },
    /// The destination is allowed, but its name did not resolve, nothing answered, or its certificate was bad.
    Unreachable {
        destination: Destination,
        cause: String,
    },
    /// A request named no valid destination.
    Malformed,
    /// The sandbox has sent this much more to the destination.
    Uploaded {
        destination: Destination,
        bytes: u64,
    },
    /// A request is about to go to a host whose requests are read. The path has no query.
    Request {
        destination: Destination,
        method: String,
        path: String,
        secrets: Vec<String>,
    },
    /// The mark with this name was on its way to where it does not belong.
    Leak {
        destination: Destination,
        mark: String,
    },
    Closed {
        destination: Destination,
        sent: u64,
        received: u64,
    },
    Updated,
    /// A connection waits for [`ProxyRequest::Answered`].
    Asking(Destination),
    /// The proxy wants to go to the token endpoint of the login with this index. [`Event::Refreshed`] follows the answer.
    Refreshing(usize),
    Refreshed(Option<Tokens>),
    /// The SSH agent was asked to sign, on a connection that is bound to this host, if to any.
    Signing {
        host: Option<Host>,
        is_allowed: bool,
    },
}

/// What a token endpoint has issued.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tokens {
    /// They are of a login that was made inside, and not of the one that was refreshed.
    pub is_new_login: bool,
    pub access: String,
    pub refresh: Option<String>,
    pub identity: Option<String>,
    pub seconds: Option<u64>,
}

impl std::fmt::Debug for Tokens {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("Tokens")
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct LoginPlaceholders {
    /// That of the substitutions for its access token.
    pub name: String,
    pub endpoint: (Destination, String),
    pub access: String,
    pub refresh: String,
}

impl Message for Event {
    const MAX_BYTES: usize = 64 << 10;
}

/// One with an empty value only says where its placeholder belongs.
#[derive(Clone, Serialize, Deserialize)]
pub struct Substitution {
    pub name: String,
    pub host: Host,
    pub placeholder: String,
    pub value: Vec<u8>,
}

/// Random text, from a placeholder or a decoy, that nothing else would hold.
#[derive(Clone, Serialize, Deserialize)]
pub struct Mark {
    pub name: String,
    pub text: String,
}
