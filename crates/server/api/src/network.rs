//! What a request asks of its network, which can only narrow the operator's rules.

use std::time::UNIX_EPOCH;

use cofferdam_policy::{Entry, Network, Rule};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::reply::{Answer, Refusal};

const EVERYTHING: [&str; 2] = ["0.0.0.0/0", "::/0"];
const MAX_RULES: usize = 100;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NetworkRequest {
    pub allow_out: Option<Vec<String>>,
    pub deny_out: Option<Vec<String>>,
    pub allow_public_traffic: Option<bool>,
    #[serde(rename = "allow_internet_access")]
    pub allow_internet_access: Option<bool>,
    /// The `Host` that a port inside sees, where `${PORT}` stands for its number.
    pub mask_request_host: Option<String>,
}

/// The hosts in a list, and whether it has all of them.
fn read(list: Option<&Vec<String>>) -> Answer<(Vec<Rule>, bool)> {
    let (all, hosts): (Vec<_>, Vec<_>) =
        list.into_iter().flatten().partition(|text| EVERYTHING.contains(&text.as_str()));
    if hosts.len() + all.len() > MAX_RULES {
        return Err(Refusal::bad(format!("a list of hosts may have {MAX_RULES} at most")));
    }
    let parse = |text: &String| {
        text.strip_suffix("/32")
            .unwrap_or(text)
            .parse()
            .map_err(|fault| Refusal::bad(format!("{fault}; of ranges, only 0.0.0.0/0 is supported")))
    };
    Ok((hosts.into_iter().map(parse).collect::<Answer<_>>()?, !all.is_empty()))
}

impl NetworkRequest {
    /// Refuses a setting in E2B's JSON that Cofferdam would otherwise ignore.
    pub fn check_known(settings: &Value) -> Answer<()> {
        let (known, empty) = (json!(Self::default()), [json!(null), json!(""), json!([]), json!({})]);
        let mut all = settings.as_object().into_iter().flatten();
        match all.find(|(name, value)| known.get(name).is_none() && !empty.contains(value)) {
            Some((name, _)) => Err(Refusal::bad(format!(
                "Cofferdam does not support the network setting `{}`",
                cofferdam_policy::printable(name.as_bytes(), 40)
            ))),
            None => Ok(()),
        }
    }

    /// As E2B shows it, with only what is set.
    pub fn describe(&self) -> Value {
        let mut settings = json!(self);
        if let Some(settings) = settings.as_object_mut() {
            settings.retain(|_, value| !value.is_null());
        }
        settings
    }

    pub fn masked_host(&self, port: u16) -> Option<String> {
        let mask = self.mask_request_host.as_ref().filter(|mask| !mask.is_empty())?;
        Some(mask.replace("${PORT}", &port.to_string()))
    }

    pub fn narrow(&self, ceiling: &Network) -> Answer<Network> {
        let is_host = |host: String| {
            host.len() <= 261
                && host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-:[]".contains(&byte))
        };
        if !self.masked_host(u16::MAX).is_none_or(is_host) {
            return Err(Refusal::bad("maskRequestHost is a host's name, perhaps with a port or ${PORT}"));
        }
        let ((wanted, wants_all), (denied, denies_all)) =
            (read(self.allow_out.as_ref())?, read(self.deny_out.as_ref())?);
        let mut network = ceiling.clone();
        network.deny.extend(denied.into_iter().map(|hosts| Entry { hosts, requests: None, expires: None }));
        if self.allow_internet_access == Some(false) || denies_all && !wants_all {
            let kept = |entry: &Entry| {
                wanted
                    .iter()
                    .filter_map(|hosts| Some(Entry { hosts: entry.hosts.among(hosts)?, ..entry.clone() }))
                    .collect::<Vec<_>>()
            };
            // Rules about requests go on restricting their hosts when they have expired, so none is dropped.
            let spent = ceiling
                .allow
                .iter()
                .filter(|entry| entry.requests.is_some())
                .map(|entry| Entry { expires: Some(UNIX_EPOCH), ..entry.clone() });
            network.allow = ceiling.allow.iter().flat_map(kept).chain(spent).collect();
        }
        Ok(network)
    }
}

#[cfg(test)]
mod tests {
    use cofferdam_policy::{Destination, Egress};
    use serde_json::json;

    use super::*;

    #[test]
    fn no_wish_reaches_past_the_ceiling() {
        let entries = |texts: &[&str]| texts.iter().map(|text| text.parse().unwrap()).collect();
        let ceiling = Network {
            allow: entries(&["a.test", "*.b.test", "c.test:22", "GET x.b.test/open"]),
            deny: entries(&["no.b.test"]),
            ..Network::default()
        };
        let open = |asked: Value| {
            let rules = Egress::new(
                &serde_json::from_value::<NetworkRequest>(asked).unwrap().narrow(&ceiling).unwrap(),
            );
            let passes = |to: &Destination| {
                rules.decide(to).is_ok() && rules.decide_request(to, "GET", "/other").is_ok()
            };
            let all = [
                "a.test",
                "a.test:22",
                "b.test",
                "w.b.test",
                "x.b.test",
                "no.b.test",
                "c.test",
                "c.test:22",
                "d.test",
            ];
            all.into_iter()
                .filter(|text| passes(&Destination::parse(text, 443).unwrap()))
                .collect::<Vec<_>>()
                .join(" ")
        };
        let (whole, nothing) = ("a.test w.b.test c.test:22", json!(["0.0.0.0/0"]));
        assert_eq!(
            open(json!({ "allow_internet_access": true, "allowOut": ["0.0.0.0/0", "d.test"] })),
            whole
        );
        assert_eq!(open(json!({ "denyOut": nothing, "allowOut": ["*.test", "a.test:22"] })), whole);
        assert_eq!(
            open(
                json!({ "denyOut": nothing, "allowOut": ["w.b.test", "x.b.test", "no.b.test", "b.test", "d.test"] })
            ),
            "w.b.test"
        );
        assert_eq!(open(json!({ "denyOut": ["a.test"] })), "w.b.test c.test:22");
        assert_eq!(open(json!({ "allow_internet_access": false })), "");
        for unknown in [json!({ "denyOut": ["10.0.0.0/8"] }), json!({ "egressProxy": { "address": "x" } })] {
            let narrowed = NetworkRequest::check_known(&unknown)
                .and_then(|()| serde_json::from_value::<NetworkRequest>(unknown).unwrap().narrow(&ceiling));
            assert!(narrowed.is_err());
        }
    }
}
