//! Egress that is opened for a time, and closed, while the sandbox runs.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use cofferdam_events::Event as LogEvent;
use cofferdam_policy::{Egress, Entry, Network, Rule};
use cofferdam_wire::{Failure, Result, Step};

use super::Warden;

const MAX_GRANTS: usize = 256;

impl Warden {
    pub(super) fn grant(&mut self, rule: &str, time: Duration) -> Result<Vec<String>> {
        let hosts: Rule = rule.parse().step("grant it")?;
        let step = format_args!("grant {hosts}");
        self.supervisor.journal.egress_stop().map_or(Ok(()), Err).step(step)?;
        let end = SystemTime::now()
            .checked_add(time)
            .map_or(self.claim.record.expires, |end| end.min(self.claim.record.expires));
        // A rule's end is a whole second.
        let seconds = end.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos().div_ceil(1_000_000_000);
        let end = UNIX_EPOCH + Duration::from_secs(seconds.try_into().step(step)?);
        let mut grants: Vec<_> = self.grants.iter().filter(|grant| grant.hosts != hosts).cloned().collect();
        grants.push(Entry { hosts: hosts.clone(), requests: None, expires: Some(end) });
        if grants.len() > MAX_GRANTS {
            return Err(Failure::new(step, format_args!("there are {MAX_GRANTS} grants already"))
                .remedy("revoke some"));
        }
        let (rules, opened) = (Egress::new(&self.network(&grants)), hosts.examples());
        rules.decide(&hosts.example()).step(step)?;
        if opened.iter().all(|destination| rules.has_only_expired_requests(destination)) {
            return Err(Failure::new(
                step,
                "its rules about requests have ended, and a grant cannot widen those",
            )
            .remedy("start a new sandbox with the rules that it needs"));
        }
        let until = humantime::format_rfc3339_seconds(end).to_string();
        self.supervisor
            .journal
            .record_order(LogEvent::EgressGrant { rule: hosts.clone(), until: until.clone() })?;
        self.grants = grants;
        self.supervisor.journal.let_through.retain(|destination, _| destination.rule() != hosts);
        let extent = if opened.iter().any(|destination| rules.narrows(destination)) {
            ", for the requests that its rules allow"
        } else {
            ""
        };
        self.update().map(|()| vec![format!("{hosts} is open until {until}{extent}")])
    }

    /// It takes back a grant, or an entry of the policy's.
    pub(super) fn revoke(&mut self, rule: &str) -> Result<Vec<String>> {
        let hosts: Rule = rule.parse().step("revoke it")?;
        let mut listed = self.network(&self.grants).allow;
        listed.retain(|entry| entry.is_live(SystemTime::now()));
        if listed.iter().all(|entry| entry.hosts != hosts) {
            let names: Vec<_> = listed.iter().take(10).map(|entry| entry.hosts.to_string()).collect();
            let remedy = if names.is_empty() {
                "nothing is open".into()
            } else {
                format!("name one of {}", names.join(", "))
            };
            return Err(Failure::new(format_args!("revoke {hosts}"), "no grant or rule is written that way")
                .remedy(remedy));
        }
        self.grants.retain(|grant| grant.hosts != hosts);
        // Rules about requests stay, expired. Without them, another rule for the host would allow every request.
        let own = &mut self.claim.record.policy.network.allow;
        own.retain(|entry| entry.hosts != hosts || entry.requests.is_some());
        own.iter_mut()
            .filter(|entry| entry.hosts == hosts)
            .for_each(|entry| entry.expires = Some(UNIX_EPOCH));
        self.supervisor.journal.record(LogEvent::EgressRevoke { rule: hosts.clone() });
        self.enforce_less()?;
        let (rules, example) = (Egress::new(&self.network(&self.grants)), hosts.example());
        let other = rules.decide(&example).ok().filter(|_| !rules.has_request_rules(&example));
        Ok(other
            .map(|permit| format!("{hosts} is still open, by the rule {}", permit.rule))
            .into_iter()
            .collect())
    }

    /// Replaces the policy's `allow` and `deny`, and ends every grant.
    pub(super) fn set_lists(&mut self, lists: &str) -> Result<()> {
        let network = &mut self.claim.record.policy.network;
        (network.allow, network.deny) = serde_json::from_str(lists).step("read the rules")?;
        self.supervisor
            .journal
            .record(LogEvent::EgressRules { allow: network.allow.clone(), deny: network.deny.clone() });
        self.grants.clear();
        self.enforce_less()
    }

    fn enforce_less(&mut self) -> Result<()> {
        // A frozen proxy would pass on what it holds as it woke.
        if self.supervisor.progress.is_frozen {
            self.supervisor.stop_proxy();
        }
        self.update()?;
        // So that no fork or later start has the old rules.
        self.claim.folder.write(&self.claim.record, true)
    }

    /// The proxy has closed their connections by its own clock.
    pub(super) fn expire_grants(&mut self) -> Result<()> {
        let now = SystemTime::now();
        let expired: Vec<_> = self.grants.extract_if(.., |grant| !grant.is_live(now)).collect();
        expired.iter().for_each(|grant| {
            self.supervisor.journal.record(LogEvent::EgressExpire { rule: grant.hosts.clone() })
        });
        if expired.is_empty() { Ok(()) } else { self.update() }
    }

    pub(super) fn end_grant(&mut self, rule: &Rule) -> Result<()> {
        self.grants
            .iter_mut()
            .filter(|grant| grant.hosts == *rule)
            .for_each(|grant| grant.expires = Some(UNIX_EPOCH));
        self.expire_grants()
    }

    fn network(&self, grants: &[Entry]) -> Network {
        let network = &self.claim.record.policy.network;
        Network { allow: [&network.allow, grants].concat(), ..network.clone() }
    }

    /// A proxy that may still follow the old rules ends the sandbox.
    pub(super) fn update(&mut self) -> Result<()> {
        let (network, supervisor) = (self.network(&self.grants), &mut self.supervisor);
        let updated = supervisor
            .egress
            .as_mut()
            .map_or(Ok(()), |egress| egress.allow(network, |event| supervisor.journal.egress(event)));
        updated.inspect_err(|failure| supervisor.journal.fail(failure.clone()))
    }
}
