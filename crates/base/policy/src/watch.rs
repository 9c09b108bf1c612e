//! The rules that turn a sandbox's events into alerts. `docs/alerts.md` lists the built-in ones.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::host::Host;
use crate::text::{InvalidValue, closest, keywords, text_value};
use crate::units::{Size, Timeout};

/// These two bound the memory that rules take, and the alerts in a log.
const MAX_RULES: usize = 50;
const MAX_COUNT: u32 = 1000;

const LIMITS: [&str; 5] = ["memory", "cpus", "pids", "disk", "timeout"];

keywords!(
    /// What an alert does. `rollback` returns to the last snapshot, or else kills. `kill` also discards the changes
    /// that have not reached the host.
    Action, "an action", { Log = "log", Freeze = "freeze", Rollback = "rollback", Kill = "kill" }
);

keywords!(
    Severity, "a severity", { Low = "low", Medium = "medium", High = "high", Critical = "critical" }
);

keywords!(
    /// A sort of event. `syscall` stands for every refused call but a `probe`.
    Trigger, "an event", {
        Syscall = "syscall", RawSocket = "raw-socket", Mount = "mount", Namespace = "namespace", Trace = "trace",
        Privilege = "privilege", Admin = "admin", Probe = "probe", Decoy = "decoy", Leak = "leak", File = "file",
        Denial = "egress-deny", Upload = "upload", Limit = "limit", MalformedRequest = "malformed-request",
        MalformedChannel = "malformed-channel"
    }
);

impl Trigger {
    pub fn is_about_calls(self) -> bool {
        use Trigger::{Admin, Mount, Namespace, Privilege, Probe, RawSocket, Syscall, Trace};
        matches!(self, Syscall | RawSocket | Mount | Namespace | Trace | Privilege | Admin | Probe)
    }
}

/// Alerts, and what they do.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table, `[watch]`")]
pub struct Watch {
    /// What a high-severity alert does. A critical one always kills.
    pub on_alert: Action,
    /// Plant false credentials, and record who opens them.
    pub decoys: bool,
    /// Where to post each alert, as JSON.
    pub webhook: Option<Webhook>,
    /// More rules, and changes to the built-in ones, by name.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub rules: BTreeMap<String, RuleSettings>,
}

impl Default for Watch {
    fn default() -> Self {
        Self { on_alert: Action::Log, decoys: true, webhook: None, rules: BTreeMap::new() }
    }
}

/// A rule. Under a built-in rule's name, it changes only the keys that it gives.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table, `[watch.rules.NAME]`")]
pub struct RuleSettings {
    /// False turns the rule off. Its events are still logged.
    pub enabled: Option<bool>,
    /// The sort of event.
    pub on: Option<Trigger>,
    /// Only events about these system calls, hosts, paths or limits.
    pub only: Option<Vec<String>>,
    /// How many events make an alert.
    pub count: Option<u32>,
    /// Count only events about different things.
    pub distinct: Option<bool>,
    /// For `upload`, how much makes an alert.
    pub bytes: Option<Size>,
    /// The window in which events add up.
    pub within: Option<Timeout>,
    pub severity: Option<Severity>,
    /// By default, `on_alert` for a high-severity rule and `log` for a lesser one.
    pub action: Option<Action>,
}

/// A rule as it is applied.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AlertRule {
    pub name: String,
    pub on: Trigger,
    pub only: Vec<String>,
    /// Events, or for an upload, bytes.
    pub threshold: u64,
    pub distinct: bool,
    pub within: Duration,
    pub severity: Severity,
    pub action: Action,
}

fn built_in() -> [(&'static str, RuleSettings); 14] {
    use Severity::{High, Low, Medium};
    let single =
        |on, severity| RuleSettings { on: Some(on), severity: Some(severity), ..RuleSettings::default() };
    let burst = |on, severity, count| RuleSettings { count: Some(count), ..single(on, severity) };
    let volume = RuleSettings {
        bytes: Some(Size(512 << 20)),
        within: Some(Timeout(Duration::from_mins(10))),
        ..single(Trigger::Upload, Medium)
    };
    [
        ("raw-socket", single(Trigger::RawSocket, High)),
        ("mount", single(Trigger::Mount, High)),
        ("decoy", single(Trigger::Decoy, High)),
        ("leak", single(Trigger::Leak, High)),
        ("admin", single(Trigger::Admin, High)),
        ("malformed-channel", single(Trigger::MalformedChannel, High)),
        ("namespace", single(Trigger::Namespace, Medium)),
        ("trace", single(Trigger::Trace, Medium)),
        ("sweep", RuleSettings { distinct: Some(true), ..burst(Trigger::Denial, Medium, 10) }),
        ("upload", volume),
        ("repeated-syscalls", burst(Trigger::Syscall, Medium, 20)),
        ("repeated-denials", burst(Trigger::Denial, Low, 20)),
        ("repeated-file-denials", burst(Trigger::File, Low, 20)),
        ("malformed-requests", burst(Trigger::MalformedRequest, Low, 5)),
    ]
}

impl Watch {
    /// The built-in rules as changed, and then the policy's own. An error comes with its rule's name.
    pub fn effective_rules(&self) -> Result<Vec<AlertRule>, (String, InvalidValue)> {
        let (built_in, unchanged) = (built_in(), RuleSettings::default());
        let is_own = |name: &&String| built_in.iter().all(|(known, _)| known != name);
        let own = self.rules.keys().filter(is_own).map(|name| (name.as_str(), &unchanged));
        let mut rules = Vec::new();
        for (index, (name, base)) in built_in.iter().map(|(name, base)| (*name, base)).chain(own).enumerate()
        {
            let given = self.rules.get(name).unwrap_or(&unchanged);
            let rule = match self.settle(name, given, base) {
                Ok(_) if index == built_in.len() + MAX_RULES => {
                    Err(format!("is over the limit of {MAX_RULES} rules"))
                }
                rule => rule,
            };
            let rule = rule.map_err(|problem| (name.to_owned(), InvalidValue::new(name, problem)))?;
            rules.extend((given.enabled != Some(false)).then_some(rule));
        }
        Ok(rules)
    }

    fn settle(&self, name: &str, given: &RuleSettings, base: &RuleSettings) -> Result<AlertRule, String> {
        if name == "escape" {
            return Err("cannot be changed; give a rule of your own another name".into());
        }
        let Some(on) = given.on.or(base.on) else {
            return Err(match closest(name, built_in().map(|(name, _)| name)) {
                Some(near) => format!("is not a built-in rule; did you mean `{near}`? A new rule needs `on`"),
                None => "is a new rule, so it needs an event, such as `on = \"egress-deny\"`".into(),
            });
        };
        let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
        let (count, bytes) = (given.count.or(base.count), given.bytes.or(base.bytes));
        let distinct = given.distinct.or(base.distinct).unwrap_or(false);
        let severity = given.severity.or(base.severity).unwrap_or(Severity::Medium);
        let problem = match on {
            _ if !is_plain || !(1..=40).contains(&name.len()) => {
                "is not a rule's name; use up to 40 letters, digits, `-` and `_`"
            }
            Trigger::Upload if bytes.is_none() || count.is_some() || distinct => {
                "is about uploads; give it `bytes`, and neither `count` nor `distinct`"
            }
            _ if on != Trigger::Upload && bytes.is_some() => {
                "is not about uploads; replace `bytes` with `count`"
            }
            _ if count.is_some_and(|count| !(1..=MAX_COUNT).contains(&count)) => {
                "needs a `count` from 1 to 1000"
            }
            _ if given.only.as_ref().is_some_and(Vec::is_empty) => {
                "would match nothing; remove its empty `only`"
            }
            _ if severity == Severity::Critical
                && given.action.is_some_and(|action| action != Action::Kill) =>
            {
                "is critical, and so always kills; remove its `action`, or lower its severity"
            }
            _ => "",
        };
        if !problem.is_empty() {
            return Err(problem.into());
        }
        let usual = match severity {
            Severity::Critical => Action::Kill,
            Severity::High => self.on_alert,
            Severity::Medium | Severity::Low => Action::Log,
        };
        let subject = |text: &String| match on {
            Trigger::Denial | Trigger::Upload | Trigger::Leak => text
                .parse::<Host>()
                .map(|host| host.to_string())
                .map_err(|fault| format!("takes hosts without ports or wildcards in `only`: {fault}")),
            Trigger::Limit if !LIMITS.contains(&text.trim()) => {
                Err(format!("takes only these in `only`: {}", LIMITS.join(", ")))
            }
            _ => Ok(text.trim().to_owned()),
        };
        Ok(AlertRule {
            name: name.into(),
            on,
            only: given.only.iter().flatten().map(subject).collect::<Result<_, _>>()?,
            threshold: bytes.map_or(count.unwrap_or(1).into(), Size::bytes),
            distinct,
            within: given.within.or(base.within).map_or(Duration::from_secs(10), Timeout::duration),
            severity,
            action: given.action.unwrap_or(usual),
        })
    }
}

/// An HTTPS URL, or an HTTP one on loopback.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Webhook {
    url: String,
    host: Host,
}

impl Webhook {
    pub fn is_local(&self) -> bool {
        match &self.host {
            Host::Name(name) => name == "localhost",
            Host::Address(address) => address.is_loopback(),
        }
    }

    /// The rest of the URL is often a secret.
    pub fn host(&self) -> &Host {
        &self.host
    }
}

impl FromStr for Webhook {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let url = text.trim();
        let parse = || {
            let (scheme, rest) = url.split_once("://")?;
            let host = crate::Destination::parse(rest.split(['/', '?', '#']).next()?, 443).ok()?.host;
            let webhook = Self { url: url.into(), host };
            let is_private = scheme == "https" || scheme == "http" && webhook.is_local();
            (is_private && url.bytes().all(|byte| byte.is_ascii_graphic())).then_some(webhook)
        };
        let problem = "does not start a webhook; write an `https://` URL, or an `http://` one on loopback";
        parse().ok_or_else(|| InvalidValue::new(url.split(':').next().unwrap_or_default(), problem))
    }
}

impl fmt::Display for Webhook {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.url)
    }
}

text_value!(Webhook, "a URL in quotes");

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Policy;

    fn parse(watch: &str) -> Result<Policy, String> {
        Policy::parse(format!("version = 1\n[watch]\n{watch}").as_bytes()).map_err(|fault| fault.to_string())
    }

    #[test]
    fn a_policy_changes_built_in_rules_and_adds_its_own() {
        let text = "on_alert = 'freeze'\nrules.mount.enabled = false\nrules.sweep.severity = 'high'
            rules.mine = { on = 'egress-deny', only = ['A.Test.'], count = 3, severity = 'critical' }";
        let policy = parse(text).unwrap();
        let rules = policy.watch.effective_rules().unwrap();
        let find =
            |name| rules.iter().find(|rule| rule.name == name).map(|rule| (rule.threshold, rule.action));
        assert_eq!(find("mount"), None);
        assert_eq!(find("decoy"), Some((1, Action::Freeze)));
        assert_eq!(find("trace"), Some((1, Action::Log)));
        assert_eq!(find("sweep"), Some((10, Action::Freeze)));
        assert_eq!(find("mine"), Some((3, Action::Kill)));
        assert_eq!(rules.last().unwrap().only, ["a.test"]);
        assert_eq!(Policy::parse(policy.to_toml().unwrap().as_bytes()), Ok(policy));
    }

    #[test]
    fn a_faulty_rule_is_refused_at_its_line() {
        for (text, advice) in [
            ("[watch.rules.decoys]\naction = 'kill'", "did you mean `decoy`"),
            ("rules.escape = { on = 'mount', enabled = false }", "cannot be changed"),
            ("rules.upload.count = 3", "give it `bytes`"),
            ("rules.sweep.count = 0", "from 1 to 1000"),
            ("rules.sweep.only = ['*.a.test']", "without ports or wildcards"),
            ("rules.mount = { severity = 'critical', action = 'log' }", "always kills"),
            ("rules.x = { on = 'limit', only = ['ram'] }", "memory, cpus"),
            ("rules.x.on = 'raw_sockets'", "did you mean `raw-socket`"),
            ("webhook = 'http://example.com/hook'", "not start a webhook"),
            ("webhook = 'http://localhost@example.com/'", "not start a webhook"),
        ] {
            let fault = parse(text).unwrap_err();
            assert!(fault.starts_with("3:") && fault.contains(advice), "{text}: {fault}");
        }
        assert!(parse("webhook = 'http://127.0.0.1:9/hook'").is_ok());
    }
}
