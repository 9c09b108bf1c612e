//! Which host is rotated next. This has no I/O.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use cofferdam_advisory::Status;

use crate::objects::{RotationOrder, TAINTED, tag_of};
use crate::view::{Node, View};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Action {
    Reboot,
    Replace,
}

pub struct Rules {
    pub max_age: Duration,
    /// A younger host is rotated only if it is tainted, since a reboot may not have brought a fix.
    pub min_age: Duration,
    pub drain_time: Duration,
    pub max_at_once: usize,
    pub action: Action,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Step {
    /// With the reason.
    Cordon(String, RotationOrder),
    /// It is empty, and may go.
    Replace,
    Release,
    Tidy,
    /// It is due, but no other node could take its sandboxes.
    Spare,
}

/// In order of urgency.
const REASONS: [&str; 3] = ["vulnerable", "awaiting-reboot", "too-old"];

/// Whether nothing that runs there is to be waited for.
pub(super) fn is_emptied(node: &Node<'_>, now: SystemTime) -> bool {
    // It may only have lost Kubernetes.
    let is_given_up = node.is_silent
        && node.machine.order.as_ref().and_then(RotationOrder::deadline).is_none_or(|end| now >= end);
    node.machine.is_cordoned && (node.report.drained || is_given_up || node.is_tainted())
}

impl Rules {
    /// An index of [`REASONS`].
    fn reason(&self, node: &Node<'_>, now: SystemTime) -> Option<usize> {
        let host = &node.report.host;
        let age = now.duration_since(UNIX_EPOCH).ok()?.checked_sub(Duration::from_secs(host.boot_time))?;
        let is_vulnerable = matches!(host.verdict, Status::Vulnerable | Status::RebootNeeded);
        let is_settled = age >= self.min_age;
        [is_vulnerable && is_settled, host.awaits_reboot && is_settled, age >= self.max_age]
            .iter()
            .position(|is_so| *is_so)
    }

    fn cordon(&self, node: &Node<'_>, reason: &str, now: SystemTime) -> Step {
        let is_tainted = reason == TAINTED;
        let deadline = if is_tainted { now } else { now + self.drain_time };
        let order = RotationOrder {
            boot_id: node.report.host.boot_id.clone(),
            deadline: humantime::format_rfc3339_seconds(deadline).to_string(),
            // An intruder may have changed the disk.
            reboot: self.action == Action::Reboot && !is_tainted,
        };
        Step::Cordon(reason.into(), order)
    }

    /// The next step for one that is tainted, or is being rotated already.
    fn go_on(&self, node: &Node<'_>, now: SystemTime) -> Option<Step> {
        let machine = node.machine;
        if machine.has_remains {
            return Some(Step::Tidy);
        }
        let reason = if node.is_tainted() { TAINTED } else { machine.rotation.as_deref()? };
        let order = machine.order.as_ref().filter(|order| {
            machine.rotation.as_deref() == Some(reason) && !(order.reboot && reason == TAINTED)
        });
        match order {
            Some(order) if order.reboot && order.boot_id != node.report.host.boot_id => Some(Step::Release),
            Some(order) if machine.is_cordoned => {
                (!order.reboot && is_emptied(node, now) && !machine.is_to_be_replaced)
                    .then_some(Step::Replace)
            }
            Some(order) => Some(Step::Cordon(reason.into(), order.clone())),
            None => Some(self.cordon(node, reason, now)),
        }
    }

    /// By the node's name. The same view always gives the same steps, so two leaders pick the same nodes.
    pub(super) fn plan(&self, view: &View, now: SystemTime) -> Vec<(String, Step)> {
        let mut steps: Vec<_> =
            view.nodes().filter_map(|node| Some((node.name.into(), self.go_on(&node, now)?))).collect();
        // One that never comes back keeps its place, so a bad kernel cannot take the fleet node by node.
        let busy = view.machines().filter(|(name, machine)| {
            machine.rotation.is_some()
                && !machine.is_tainted()
                && (machine.order.is_some() || view.node(&tag_of(name)).is_some())
        });
        let mut places = self.max_at_once.saturating_sub(busy.count());
        let mut serving: Vec<_> = view
            .nodes()
            .filter(|node| node.is_serving() && node.entry.was_renewed && !node.machine.has_remains)
            .collect();
        let mut due: Vec<_> =
            serving.iter().filter_map(|node| Some((self.reason(node, now)?, *node))).collect();
        due.sort_by_key(|(reason, node)| (*reason, node.report.host.boot_time, node.name));
        for (reason, node) in due {
            if places == 0 {
                break;
            }
            let can_stand_in = |other: &Node<'_>| {
                other.tag != node.tag
                    && other.report.isolation == node.report.isolation
                    && other.machine.tenant == node.machine.tenant
                    && (node.report.templates.is_empty()
                        || !other.report.templates.is_disjoint(&node.report.templates))
            };
            if !serving.iter().any(can_stand_in) {
                steps.push((node.name.into(), Step::Spare));
                continue;
            }
            steps.push((node.name.into(), self.cordon(&node, REASONS[reason], now)));
            serving.retain(|other| other.tag != node.tag);
            places -= 1;
        }
        steps
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::objects::Machine;
    use crate::view::tests::{fleet, lease};

    /// At 1,000 seconds past 1970.
    fn plan(max_at_once: usize, max_age: u64, nodes: Vec<(&str, Machine, Value)>) -> Vec<String> {
        let [max_age, min_age, drain_time, now] = [max_age, 100, 60, 1000].map(Duration::from_secs);
        let rules = Rules { max_age, min_age, drain_time, max_at_once, action: Action::Reboot };
        let mut told: Vec<_> = rules
            .plan(&fleet(nodes), UNIX_EPOCH + now)
            .into_iter()
            .map(|(name, step)| match step {
                Step::Cordon(reason, order) => {
                    format!("{name} {reason} {} {}", &order.deadline[14..19], order.reboot)
                }
                step => format!("{name} {step:?}"),
            })
            .collect();
        told.sort();
        told
    }

    fn rotating(reason: &str, reboot: bool) -> Machine {
        let order =
            RotationOrder { boot_id: "first".into(), deadline: "1970-01-01T00:20:00Z".into(), reboot };
        Machine { is_cordoned: true, rotation: Some(reason.into()), order: Some(order), ..Machine::default() }
    }

    #[test]
    fn the_most_urgent_go_first_and_no_more_than_allowed() {
        let nodes = || {
            vec![
                ("old", Machine::default(), json!({})),
                ("waiting", Machine::default(), json!({ "host/bootTime": 700, "host/awaitsReboot": true })),
                ("open", Machine::default(), json!({ "host/bootTime": 800, "host/verdict": "vulnerable" })),
                ("young", Machine::default(), json!({ "host/bootTime": 950, "host/verdict": "vulnerable" })),
                ("unknown", Machine::default(), json!({ "host/bootTime": 700, "host/verdict": "unknown" })),
                ("future", Machine::default(), json!({ "host/bootTime": u64::MAX })),
                ("operators", Machine { is_cordoned: true, ..Machine::default() }, json!({})),
            ]
        };
        assert_eq!(plan(1, 500, nodes()), ["open vulnerable 17:40 true"]);
        let all =
            ["old too-old 17:40 true", "open vulnerable 17:40 true", "waiting awaiting-reboot 17:40 true"];
        assert_eq!(plan(9, 500, nodes()), all);
    }

    #[test]
    fn the_last_of_a_tier_or_of_a_tenant_serves_on() {
        let own = Machine { tenant: Some("acme".into()), ..Machine::default() };
        let nodes = vec![
            ("a", Machine::default(), json!({})),
            ("b", Machine::default(), json!({})),
            ("c", Machine::default(), json!({ "isolation": "gvisor" })),
            ("d", own, json!({})),
            (
                "e",
                Machine::default(),
                json!({ "isolation": "gvisor", "templates": [], "host/bootTime": 900 }),
            ),
        ];
        assert_eq!(plan(9, 500, nodes), ["a too-old 17:40 true", "b Spare", "c Spare", "d Spare"]);
    }

    #[test]
    fn a_taint_waits_for_nothing_and_a_reboot_does_not_lift_it() {
        let nodes = vec![
            ("a", rotating("too-old", true), json!({ "tainted": true })),
            ("b", Machine::default(), json!({ "tainted": true })),
            ("c", rotating(TAINTED, false), json!({ "host/bootID": "second" })),
            ("d", Machine::default(), json!({})),
            ("e", Machine::default(), json!({})),
            ("f", rotating(TAINTED, true), json!({})),
        ];
        assert_eq!(
            plan(1, 500, nodes),
            ["a tainted 16:40 false", "b tainted 16:40 false", "c Replace", "f tainted 16:40 false"]
        );
    }

    #[test]
    fn a_node_that_has_not_been_seen_alive_is_neither_rotated_nor_counted_on() {
        let mut view = fleet(vec![("live", Machine::default(), json!({}))]);
        view.set_machine("unseen", Some(Machine::default()));
        view.set_lease("node-unseen", Some(&lease(0, json!({}))), std::time::Instant::now());
        let time = Duration::ZERO;
        let rules =
            Rules { max_age: time, min_age: time, drain_time: time, max_at_once: 9, action: Action::Reboot };
        assert_eq!(rules.plan(&view, SystemTime::now()), [("live".into(), Step::Spare)]);
    }

    #[test]
    fn a_rotation_runs_its_course() {
        let nodes = vec![
            ("back", rotating("too-old", true), json!({ "host/bootID": "second" })),
            ("busy", rotating("too-old", false), json!({ "host/bootID": "second" })),
            ("cancelled", Machine { has_remains: true, ..Machine::default() }, json!({})),
            ("empty", rotating("too-old", false), json!({ "drained": true })),
            ("manual", Machine { rotation: Some("asked".into()), ..Machine::default() }, json!({})),
            ("rebooting", rotating("too-old", true), json!({ "drained": true })),
            ("uncordoned", Machine { is_cordoned: false, ..rotating("too-old", true) }, json!({})),
        ];
        let expected = [
            "back Release",
            "cancelled Tidy",
            "empty Replace",
            "manual asked 17:40 true",
            "uncordoned too-old 20:00 true",
        ];
        assert_eq!(plan(1, 5000, nodes), expected);
    }
}
