//! The egress decision, which is made from the name alone, before any look-up.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use serde::{Deserialize, Serialize};

use crate::host::{Host, split_port};
use crate::policy::Network;
use crate::rule::{Rule, url_authority};
use crate::text::InvalidValue;

/// The name by which a sandbox reaches the host's loopback, since its own `localhost` is private.
pub const LOOPBACK_NAME: &str = "host.cofferdam.internal";

/// Where a connection is meant to go.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Destination {
    pub host: Host,
    pub port: u16,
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

    fn is_web(&self) -> bool {
        matches!(self.port, 80 | 443)
    }

    /// The hosts whose rules cover this destination.
    fn identities(&self) -> Vec<Host> {
        match &self.host {
            Host::Name(name) if name == LOOPBACK_NAME => {
                vec![Host::Address(Ipv4Addr::LOCALHOST.into()), Host::Address(Ipv6Addr::LOCALHOST.into())]
            }
            host => vec![host.clone()],
        }
    }

    /// The `--allow` flag for this destination, ready for a shell.
    fn allow_flag(&self, name_port: bool) -> String {
        let host = match &self.host {
            Host::Name(name) if name == LOOPBACK_NAME || name == "localhost" => {
                Host::Address(Ipv4Addr::LOCALHOST.into())
            }
            host => host.clone(),
        };
        let rule = Rule { host, subdomains: false, port: name_port.then_some(self.port) }.to_string();
        if rule.starts_with('[') { format!("--allow '{rule}'") } else { format!("--allow {rule}") }
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}", self.host, self.port)
    }
}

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
        }
    }

    /// The flag that would permit the connection, if one would.
    pub fn remedy(&self, destination: &Destination) -> Option<String> {
        match self {
            Self::HostNotAllowed | Self::PortNotAllowed => {
                Some(destination.allow_flag(!destination.is_web()))
            }
            Self::NotPublic(address) => Some(format!("--resolve {}={address}", destination.host)),
            Self::NotTls => Some(destination.allow_flag(true)),
            Self::TlsName(_) => None,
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
        }
    }
}

/// Leave to connect.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Permit {
    pub rule: Rule,
    pub route: Route,
}

impl Permit {
    /// Whether the tunnel may carry any protocol, and not only TLS.
    pub fn allows_raw_tcp(&self) -> bool {
        self.rule.port.is_some()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Route {
    /// The policy itself names the address.
    Fixed(IpAddr),
    /// Look this name up, and dial only public addresses.
    LookUp(String),
}

/// A policy's network rules, indexed so that a decision takes the same time however many there are.
pub struct Egress {
    rules: HashSet<Rule>,
    patterns: HashSet<(Host, bool)>,
    pins: HashMap<String, IpAddr>,
}

impl Egress {
    pub fn new(network: &Network) -> Self {
        Self {
            rules: network.allow.iter().cloned().collect(),
            patterns: network.allow.iter().map(|rule| (rule.host.clone(), rule.subdomains)).collect(),
            pins: network.resolve.iter().map(|pin| (pin.name.clone(), pin.address)).collect(),
        }
    }

    pub fn decide(&self, destination: &Destination) -> Result<Permit, Refusal> {
        let hosts = destination.identities();
        let mut patterns: Vec<_> = hosts.iter().map(|host| (host.clone(), false)).collect();
        if let [Host::Name(name)] = hosts.as_slice() {
            patterns
                .extend(name.match_indices('.').map(|(dot, _)| (Host::Name(name[dot + 1..].into()), true)));
        }
        patterns.retain(|pattern| self.patterns.contains(pattern));
        if patterns.is_empty() {
            return Err(Refusal::HostNotAllowed);
        }
        let ports = std::iter::once(Some(destination.port)).chain(destination.is_web().then_some(None));
        let rule = ports
            .flat_map(|port| {
                patterns.iter().cloned().map(move |(host, subdomains)| Rule { host, subdomains, port })
            })
            .find(|rule| self.rules.contains(rule))
            .ok_or(Refusal::PortNotAllowed)?;
        let route = match (&rule.host, &destination.host) {
            (Host::Address(address), _) | (_, Host::Address(address)) => Route::Fixed(*address),
            (_, Host::Name(name)) => self
                .pins
                .get(name)
                .map_or_else(|| Route::LookUp(name.clone()), |address| Route::Fixed(*address)),
        };
        Ok(Permit { rule, route })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn decide(allow: &[&str], resolve: &[&str], target: &str) -> Result<Permit, Refusal> {
        let network = Network {
            allow: allow.iter().map(|rule| rule.parse().unwrap()).collect(),
            resolve: resolve.iter().map(|pin| pin.parse().unwrap()).collect(),
        };
        Egress::new(&network).decide(&Destination::parse(target, 443).unwrap())
    }

    #[test]
    fn a_rule_without_a_port_covers_the_web_only() {
        assert!(decide(&["a.test"], &[], "a.test:80").is_ok());
        assert!(!decide(&["a.test"], &[], "a.test:443").unwrap().allows_raw_tcp());
        assert!(decide(&["a.test", "*.test:443"], &[], "a.test:443").unwrap().allows_raw_tcp());
        assert_eq!(decide(&["a.test"], &[], "a.test:22"), Err(Refusal::PortNotAllowed));
        assert_eq!(decide(&["a.test:22"], &[], "a.test:443"), Err(Refusal::PortNotAllowed));
    }

    #[test]
    fn a_wildcard_covers_subdomains_only() {
        assert!(decide(&["*.a.test"], &[], "x.y.a.test").is_ok());
        for target in ["a.test", "evil-a.test", "a.test.evil.test", "x.a.test.evil"] {
            assert_eq!(decide(&["*.a.test"], &[], target), Err(Refusal::HostNotAllowed), "{target}");
        }
    }

    #[test]
    fn a_pin_chooses_the_address_and_allows_nothing() {
        let pins = ["a.test=10.0.0.1", "a.test=10.0.0.2"];
        assert_eq!(decide(&[], &pins, "a.test"), Err(Refusal::HostNotAllowed));
        assert_eq!(decide(&["a.test"], &pins, "10.0.0.2"), Err(Refusal::HostNotAllowed));
        assert_eq!(decide(&["a.test"], &pins, "a.test").unwrap().route, Route::Fixed([10, 0, 0, 2].into()));
        assert_eq!(decide(&["*.test"], &pins, "b.test").unwrap().route, Route::LookUp("b.test".into()));
    }

    #[test]
    fn the_loopback_name_needs_a_rule_for_the_address() {
        let target = format!("{LOOPBACK_NAME}:5432");
        assert_eq!(
            decide(&["127.0.0.1:5432"], &[], &target).unwrap().route,
            Route::Fixed([127, 0, 0, 1].into())
        );
        assert_eq!(decide(&["*.internal:5432"], &[], &target), Err(Refusal::HostNotAllowed));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn matches_label_by_label(domain in "[ab]{1,2}(\\.[ab]{1,2})?", name in "[ab]{1,2}(\\.[ab]{1,2}){0,2}") {
            let (labels, suffix): (Vec<_>, Vec<_>) = (name.split('.').collect(), domain.split('.').collect());
            let beneath = labels.len() > suffix.len() && labels.ends_with(&suffix);
            prop_assert_eq!(decide(&[&format!("*.{domain}")], &[], &name).is_ok(), beneath);
            prop_assert_eq!(decide(&[&domain], &[], &name).is_ok(), name == domain);
        }

        #[test]
        fn the_suggested_flag_permits_the_connection(
            host in "[a-z]{1,5}\\.test|10\\.0\\.0\\.[1-9]|\\[::1\\]|host\\.cofferdam\\.internal",
            port in prop_oneof![Just(80u16), Just(443), 1..u16::MAX],
        ) {
            let target = format!("{host}:{port}");
            let refusal = decide(&[], &[], &target).unwrap_err();
            let flag = refusal.remedy(&Destination::parse(&target, 0).unwrap()).unwrap();
            let rule = flag.strip_prefix("--allow ").unwrap().trim_matches('\'');
            prop_assert!(decide(&[rule], &[], &target).is_ok());
        }
    }
}
