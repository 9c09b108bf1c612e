//! The values of `--allow` and `--resolve`.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use crate::host::{Host, LOOPBACK_NAME, split_port};
use crate::text::{InvalidValue, text_value};

/// `HOST[:PORT]` or `*.DOMAIN[:PORT]`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Rule {
    pub(crate) host: Host,
    /// Covers the names beneath `host`, and not `host` itself.
    pub(crate) subdomains: bool,
    /// `None` covers 80 and 443.
    pub(crate) port: Option<u16>,
}

impl Rule {
    /// What is left of this rule among the hosts of `other`, whose port does not count.
    pub fn among(&self, other: &Self) -> Option<Self> {
        let covers = |wide: &Self, narrow: &Self| {
            (wide.host == narrow.host && wide.subdomains == narrow.subdomains)
                || wide.subdomains && wide.covers_host(&narrow.host)
        };
        match (covers(other, self), covers(self, other)) {
            (true, _) => Some(self.clone()),
            (_, true) => Some(Self { port: self.port, ..other.clone() }),
            _ => None,
        }
    }

    /// The address that it names, unless it has a name.
    pub fn address(&self) -> Option<IpAddr> {
        if let Host::Address(address) = self.host { Some(address) } else { None }
    }

    /// The one host that it names, and its port if it has one.
    pub(crate) fn exact(&self) -> Option<(&Host, Option<u16>)> {
        (!self.subdomains).then_some((&self.host, self.port))
    }

    /// Whatever the port.
    pub fn covers_host(&self, host: &Host) -> bool {
        match (&self.host, host) {
            (Host::Name(domain), Host::Name(name)) if self.subdomains => {
                name.strip_suffix(domain).is_some_and(|rest| rest.ends_with('.'))
            }
            (own, host) => own == host,
        }
    }
}

impl FromStr for Rule {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let text = text.trim();
        let invalid = |problem: &str| Err(InvalidValue::new(text, problem));
        if let Some(authority) = url_authority(text) {
            let example = authority.parse::<Self>().map_or("example.com".into(), |rule| rule.to_string());
            return invalid(&format!(
                "is a URL, but a rule is a host with an optional port; write `{example}`"
            ));
        }
        if text.contains('/') {
            return invalid("is a range, but a rule is one host; list each address");
        }
        if text.contains([',', ' ']) {
            return invalid("is several hosts; give each as a rule of its own");
        }
        let (pattern, port) = split_port(text)?;
        let domain = pattern.strip_prefix("*.");
        let name = domain.unwrap_or(pattern);
        if name.contains('*') {
            return invalid(
                "has a misplaced `*`; it may only stand first, before a domain, as in `*.example.com`",
            );
        }
        match name.parse()? {
            Host::Name(name) if name == "localhost" || name == LOOPBACK_NAME => {
                let port = port.map_or("PORT".into(), |port| port.to_string());
                invalid(&format!(
                    "is not a rule; to reach this machine, allow `127.0.0.1:{port}` and connect to \
                     {LOOPBACK_NAME}:{port} from inside"
                ))
            }
            Host::Address(_) if domain.is_some() => invalid("puts `*.` before an address; remove it"),
            Host::Address(address) if address.is_unspecified() || address.is_multicast() => {
                invalid("is not the address of one host; write the address that the server has")
            }
            host => Ok(Self { host, subdomains: domain.is_some(), port }),
        }
    }
}

/// The `HOST[:PORT]` in `text`, if `text` is a URL with or without its scheme.
pub(crate) fn url_authority(text: &str) -> Option<&str> {
    let rest = text.split_once("://").map(|(_, rest)| rest);
    let (authority, path) = rest.unwrap_or(text).split_once(['/', '?']).unzip();
    let authority = authority.or(rest)?;
    let is_range = rest.is_none() && authority.parse::<IpAddr>().is_ok() && path?.parse::<u8>().is_ok();
    authority.rsplit('@').next().filter(|_| !is_range)
}

impl fmt::Display for Rule {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}{}", if self.subdomains { "*." } else { "" }, self.host)?;
        self.port.map_or(Ok(()), |port| write!(formatter, ":{port}"))
    }
}

text_value!(Rule, "a host in quotes, such as \"api.example.com\" or \"*.example.org:8443\"");

/// `NAME=ADDRESS`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pin {
    pub(crate) name: String,
    pub(crate) address: IpAddr,
}

impl FromStr for Pin {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let parts = text.split_once('=').map(|(name, address)| (name.trim().parse(), address.trim().parse()));
        match parts {
            Some((Ok(Host::Name(name)), Ok(Host::Address(address)))) => Ok(Self { name, address }),
            _ if text.contains("://") => Err(InvalidValue::new(
                text,
                "holds a URL; write NAME=ADDRESS, as in `db.example.com=192.0.2.1`",
            )),
            _ => Err(InvalidValue::new(
                text,
                "is not NAME=ADDRESS; write one such as `db.example.com=192.0.2.1`",
            )),
        }
    }
}

impl fmt::Display for Pin {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}={}", self.name, self.address)
    }
}

text_value!(Pin, "a name and its address, such as \"db.example.com=192.0.2.1\"");

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rules_print_canonically() {
        let cases = [
            (" API.Example.com. ", "api.example.com"),
            ("*.Bücher.example:8443", "*.xn--bcher-kva.example:8443"),
            ("::1", "[::1]"),
            ("[::1]:5432", "[::1]:5432"),
        ];
        for (text, expected) in cases {
            assert_eq!(text.parse::<Rule>().unwrap().to_string(), expected);
        }
    }

    #[test]
    fn mistakes_say_what_to_write() {
        let cases = [
            ("https://u:p@API.example.com:8443/v1?x", "is a URL"),
            ("https://u:p@API.example.com:8443/v1?x", "write `api.example.com:8443`"),
            ("example.com/simple", "write `example.com`"),
            ("https://example.com", "write `example.com`"),
            ("10.0.0.0/8", "is a range"),
            ("a.test,b.test", "several hosts"),
            ("*", "misplaced `*`"),
            ("*a.test", "misplaced `*`"),
            ("*.127.0.0.1", "before an address"),
            ("a.test:0", "bad port"),
            ("a.test:+80", "bad port"),
            ("a.test:65536", "bad port"),
            ("localhost:5432", "allow `127.0.0.1:5432`"),
            ("0.0.0.0:80", "one host"),
        ];
        for (text, expected) in cases {
            let message = text.parse::<Rule>().unwrap_err().to_string();
            assert!(message.contains(expected), "{text}: {message}");
        }
    }

    #[test]
    fn pins() {
        assert_eq!("A.test = [::1]".parse::<Pin>().unwrap().to_string(), "a.test=::1");
        for text in
            ["a.test", "a.test=b.test", "127.0.0.1=127.0.0.2", "*.a.test=127.0.0.1", "a.test=127.0.0.1:80"]
        {
            assert!(text.parse::<Pin>().is_err(), "{text}");
        }
    }
}
