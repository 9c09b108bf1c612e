//! The fleet, as its Nodes and Leases show it.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use cofferdam_api::{BASE, OTHER_NAMES_OF_BASE, Tally, Usage, lock};
use cofferdam_wire::Result;
use kube::api::DynamicObject;
use kube::runtime::watcher::Config;

use super::cluster::{Cluster, Kind};
use super::objects::{LEASE, Machine, Report, lease_time, tag_of};

/// After it, a node that has failed is tried again.
const NODE_RETRY_DELAY: Duration = Duration::from_secs(10);

#[derive(Clone, Default)]
pub(super) struct Entry {
    name: String,
    machine: Option<Machine>,
    report: Option<Report>,
    renewal: String,
    /// At first sight, the Lease of a dead node looks like any other.
    pub was_renewed: bool,
    /// By the fleet's clock.
    expires: Duration,
    /// By tenant, those that are later than the report.
    tallies: BTreeMap<String, Tally>,
    /// Of all tenants.
    pub used: Usage,
    /// The sandboxes that this gateway is starting there.
    pub pending: u64,
    pub failed: Option<Instant>,
}

impl Entry {
    pub fn usage(&self, tenant: &str) -> Usage {
        let reported = || self.report.as_ref()?.usage.get(tenant).copied();
        self.tallies.get(tenant).map(|tally| tally.usage).or_else(reported).unwrap_or_default()
    }

    pub fn take_tally(&mut self, tenant: &str, tally: Tally) {
        let known = self.tallies.get(tenant).map(|known| known.sequence);
        if known
            .or(self.report.as_ref().map(|report| report.sequence))
            .is_some_and(|known| known < tally.sequence)
        {
            self.used = self.used - self.usage(tenant) + tally.usage;
            self.tallies.insert(tenant.into(), tally);
        }
    }

    fn take_report(&mut self, report: Option<Report>) {
        let sequence = |report: &Option<Report>| report.as_ref().map(|report| report.sequence);
        // It falls only if the node has started afresh, with its clock set back.
        let (is_afresh, now) = (sequence(&report) < sequence(&self.report), sequence(&report));
        let tallies = std::mem::take(&mut self.tallies).into_iter().filter(|_| now.is_some() && !is_afresh);
        self.used = report.iter().flat_map(|report| report.usage.values().copied()).sum();
        self.report = report;
        tallies.for_each(|(tenant, tally)| self.take_tally(&tenant, tally));
    }
}

/// One that has both a Node and a report.
#[derive(Clone, Copy)]
pub(super) struct Node<'a> {
    pub tag: &'a str,
    pub name: &'a str,
    pub machine: &'a Machine,
    pub report: &'a Report,
    pub entry: &'a Entry,
    /// Its Lease has run out.
    pub is_silent: bool,
}

impl Node<'_> {
    pub fn is_tainted(&self) -> bool {
        self.report.tainted || self.machine.is_tainted()
    }

    pub fn has_failed(&self) -> bool {
        self.entry.failed.is_some_and(|time| time.elapsed() < NODE_RETRY_DELAY)
    }

    /// Nothing is sent there. Silence alone is not enough, since it may only have lost Kubernetes.
    pub fn is_gone(&self) -> bool {
        self.is_tainted() || self.is_silent && self.has_failed()
    }

    /// As [`Self::is_gone`], without the tries now and then. What it had counts against no quota.
    pub fn is_lost(&self) -> bool {
        self.is_tainted() || self.is_silent && self.entry.failed.is_some()
    }

    pub fn has_template(&self, template: &str) -> bool {
        let has = |name: &str| self.report.templates.contains(name);
        has(template.strip_suffix(":latest").unwrap_or(template))
            || OTHER_NAMES_OF_BASE.contains(&template) && has(BASE)
    }

    pub fn is_serving(&self) -> bool {
        self.report.accepting && !self.machine.is_closed() && !self.is_silent && !self.is_tainted()
    }
}

#[derive(Clone, Default)]
pub(super) struct View {
    /// By tag.
    entries: BTreeMap<String, Entry>,
    /// It runs only while Leases are being renewed, so an outage of Kubernetes expires none, and no host's own clock
    /// matters.
    clock: Duration,
    last_renewal: Option<Instant>,
}

impl View {
    pub async fn follow(cluster: &Cluster) -> Result<Arc<Mutex<Self>>> {
        let view = Arc::new(Mutex::new(Self::default()));
        let (machines, leases) = (Arc::clone(&view), Arc::clone(&view));
        let set_machine =
            move |name: &str, node: Option<&_>| lock(&machines).set_machine(name, node.map(Machine::of));
        cluster.follow(Kind::Node, Config::default(), set_machine).await?;
        let set_lease =
            move |name: &str, lease: Option<&_>| lock(&leases).set_lease(name, lease, Instant::now());
        cluster.follow(Kind::Lease, Config::default(), set_lease).await.map(|()| view)
    }

    fn change(&mut self, name: &str, change: impl FnOnce(&mut Entry)) {
        let tag = tag_of(name);
        let entry = self
            .entries
            .entry(tag.clone())
            .or_insert_with(|| Entry { name: name.into(), ..Entry::default() });
        if entry.name != name {
            return cofferdam_api::log::error(format_args!(
                "the nodes {name} and {} have one tag; rename one",
                entry.name
            ));
        }
        change(entry);
        if entry.machine.is_none() && entry.report.is_none() {
            self.entries.remove(&tag);
        }
    }

    pub fn set_machine(&mut self, name: &str, machine: Option<Machine>) {
        self.change(name, |entry| entry.machine = machine);
    }

    pub fn without_machines(&self) -> Self {
        let mut copy = self.clone();
        copy.entries.values_mut().for_each(|entry| entry.machine = None);
        copy
    }

    /// The controller's Lease drives the clock too, for when every node is dead.
    pub fn set_lease(&mut self, name: &str, lease: Option<&DynamicObject>, now: Instant) {
        let time = lease.map(lease_time).unwrap_or_default();
        self.clock +=
            self.last_renewal.replace(now).map_or(Duration::ZERO, |last| (now - last).min(time / 3));
        let (Some(node), expires) = (name.strip_prefix(LEASE), self.clock + time) else { return };
        self.change(node, |entry| {
            entry.take_report(lease.and_then(Report::of));
            let renewal = lease.map(|lease| lease.data["spec"]["renewTime"].to_string()).unwrap_or_default();
            if renewal != entry.renewal {
                entry.was_renewed = !entry.renewal.is_empty();
                (entry.renewal, entry.expires) = (renewal, expires);
            }
        });
    }

    fn complete<'a>(&self, (tag, entry): (&'a String, &'a Entry)) -> Option<Node<'a>> {
        let (machine, report) = entry.machine.as_ref().zip(entry.report.as_ref())?;
        Some(Node { tag, name: &entry.name, machine, report, entry, is_silent: self.clock > entry.expires })
    }

    pub fn nodes(&self) -> impl Iterator<Item = Node<'_>> {
        self.entries.iter().filter_map(|pair| self.complete(pair))
    }

    pub fn node(&self, tag: &str) -> Option<Node<'_>> {
        self.complete(self.entries.get_key_value(tag)?)
    }

    pub fn update(&mut self, tag: &str, change: impl FnOnce(&mut Entry)) {
        self.entries.get_mut(tag).map(change);
    }

    /// With a report or without.
    pub fn machines(&self) -> impl Iterator<Item = (&str, &Machine)> {
        self.entries.values().filter_map(|entry| Some((entry.name.as_str(), entry.machine.as_ref()?)))
    }
}

#[cfg(test)]
pub(super) mod tests {
    use serde_json::{Value, json};

    use super::super::objects::REPORT;
    use super::*;

    /// A healthy node's, but for `more`.
    pub fn lease(renewal: u32, more: Value) -> DynamicObject {
        let room = json!({ "sandboxes": 10, "memory": 1u64 << 40, "disk": 1u64 << 40 });
        let mut report = json!({
            "version": 1, "sequence": 1, "port": 1, "isolation": "container", "templates": ["base"], "capacity": room,
            "largest": room, "usage": {}, "tainted": false, "accepting": true, "drained": false, "hasStore": true, "images": [],
            "host": { "verdict": "fixed", "awaitsReboot": false, "bootID": "first", "bootTime": 0 },
        });
        for (name, value) in more.as_object().unwrap() {
            *report.pointer_mut(&format!("/{name}")).unwrap() = value.clone();
        }
        let metadata = json!({ "annotations": { REPORT: report.to_string() } });
        let spec = json!({ "leaseDurationSeconds": 20, "renewTime": renewal });
        serde_json::from_value(json!({ "metadata": metadata, "spec": spec })).unwrap()
    }

    pub fn fleet(nodes: Vec<(&str, Machine, Value)>) -> View {
        let mut view = View::default();
        for (name, machine, more) in nodes {
            view.set_machine(name, Some(Machine { address: Some([127, 0, 0, 1].into()), ..machine }));
            for renewal in [100, 101] {
                view.set_lease(&format!("node-{name}"), Some(&lease(renewal, more.clone())), Instant::now());
            }
        }
        view
    }

    #[test]
    fn a_lease_runs_out_only_while_others_are_renewed() {
        let mut view = fleet(["a", "b"].map(|name| (name, Machine::default(), json!({}))).into());
        let (after_outage, a) = (Instant::now() + Duration::from_hours(1), tag_of("a"));
        let silences = [0, 1, 2, 3].map(|turn| {
            view.set_lease(
                "node-b",
                Some(&lease(turn, json!({}))),
                after_outage + turn * Duration::from_secs(5),
            );
            view.node(&a).unwrap().is_silent
        });
        assert_eq!(silences, [false, false, false, true]);
        assert!(!view.node(&a).unwrap().is_gone());
        view.update(&a, |entry| entry.failed = Some(Instant::now()));
        assert!(view.node(&a).unwrap().is_gone());
    }

    #[test]
    fn the_latest_of_reports_and_tallies_counts() {
        let (mut view, a) = (fleet(vec![("a", Machine::default(), json!({}))]), tag_of("a"));
        let usage = |sandboxes| Usage { sandboxes, ..Usage::default() };
        for (is_report, sequence, count, expected) in [
            (false, 5, 2, 2),
            (false, 4, 9, 2),
            (true, 3, 9, 2),
            (true, 5, 1, 1),
            (false, 5, 9, 1),
            (false, 9, 7, 7),
            (true, 2, 0, 0),
        ] {
            if is_report {
                let more = json!({ "sequence": sequence, "usage": { "acme": usage(count) } });
                view.set_lease("node-a", Some(&lease(1, more)), Instant::now());
            } else {
                view.update(&a, |entry| entry.take_tally("acme", Tally { sequence, usage: usage(count) }));
            }
            let entry = view.node(&a).unwrap().entry;
            assert_eq!([entry.usage("acme"), entry.used], [usage(expected); 2], "{sequence}");
        }
    }
}
