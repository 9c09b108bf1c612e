//! Where a connection is meant to go.

use std::fmt;
use std::net::{Ipv4Addr, Ipv6Addr};

use serde::{Deserialize, Serialize};

use crate::host::{Host, LOOPBACK_NAME, split_port};
use crate::rule::{Rule, url_authority};
use crate::text::InvalidValue;

/// Where a connection is meant to go.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Destination {
    pub host: Host,
    pub port: u16,
}

impl Rule {
    /// The one host and port that it names, with `port` where it has none.
    pub fn destination(&self, port: u16) -> Option<Destination> {
        self.exact().map(|(host, own)| Destination { host: host.clone(), port: own.unwrap_or(port) })
    }
}

impl Destination {
    /// Parses `HOST[:PORT]`.
    pub fn parse(authority: &str, default_port: u16) -> Result<Self, InvalidValue> {
        let (host, port) = split_port(authority)?;
        Ok(Self { host: host.parse()?, port: port.unwrap_or(default_port) })
    }

    /// Parses `HOST[:PORT]` or a URL, as a person would type it.
    pub fn parse_leniently(text: &str) -> Result<Self, InvalidValue> {
        Self::parse(url_authority(text).unwrap_or(text), if text.starts_with("http://") { 80 } else { 443 })
    }

    pub(crate) fn is_web(&self) -> bool {
        matches!(self.port, 80 | 443)
    }

    /// The hosts whose rules cover this destination.
    pub(crate) fn identities(&self) -> Vec<Host> {
        match &self.host {
            Host::Name(name) if name == LOOPBACK_NAME => {
                vec![Host::Address(Ipv4Addr::LOCALHOST.into()), Host::Address(Ipv6Addr::LOCALHOST.into())]
            }
            host => vec![host.clone()],
        }
    }

    /// The narrowest rule that covers this destination.
    pub fn rule(&self) -> Rule {
        self.rule_with(!self.is_web())
    }

    fn rule_with(&self, name_port: bool) -> Rule {
        let host = match &self.host {
            Host::Name(name) if name == LOOPBACK_NAME || name == "localhost" => {
                Host::Address(Ipv4Addr::LOCALHOST.into())
            }
            host => host.clone(),
        };
        Rule { host, subdomains: false, port: name_port.then_some(self.port) }
    }

    /// The `--allow` flag for this destination, ready for a shell.
    pub(crate) fn allow_flag(&self, name_port: bool) -> String {
        let rule = self.rule_with(name_port).to_string();
        if rule.starts_with('[') { format!("--allow '{rule}'") } else { format!("--allow {rule}") }
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}", self.host, self.port)
    }
}

impl Rule {
    /// A destination that this covers.
    pub fn example(&self) -> Destination {
        let host = match &self.host {
            Host::Name(domain) if self.subdomains => Host::Name(format!("any.{domain}")),
            host => host.clone(),
        };
        Destination { host, port: self.port.unwrap_or(443) }
    }

    /// The same, on each port that it covers.
    pub fn examples(&self) -> Vec<Destination> {
        let plain = self.port.is_none().then(|| Destination { port: 80, ..self.example() });
        [self.example()].into_iter().chain(plain).collect()
    }
}
