//! The egress decision, which is made from the name alone, before any look-up.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::SystemTime;

use crate::destination::Destination;
use crate::entry::Entry;
use crate::host::Host;
use crate::network::Network;
use crate::path::RequestPath;
use crate::refusal::Refusal;
use crate::rule::Rule;

/// Leave to connect.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Permit {
    pub rule: Rule,
    pub route: Route,
    /// The host has a secret or rules about requests, so the proxy must read each request.
    pub inspects: bool,
}

impl Permit {
    /// Whether the tunnel may carry any protocol, and not only TLS.
    pub fn allows_raw_tcp(&self) -> bool {
        self.rule.port.is_some() && !self.inspects
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Route {
    /// The policy itself names the address.
    Fixed(IpAddr),
    /// Look this name up, and dial only public addresses.
    LookUp(String),
}

type Index = HashMap<(Host, bool), Vec<Entry>>;

/// While learning, a name that is looked up may be connected to on these.
const WELL_KNOWN_PORTS: [u16; 22] = [
    21, 22, 25, 80, 389, 443, 465, 587, 636, 873, 993, 1433, 3306, 4222, 5432, 5671, 5672, 6379, 8443, 9092,
    9418, 27017,
];

/// A policy's network rules, indexed by host.
pub struct Egress {
    allow: Index,
    deny: Index,
    pins: HashMap<String, IpAddr>,
    with_secrets: Vec<Host>,
    internal: Vec<Rule>,
    allows_public_hosts: bool,
}

fn index(entries: &[Entry]) -> Index {
    let mut index = Index::new();
    for entry in entries {
        index.entry((entry.hosts.host.clone(), entry.hosts.subdomains)).or_default().push(entry.clone());
    }
    index
}

/// The entries about this host, on any port, the most specific first.
fn about<'a>(
    index: &'a Index,
    destination: &Destination,
) -> impl Iterator<Item = &'a Entry> + Clone + use<'a> {
    let hosts = destination.identities();
    let mut patterns: Vec<_> = hosts.iter().map(|host| (host.clone(), false)).collect();
    if let [Host::Name(name)] = hosts.as_slice() {
        patterns.extend(name.match_indices('.').map(|(dot, _)| (Host::Name(name[dot + 1..].into()), true)));
    }
    patterns.into_iter().filter_map(|pattern| index.get(&pattern)).flatten()
}

impl Egress {
    pub fn new(network: &Network) -> Self {
        Self {
            allow: index(&network.allow),
            deny: index(&network.deny),
            pins: network.resolve.iter().map(|pin| (pin.name.clone(), pin.address)).collect(),
            with_secrets: network.secrets.iter().map(|secret| secret.host.clone()).collect(),
            internal: network.internal.clone(),
            allows_public_hosts: false,
        }
    }

    /// While learning, every name and every public address that is not denied is allowed too.
    #[must_use]
    pub fn open_to_public_hosts(self, allows_public_hosts: bool) -> Self {
        Self { allows_public_hosts, ..self }
    }

    fn allows(&self, destination: &Destination) -> impl Iterator<Item = &Entry> + Clone {
        let (port, is_web) = (destination.port, destination.is_web());
        about(&self.allow, destination)
            .filter(move |entry| entry.hosts.port.map_or(is_web, |named| named == port))
    }

    fn denies(&self, destination: &Destination) -> impl Iterator<Item = &Entry> {
        let (port, now) = (destination.port, SystemTime::now());
        about(&self.deny, destination)
            .filter(move |entry| entry.is_live(now) && entry.hosts.port.is_none_or(|named| named == port))
    }

    /// Refuses what `deny` covers whole. An address that a name has resolved to is checked too.
    pub fn check_denied(&self, destination: &Destination) -> Result<(), Refusal> {
        let entry = self.denies(destination).find(|entry| entry.requests.is_none());
        entry.map_or(Ok(()), |entry| Err(Refusal::Denied(entry.to_string())))
    }

    /// Whether an allowed name may lead to this address without being pinned to it.
    pub fn may_resolve(&self, host: &Host, address: IpAddr) -> bool {
        crate::is_public(address)
            || crate::is_internal(address) && self.internal.iter().any(|rule| rule.covers_host(host))
    }

    /// Whether only a rule is missing. What is denied or private is never a question for the user.
    pub fn may_ask(&self, destination: &Destination) -> bool {
        let address = match &destination.host {
            Host::Name(name) => self.pins.get(name).copied(),
            Host::Address(address) => Some(*address),
        };
        let is_denied = |address| {
            self.check_denied(&Destination { host: Host::Address(address), port: destination.port }).is_err()
        };
        matches!(
            self.decide(destination),
            Err(Refusal::HostNotAllowed | Refusal::PortNotAllowed | Refusal::Expired)
        ) && destination.rule().address().is_none_or(crate::is_public)
            && !address.is_some_and(is_denied)
    }

    /// The ports that a refused name gets, so that a connection to one can become a question.
    pub fn ports_to_ask_about(&self, host: &Host) -> Vec<u16> {
        WELL_KNOWN_PORTS
            .into_iter()
            .filter(|port| self.may_ask(&Destination { host: host.clone(), port: *port }))
            .collect()
    }

    pub fn has_request_rules(&self, destination: &Destination) -> bool {
        about(&self.allow, destination)
            .chain(about(&self.deny, destination))
            .any(|entry| entry.requests.is_some())
    }

    /// Whether any request to that very port could be refused.
    pub fn narrows(&self, destination: &Destination) -> bool {
        self.allows(destination).chain(self.denies(destination)).any(|entry| entry.requests.is_some())
    }

    /// Whether it has rules that allow only some requests, all of which have expired. No request then passes.
    pub fn has_only_expired_requests(&self, destination: &Destination) -> bool {
        let rules = self.allows(destination).filter(|entry| entry.requests.is_some());
        rules.map(|entry| entry.is_live(SystemTime::now())).max() == Some(false)
    }

    pub fn decide(&self, destination: &Destination) -> Result<Permit, Refusal> {
        self.check_denied(destination)?;
        let (now, mut covering) = (SystemTime::now(), self.allows(destination));
        let best = covering
            .clone()
            .filter(|entry| entry.is_live(now))
            .min_by_key(|entry| entry.hosts.port.is_none());
        let is_outside =
            |rule: &Rule| !matches!(rule.host, Host::Address(address) if !crate::is_public(address));
        let rule = match best {
            Some(entry) => entry.hosts.clone(),
            None if covering.next().is_some() => return Err(Refusal::Expired),
            None if self.allows_public_hosts && is_outside(&destination.rule()) => destination.rule(),
            None if about(&self.allow, destination).next().is_some() => return Err(Refusal::PortNotAllowed),
            None => return Err(Refusal::HostNotAllowed),
        };
        let route = match (&rule.host, &destination.host) {
            (Host::Address(address), _) | (_, Host::Address(address)) => Route::Fixed(*address),
            (_, Host::Name(name)) => self
                .pins
                .get(name)
                .map_or_else(|| Route::LookUp(name.clone()), |address| Route::Fixed(*address)),
        };
        if let Route::Fixed(address) = route {
            self.check_denied(&Destination { host: Host::Address(address), port: destination.port })?;
        }
        let inspects = self.has_request_rules(destination) || self.with_secrets.contains(&destination.host);
        Ok(Permit { rule, route, inspects })
    }

    /// For a destination that [`Self::decide`] permits. Returns the path to send, which is the one that was judged.
    pub fn decide_request(
        &self,
        destination: &Destination,
        method: &str,
        path: &str,
    ) -> Result<String, Refusal> {
        if !self.has_request_rules(destination) {
            return Ok(path.into());
        }
        let (path, now) = (RequestPath::normalise(path).ok_or(Refusal::Ambiguous)?, SystemTime::now());
        let upper = method.to_ascii_uppercase();
        let forbids = |entry: &&Entry| {
            entry.requests.iter().any(|rule| rule.has_method(&upper) && rule.path.may_match(&path))
        };
        if let Some(entry) = self.denies(destination).find(forbids) {
            return Err(Refusal::Denied(entry.to_string()));
        }
        // A host's rules about requests hold even where a plain entry covers it too, and even once expired.
        let mut rules =
            self.allows(destination).filter_map(|entry| Some((entry, entry.requests.as_ref()?))).peekable();
        let is_free = rules.peek().is_none();
        let matching = rules.filter(|(_, rule)| rule.has_method(method) && rule.path.surely_matches(&path));
        match matching.map(|(entry, _)| entry.is_live(now)).max() {
            Some(false) => Err(Refusal::Expired),
            None if !is_free => Err(Refusal::Request(
                method.chars().take(20).collect(),
                path.to_string().chars().take(300).collect(),
            )),
            _ => Ok(path.to_string()),
        }
    }

    /// The ports on which a host may be reached, if any.
    pub fn ports(&self, host: &Host) -> Result<Vec<u16>, Refusal> {
        let at = |port| Destination { host: host.clone(), port };
        let named = about(&self.allow, &at(0)).filter_map(|entry| entry.hosts.port);
        let mut ports: Vec<_> = named
            .chain([443, 80])
            .chain(WELL_KNOWN_PORTS.into_iter().filter(|_| self.allows_public_hosts))
            .collect();
        let refusal = self.decide(&at(ports[0])).err();
        ports.sort_unstable();
        ports.dedup();
        ports.retain(|port| self.decide(&at(*port)).is_ok());
        refusal.filter(|_| ports.is_empty()).map_or(Ok(ports), Err)
    }

    /// When the next of the rules that allow this destination expires.
    pub fn next_expiry(&self, destination: &Destination) -> Option<SystemTime> {
        let now = SystemTime::now();
        self.allows(destination).filter_map(|entry| entry.expires).filter(|expiry| *expiry > now).min()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::host::LOOPBACK_NAME;

    fn decide(allow: &[&str], resolve: &[&str], target: &str) -> Result<Permit, Refusal> {
        let network = Network {
            allow: allow.iter().map(|rule| rule.parse().unwrap()).collect(),
            resolve: resolve.iter().map(|pin| pin.parse().unwrap()).collect(),
            ..Network::default()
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

    fn egress(network: &str) -> Egress {
        Egress::new(
            &crate::Policy::parse(format!("version = 1\n[network]\n{network}").as_bytes()).unwrap().network,
        )
    }

    fn at(target: &str) -> Destination {
        Destination::parse(target, 443).unwrap()
    }

    #[test]
    fn requests_are_held_to_their_rules() {
        let egress = egress(
            "allow = ['*.test', 'a.test:22', 'GET a.test/v1/**', 'b.test:22']
            deny = ['* a.test/v1/admin/**', 'DELETE b.test']
            secrets = ['TOKEN@c.test']",
        );
        let ask = |target, method, path| {
            egress.decide_request(&at(target), method, path).map_err(|refusal| refusal.code())
        };
        assert_eq!(ask("a.test", "GET", "/v1/x/../%79"), Ok("/v1/y".into()));
        assert_eq!(ask("a.test", "POST", "/v1/x"), Err("request-not-allowed"));
        assert_eq!(ask("a.test", "GET", "/v1/../v2"), Err("request-not-allowed"));
        assert_eq!(ask("a.test", "GET", "/v1/ADMIN/x"), Err("denied-by-rule"));
        assert_eq!(ask("a.test", "GET", "/v1/..;/v2"), Err("ambiguous-request"));
        assert_eq!(ask("b.test", "delete", "/"), Err("denied-by-rule"));
        assert_eq!(ask("b.test", "PUT", "/x"), Ok("/x".into()));
        assert_eq!(ask("c.test", "PUT", "//signed/../as-it-is"), Ok("//signed/../as-it-is".into()));
        for target in ["a.test:22", "b.test:22", "c.test"] {
            assert!(
                egress.decide(&at(target)).is_ok_and(|permit| permit.inspects && !permit.allows_raw_tcp())
            );
        }
        assert!(!egress.decide(&at("d.test")).unwrap().inspects);
    }

    #[test]
    fn an_expired_rule_allows_nothing_and_opens_nothing() {
        let egress = egress(
            "allow = ['a.test until 2020-01-01', 'b.test', 'GET b.test/x until 2020-01-01', 'c.test until 2999-01-01']",
        );
        assert_eq!(egress.decide(&at("a.test")), Err(Refusal::Expired));
        assert_eq!(egress.ports(&at("a.test").host), Err(Refusal::Expired));
        assert_eq!(egress.decide_request(&at("b.test"), "GET", "/x"), Err(Refusal::Expired));
        assert!(egress.decide_request(&at("b.test"), "GET", "/y").is_err());
        assert!(egress.decide(&at("c.test")).is_ok() && egress.next_expiry(&at("c.test")).is_some());
    }

    #[test]
    fn learning_opens_only_what_is_public_and_not_denied() {
        let egress = egress("deny = ['b.test']").open_to_public_hosts(true);
        assert_eq!(egress.decide(&at("a.test:22")).unwrap().route, Route::LookUp("a.test".into()));
        for target in ["b.test", "10.0.0.1", "127.0.0.1:5432", "[::ffff:169.254.169.254]", LOOPBACK_NAME] {
            assert!(egress.decide(&at(target)).is_err(), "{target}");
        }
    }

    #[test]
    fn nothing_denied_or_private_is_asked_about() {
        let egress =
            egress("allow = ['a.test']\ndeny = ['b.test', '10.0.0.9']\nresolve = ['c.test=10.0.0.9']");
        for target in ["a.test:22", "d.test", "1.1.1.1"] {
            assert!(egress.may_ask(&at(target)), "{target}");
        }
        for target in [
            "a.test",
            "b.test",
            "c.test",
            "10.0.0.1",
            "127.0.0.1:80",
            "localhost",
            "[fe80::1]",
            LOOPBACK_NAME,
        ] {
            assert!(!egress.may_ask(&at(target)), "{target}");
        }
    }

    #[test]
    fn an_internal_name_leads_to_a_private_network_and_no_further() {
        let egress = egress("internal = ['a.test']");
        let leads = |name, address: &str| egress.may_resolve(&at(name).host, address.parse().unwrap());
        assert!(leads("a.test", "10.0.0.1") && leads("a.test", "fd12::1") && !leads("b.test", "10.0.0.1"));
        for address in
            ["127.0.0.1", "169.254.169.254", "100.100.100.200", "fd00:ec2::254", "::1", "::ffff:10.0.0.1"]
        {
            assert!(!leads("a.test", address), "{address}");
        }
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
        fn a_deny_beats_any_allow(
            allow in prop::collection::vec("(\\*\\.)?[ab](\\.[ab])?(:22|:443)?", 1..4),
            deny in "(\\*\\.)?[ab](\\.[ab])?",
            name in "[ab](\\.[ab]){0,2}",
        ) {
            let is_denied = decide(&[&deny], &[], &name).is_ok();
            let (open, closed) = (egress(&format!("allow = {allow:?}")), egress(&format!("allow = {allow:?}\ndeny = [{deny:?}]")));
            for port in [22, 443] {
                let target = at(&format!("{name}:{port}"));
                prop_assert_eq!(closed.decide(&target).is_ok(), open.decide(&target).is_ok() && !is_denied);
                prop_assert_eq!(closed.ports(&target.host).is_ok_and(|ports| ports.contains(&port)), closed.decide(&target).is_ok());
            }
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
