//! Why egress was refused, and what would permit it.

use std::fmt;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::destination::Destination;
use crate::host::Host;
use crate::text::printable;

/// Why a connection was refused.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Refusal {
    HostNotAllowed,
    PortNotAllowed,
    /// The name resolved only to addresses that are not public, such as this one.
    NotPublic(IpAddr),
    /// The tunnel carried TLS for this other host, or for none that could be read.
    TlsName(Option<Host>),
    /// The tunnel carried something other than TLS, to a port that no rule names.
    NotTls,
    /// The host's traffic must be read, and this was neither HTTP nor TLS that carried it.
    NotHttp,
    /// The client ended the handshake with the proxy's certificate.
    Distrusted,
    /// By this entry of `deny`.
    Denied(String),
    Expired,
    /// No rule allows this method and path.
    Request(String, String),
    /// A request named another host than its tunnel.
    OtherHost,
    /// Servers could read the request's path, method or length in more than one way.
    Ambiguous,
    /// By the cap with this key.
    Capped(String),
}

impl Refusal {
    /// The `reason` in the audit log.
    pub fn code(&self) -> &'static str {
        match self {
            Self::HostNotAllowed => "host-not-allowed",
            Self::PortNotAllowed => "port-not-allowed",
            Self::NotPublic(_) => "address-not-public",
            Self::TlsName(_) => "tls-name-mismatch",
            Self::NotTls => "not-tls",
            Self::NotHttp => "not-http",
            Self::Distrusted => "certificate-not-trusted",
            Self::Denied(_) => "denied-by-rule",
            Self::Expired => "rule-expired",
            Self::Request(..) => "request-not-allowed",
            Self::OtherHost => "host-mismatch",
            Self::Ambiguous => "ambiguous-request",
            Self::Capped(_) => "cap-reached",
        }
    }

    /// The flag that would permit the connection, if one would.
    pub fn remedy(&self, destination: &Destination) -> Option<String> {
        match self {
            // One of the resolver's own, as a SOCKS client sends that looks names up for itself.
            _ if matches!(destination.host, Host::Address(IpAddr::V4(address)) if matches!(address.octets(), [127, 128..=255, ..])) => {
                None
            }
            Self::HostNotAllowed | Self::PortNotAllowed => {
                Some(destination.allow_flag(!destination.is_web()))
            }
            Self::NotPublic(address) => Some(format!("--resolve {}={address}", destination.host)),
            Self::NotTls => Some(destination.allow_flag(true)),
            Self::Request(method, path) => {
                let host =
                    if destination.is_web() { destination.host.to_string() } else { destination.to_string() };
                let rule = printable(format!("{method} {host}{path}").as_bytes(), 400);
                // The path is the sandbox's text, and must not widen the rule or end its quotes.
                (!rule.contains(['\'', '*'])).then(|| format!("--allow '{rule}'"))
            }
            _ => None,
        }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::HostNotAllowed => write!(formatter, "no rule allows this host"),
            Self::PortNotAllowed => write!(formatter, "no rule allows this port"),
            Self::NotPublic(address) => {
                write!(formatter, "it resolves to {address}, which is not a public address")
            }
            Self::TlsName(Some(other)) => {
                write!(formatter, "the tunnel carried TLS for another host, {other}")
            }
            Self::TlsName(None) => write!(formatter, "the tunnel carried TLS that did not name this host"),
            Self::NotTls => write!(formatter, "the tunnel did not carry TLS, and no rule names its port"),
            Self::NotHttp => {
                write!(formatter, "this host or port takes only HTTP, and that was something else")
            }
            Self::Distrusted => write!(
                formatter,
                "the client did not accept the sandbox's own certificate authority, which is in $SSL_CERT_FILE"
            ),
            Self::Denied(entry) => {
                write!(formatter, "the deny rule `{}` covers it", printable(entry.as_bytes(), 400))
            }
            Self::Expired => write!(formatter, "the rule that allowed it has expired or been revoked"),
            Self::Request(method, path) => {
                write!(formatter, "no rule allows {}", printable(format!("{method} {path}").as_bytes(), 200))
            }
            Self::OtherHost => write!(formatter, "a request named another host than its tunnel"),
            Self::Ambiguous => {
                write!(formatter, "a request's path, method or length could be read in two ways")
            }
            Self::Capped(key) => {
                write!(formatter, "the sandbox has reached its {}", printable(key.as_bytes(), 40))
            }
        }
    }
}
