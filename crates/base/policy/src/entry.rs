//! An entry of `allow` or `deny`: `[METHODS ]HOST[:PORT][/PATH][ until TIME]`.

use std::fmt;
use std::str::FromStr;
use std::time::{Duration, SystemTime};

use serde::de::{Error, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use toml::value::{Datetime, Offset};

use crate::path::PathPattern;
use crate::rule::Rule;
use crate::text::InvalidValue;

const METHODS: [&str; 8] = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "*"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub hosts: Rule,
    /// If given, the entry is about these requests, and not about whole connections.
    pub requests: Option<Requests>,
    pub expires: Option<SystemTime>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Requests {
    /// In upper case. `*` is any.
    pub(crate) methods: Vec<String>,
    pub(crate) path: PathPattern,
}

impl Requests {
    pub(crate) fn has_method(&self, method: &str) -> bool {
        self.methods.iter().any(|listed| listed == "*" || listed == method)
    }
}

impl Entry {
    pub fn is_live(&self, now: SystemTime) -> bool {
        self.expires.is_none_or(|expiry| now < expiry)
    }
}

/// A date alone is its first moment, and a time without an offset is in UTC.
fn parse_time(text: &str) -> Result<SystemTime, InvalidValue> {
    let parse = || {
        let Datetime { date, time, offset } = text.trim().parse().ok()?;
        let (hour, minute, second) =
            time.map_or((0, 0, 0), |time| (time.hour, time.minute, time.second.unwrap_or(0)));
        let utc = humantime::parse_rfc3339(&format!("{}T{hour:02}:{minute:02}:{second:02}Z", date?)).ok()?;
        let minutes = if let Some(Offset::Custom { minutes }) = offset { minutes } else { 0 };
        let shift = Duration::from_mins(minutes.unsigned_abs().into());
        let time = if minutes > 0 { utc - shift } else { utc + shift };
        // Only these can be written again.
        time.duration_since(SystemTime::UNIX_EPOCH)
            .ok()
            .filter(|since| since.as_secs() < 253_402_300_800)
            .map(|_| time)
    };
    parse().ok_or_else(|| {
        InvalidValue::new(text, "is not a time; write one such as `2030-01-31` or `2030-01-31T18:00:00Z`")
    })
}

/// The advice for a URL keeps its path, since a rule without one covers more.
fn parse_hosts(text: &str, methods: &str) -> Result<Rule, InvalidValue> {
    text.parse().map_err(|fault| {
        let rest = text.split_once("://").map_or(text, |(_, rest)| rest).split(['?', '#']).next().unwrap_or_default();
        let path = rest.split_once('/').map(|(_, path)| path.trim_end_matches(['/', '*'])).filter(|path| !path.is_empty());
        match crate::rule::url_authority(text.trim()).and_then(|authority| authority.parse::<Rule>().ok()).zip(path) {
            Some((hosts, path)) => {
                let path = crate::printable(path.as_bytes(), 80);
                InvalidValue::new(text, format!("is a URL; write `{hosts}` for the whole host, or `{methods} {hosts}/{path}/**` for requests"))
            }
            None => fault,
        }
    })
}

impl FromStr for Entry {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let (rule, expires) =
            text.trim().split_once(" until ").map_or((text, None), |(rule, time)| (rule, Some(time)));
        let expires = expires.map(parse_time).transpose()?;
        let (methods, target) = rule.trim().rsplit_once(' ').unwrap_or_default();
        let words = methods.split([',', ' ']).filter(|word| !word.is_empty());
        // An unusual method must be in upper case, to tell it from a second host.
        let method = |word: &str| {
            let upper = word.to_ascii_uppercase();
            (METHODS.contains(&upper.as_str()) || word.bytes().all(|byte| byte.is_ascii_uppercase()))
                .then_some(upper)
        };
        let Some(methods) =
            words.map(method).collect::<Option<Vec<_>>>().filter(|methods| !methods.is_empty())
        else {
            return Ok(Self { hosts: parse_hosts(rule, "GET")?, requests: None, expires });
        };
        let near = |method: &String| {
            METHODS.into_iter().find(|known| *known != "*" && strsim::osa_distance(known, method) <= 1)
        };
        if let Some(near) = methods.iter().filter(|method| !METHODS.contains(&method.as_str())).find_map(near)
        {
            return Err(InvalidValue::new(text, format!("has an unknown method; did you mean `{near}`?")));
        }
        let start = target.find('/').filter(|_| !target.contains("://"));
        let (hosts, path) = start.map_or((target, "/**"), |start| target.split_at(start));
        let problem = "has a bad path; write one without a query, with `**` only at its end, as in `GET example.com/v1/**`";
        let path = PathPattern::parse(path).ok_or_else(|| InvalidValue::new(text, problem))?;
        Ok(Self {
            hosts: parse_hosts(hosts, &methods.join(","))?,
            requests: Some(Requests { methods, path }),
            expires,
        })
    }
}

impl fmt::Display for Entry {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.requests {
            Some(Requests { methods, path }) => {
                write!(formatter, "{} {}{path}", methods.join(","), self.hosts)?
            }
            None => self.hosts.fmt(formatter)?,
        }
        self.expires
            .map_or(Ok(()), |time| write!(formatter, " until {}", humantime::format_rfc3339_seconds(time)))
    }
}

impl Serialize for Entry {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

const EXPECTING: &str =
    "a host in quotes, such as \"api.example.com\", or `{ host = \"...\", expires = 2030-01-31 }`";

impl<'de> Deserialize<'de> for Entry {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(EntryVisitor)
    }
}

struct EntryVisitor;

impl<'de> Visitor<'de> for EntryVisitor {
    type Value = Entry;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(EXPECTING)
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Entry, E> {
        text.parse().map_err(E::custom)
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Entry, A::Error> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Table {
            #[serde(alias = "rule")]
            host: Entry,
            expires: Option<toml::Value>,
        }
        let Table { host, expires } = Table::deserialize(serde::de::value::MapAccessDeserializer::new(map))?;
        let text = expires.map(|time| time.as_str().map_or_else(|| time.to_string(), String::from));
        let expires = text.as_deref().map(parse_time).transpose().map_err(A::Error::custom)?;
        Ok(Entry { expires: expires.into_iter().chain(host.expires).min(), ..host })
    }
}

impl schemars::JsonSchema for Entry {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Entry".into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        let text = schemars::json_schema!({ "type": "string" });
        schemars::json_schema!({
            "description": EXPECTING,
            "type": ["string", "object"],
            "properties": { "host": text, "rule": text, "expires": text },
            "additionalProperties": false,
        })
    }
}

#[cfg(test)]
mod tests {
    use crate::Policy;

    fn read(entry: &str) -> Result<String, String> {
        let policy = Policy::parse(format!("version = 1\nnetwork.allow = [{entry}]").as_bytes());
        policy.map(|policy| policy.network.allow[0].to_string()).map_err(|fault| fault.to_string())
    }

    #[test]
    fn entries_print_canonically() {
        for (text, expected) in [
            ("'get, head A.test:8443/v1//%61/**'", "GET,HEAD a.test:8443/v1/a/**"),
            ("'* *.a.test'", "* *.a.test/**"),
            ("{ host = 'a.test', expires = 2030-01-31 }", "a.test until 2030-01-31T00:00:00Z"),
            (
                "{ rule = 'PUT a.test/x', expires = '2030-01-31T02:00:00+02:00' }",
                "PUT a.test/x until 2030-01-31T00:00:00Z",
            ),
        ] {
            assert_eq!(read(text).as_deref(), Ok(expected));
            assert_eq!(read(&format!("'{expected}'")).as_deref(), Ok(expected));
        }
    }

    #[test]
    fn mistakes_say_what_to_write() {
        for (text, advice) in [
            ("'a.test b.test'", "several hosts"),
            ("'PUT https://a.test/x/**'", "`PUT a.test/x/**`"),
            ("'GTE a.test'", "did you mean `GET`"),
            ("'GET a.test/**/x'", "bad path"),
            ("'GET a.test/x?y'", "bad path"),
            ("'DELTE a.test'", "did you mean `DELETE`"),
            ("{ host = 'a.test', expires = 'soon' }", "is not a time"),
            ("{ host = 'a.test', expires = 12:00:00 }", "is not a time"),
            ("{ host = 'a.test', expire = 2030-01-31 }", "did you mean `expires`"),
        ] {
            assert!(read(text).unwrap_err().contains(advice), "{text}: {:?}", read(text));
        }
    }
}
