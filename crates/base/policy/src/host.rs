//! Host names and addresses, in the one form in which they are compared.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use idna::AsciiDenyList;
use idna::uts46::{DnsLength, Hyphens, Uts46};

use crate::text::{InvalidValue, text_value};

/// A canonical host: an address, or a lower-case ASCII name with no final dot.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Host {
    Name(String),
    Address(IpAddr),
}

impl FromStr for Host {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let bare = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
        if let Ok(address) = bare.parse::<IpAddr>() {
            return Ok(Self::Address(address.to_canonical()));
        }
        let invalid = || {
            let problem = "is not a host name; use letters, digits, `-` and `.`, as in `api.example.com`";
            InvalidValue::new(text, problem)
        };
        if bare.len() > 1024 {
            return Err(invalid());
        }
        let ascii = Uts46::new()
            .to_ascii(bare.as_bytes(), AsciiDenyList::URL, Hyphens::Allow, DnsLength::VerifyAllowRootDot)
            .map_err(|_| invalid())?;
        let name = ascii.strip_suffix('.').unwrap_or(&ascii);
        if !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte)) {
            return Err(invalid());
        }
        // Resolvers read `127.1`, `0x7f.1` and `2130706433` as addresses.
        let last = name.rsplit('.').next().unwrap_or(name);
        let hexadecimal =
            last.strip_prefix("0x").is_some_and(|rest| rest.bytes().all(|b| b.is_ascii_hexdigit()));
        if hexadecimal || last.bytes().all(|byte| byte.is_ascii_digit()) {
            let problem =
                "is neither a name nor a plain address; write four decimal numbers, as in `192.0.2.1`";
            return Err(InvalidValue::new(text, problem));
        }
        Ok(Self::Name(name.to_owned()))
    }
}

impl fmt::Display for Host {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => formatter.write_str(name),
            Self::Address(IpAddr::V4(address)) => address.fmt(formatter),
            Self::Address(IpAddr::V6(address)) => write!(formatter, "[{address}]"),
        }
    }
}

text_value!(Host, "a host name or address");

/// Splits `HOST[:PORT]`. An IPv6 address needs brackets to take a port.
pub(crate) fn split_port(text: &str) -> Result<(&str, Option<u16>), InvalidValue> {
    match text.rsplit_once(':') {
        Some((host, port)) if host.ends_with(']') || !host.contains(':') => {
            let digits = port.bytes().all(|byte| byte.is_ascii_digit());
            match port.parse() {
                Ok(port @ 1..) if digits => Ok((host, Some(port))),
                _ => Err(InvalidValue::new(
                    text,
                    "has a bad port; write one number from 1 to 65535 after the `:`",
                )),
            }
        }
        _ => Ok((text, None)),
    }
}

/// The name by which a sandbox reaches the host's loopback, since its own `localhost` is private.
pub const LOOPBACK_NAME: &str = "host.cofferdam.internal";

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn canonical(text: &str) -> String {
        text.parse::<Host>().unwrap().to_string()
    }

    #[test]
    fn spellings_of_one_host_agree() {
        for text in ["a.test", "A.TEST", "a.test.", "[a.test]", "ａ.test", "a。test"] {
            assert_eq!(canonical(text), "a.test");
        }
        assert_eq!(canonical("BÜCHER.example"), "xn--bcher-kva.example");
        assert_eq!(canonical("bu\u{308}cher.example"), "xn--bcher-kva.example");
        assert_eq!(canonical("[::FFFF:127.0.0.1]"), "127.0.0.1");
        assert_eq!(canonical("0:0::1"), "[::1]");
    }

    #[test]
    fn hostile_names_are_rejected() {
        let long = format!("{}.test", "a".repeat(64));
        let names = [
            "",
            ".",
            "a..test",
            ".a.test",
            "a.test..",
            "a.test\0.b",
            "a\r\n.test",
            "a\t.test",
            "a\x7f.test",
            "a%2e.test",
            "b@a.test",
            "a.test#b",
            "a.test/b",
            "a.test?b",
            "a\\.test",
            "a b.test",
            "a＠b.test",
            "*.test",
            "$(a).test",
            "127.1",
            "0x7f.1",
            "0x7f000001",
            "2130706433",
            "0177.0.0.1",
            "fe80::1%lo",
            "[[a.test]]",
            &long,
        ];
        for text in names {
            assert!(text.parse::<Host>().is_err(), "{text:?}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_canonical_form_is_stable(text in "[a-cA-Cü0-9xX._\\[\\]:%@-]{0,8}") {
            if let Ok(host) = text.parse::<Host>() {
                prop_assert_eq!(host.to_string().parse(), Ok(host));
            }
        }
    }
}
