//! Turns events into alerts. Its memory, and the number of alerts, stay small whatever the flood.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use cofferdam_policy::{Action, AlertRule, Severity, Trigger, Watch, printable};
use cofferdam_wire::init::Class;
use cofferdam_wire::{Failure, Result, Step};
use serde::Serialize;

/// A rule raises one alert at once for each of this many subjects. Past those, its alerts are counted and
/// raised together after a pause, which doubles each time.
const SUBJECTS: usize = 8;
const FIRST_PAUSE: Duration = Duration::from_mins(1);
/// A window is kept in this many slices.
const SLICES: u32 = 100;

pub(crate) struct Observation<'a> {
    pub trigger: Trigger,
    /// What a rule's `only` lists: a call, a host, a path or a limit.
    pub key: &'a str,
    /// What makes events distinct. For egress it includes the port.
    pub subject: &'a str,
    /// One event, or bytes.
    pub amount: u64,
    /// A `deny` rule has refused it. Only a rule that the user has made to name it, or to act, counts it.
    pub is_expected: bool,
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Alert {
    pub rule: String,
    pub severity: Severity,
    pub action: Action,
    pub subject: String,
    pub detail: String,
    /// How many alerts this stands for.
    pub count: u64,
}

impl Alert {
    pub fn line(&self) -> String {
        let times = if self.count > 1 { format!(" ({} more times)", self.count) } else { String::new() };
        format!("{} alert [{}]: {}{times}", self.severity, self.rule, self.detail)
    }
}

/// Refuses a rule that names a call which is never reported, or a path that is no decoy's. It could never fire.
pub fn effective(watch: &Watch) -> Result<Vec<AlertRule>> {
    let rules = watch.effective_rules().map_err(|(_, fault)| fault).step("read the alert rules")?;
    for (rule, name) in rules.iter().flat_map(|rule| rule.only.iter().map(move |name| (rule, name))) {
        let is_wanted = |class| [Trigger::Syscall, trigger(class)].contains(&rule.on);
        let what = match rule.on {
            Trigger::Decoy if cofferdam_blueprint::decoy_paths().all(|path| path != *name) => {
                "the whole path of a decoy".into()
            }
            on if on.is_about_calls() && !cofferdam_jail::reported_as(name).into_iter().any(is_wanted) => {
                format!("a system call that is refused as `{on}`")
            }
            _ => continue,
        };
        let cause = format!("`{}` is not {what}", printable(name.as_bytes(), 80));
        return Err(Failure::new(format_args!("use the alert rule `{}`", rule.name), cause)
            .remedy("correct its `only`"));
    }
    Ok(rules)
}

pub(crate) fn trigger(class: Class) -> Trigger {
    match class {
        Class::RawSocket => Trigger::RawSocket,
        Class::Mount => Trigger::Mount,
        Class::Namespace => Trigger::Namespace,
        Class::Trace => Trigger::Trace,
        Class::Privilege => Trigger::Privilege,
        Class::Admin => Trigger::Admin,
        Class::Probe => Trigger::Probe,
        Class::Other => Trigger::Syscall,
    }
}

pub(crate) struct Rules(Vec<Tally>);

struct Tally {
    rule: AlertRule,
    window: VecDeque<(Instant, String, u64)>,
    raised_for: Vec<String>,
    pause: Duration,
    last_raised: Option<Instant>,
    held: Option<Alert>,
}

impl Rules {
    /// Whether an alert waits for [`Self::take_due`].
    pub fn holds_any(&self) -> bool {
        self.0.iter().any(|tally| tally.held.is_some())
    }

    pub fn new(rules: Vec<AlertRule>) -> Self {
        let tally = |rule| Tally {
            rule,
            window: VecDeque::new(),
            raised_for: Vec::new(),
            pause: FIRST_PAUSE,
            last_raised: None,
            held: None,
        };
        Self(rules.into_iter().map(tally).collect())
    }

    /// The strongest action that is called for, even by an alert that is held back, and the alerts to raise now.
    pub fn observe(&mut self, event: &Observation<'_>, now: Instant) -> (Action, Vec<Alert>) {
        let (mut action, mut alerts) = (Action::Log, Vec::new());
        for tally in &mut self.0 {
            if covers(&tally.rule, event) && tally.add(event, now) {
                action = action.max(tally.rule.action);
                alerts.extend(tally.alert(event, now));
            }
        }
        (action, alerts)
    }

    /// The repeats whose pause is over.
    pub fn take_due(&mut self, now: Instant) -> Vec<Alert> {
        let due = self.0.iter_mut().filter(|tally| tally.held.is_some() && !tally.is_paused(now));
        due.filter_map(|tally| {
            (tally.last_raised, tally.pause) = (Some(now), tally.pause.saturating_mul(2));
            tally.held.take()
        })
        .collect()
    }

    pub fn take_repeats(&mut self) -> Vec<Alert> {
        self.0.iter_mut().filter_map(|tally| tally.held.take()).collect()
    }
}

fn covers(rule: &AlertRule, event: &Observation<'_>) -> bool {
    let is_named = rule.only.iter().any(|key| key == event.key);
    if event.is_expected && !is_named && rule.action == Action::Log {
        return false;
    }
    let is_call = event.trigger.is_about_calls() && (event.trigger != Trigger::Probe || is_named);
    (rule.on == event.trigger || rule.on == Trigger::Syscall && is_call) && (is_named || rule.only.is_empty())
}

impl Tally {
    fn is_paused(&self, now: Instant) -> bool {
        self.last_raised.is_some_and(|time| now - time < self.pause)
    }

    /// Returns whether the threshold is reached, and if so starts afresh.
    fn add(&mut self, event: &Observation<'_>, now: Instant) -> bool {
        let AlertRule { distinct, within, threshold, .. } = self.rule;
        self.window
            .retain(|(time, subject, _)| now - *time <= within && !(distinct && subject == event.subject));
        match self.window.back_mut() {
            Some((time, _, amount)) if !distinct && now - *time < within / SLICES => {
                *amount = amount.saturating_add(event.amount);
            }
            _ => self.window.push_back((now, event.subject.into(), event.amount)),
        }
        let is_reached =
            self.window.iter().fold(0, |sum: u64, (.., amount)| sum.saturating_add(*amount)) >= threshold;
        if is_reached {
            self.window.clear();
        }
        is_reached
    }

    fn alert(&mut self, event: &Observation<'_>, now: Instant) -> Option<Alert> {
        let (rule, subject) = (&self.rule, printable(event.subject.as_bytes(), 150));
        // A burst's last subject is a matter of chance.
        let topic = if rule.threshold == 1 { subject.clone() } else { String::new() };
        let detail = describe(rule, event.trigger, &subject);
        let mut alert = Alert {
            rule: rule.name.clone(),
            severity: rule.severity,
            action: rule.action,
            subject,
            detail,
            count: 1,
        };
        if self.raised_for.len() < SUBJECTS && !self.raised_for.contains(&topic) {
            self.raised_for.push(topic);
        } else {
            alert.count += self.held.take().map_or(0, |held| held.count);
            // The operator must know the reason for each freeze and rollback.
            if !matches!(rule.action, Action::Freeze | Action::Rollback) && self.is_paused(now) {
                self.held = Some(alert);
                return None;
            }
            self.pause = self.pause.saturating_mul(2);
        }
        self.last_raised = Some(now);
        Some(alert)
    }
}

fn describe(rule: &AlertRule, trigger: Trigger, subject: &str) -> String {
    let window = humantime::format_duration(rule.within);
    let last = match trigger {
        Trigger::Upload => {
            return format!("over {} MiB sent within {window}, lately to {subject}", rule.threshold >> 20);
        }
        Trigger::RawSocket => "a raw or packet socket was refused".into(),
        Trigger::Decoy => format!("the decoy {subject} was opened"),
        Trigger::Leak => subject.into(),
        Trigger::File => format!("access to {subject} was refused"),
        Trigger::Denial => format!("a connection to {subject} was blocked"),
        Trigger::Limit => format!("the {subject} limit was hit"),
        Trigger::MalformedRequest => "a request to the proxy was malformed".into(),
        Trigger::MalformedChannel => format!("the guest broke its channel's protocol: {subject}"),
        _ => format!("the system call {subject} was refused"),
    };
    match rule.threshold {
        1 => last,
        count => format!(
            "{count}{} events within {window}, the last: {last}",
            if rule.distinct { " different" } else { "" }
        ),
    }
}

#[cfg(test)]
mod tests {
    use cofferdam_policy::Policy;

    use super::*;

    /// The rules that fire for events at these milliseconds, with the count of each alert.
    fn fired(policy: &str, events: impl IntoIterator<Item = (u64, Trigger, String)>) -> Vec<(String, u64)> {
        let policy = Policy::parse(format!("version = 1\n{policy}").as_bytes()).unwrap();
        let (mut rules, start, mut alerts) =
            (Rules::new(policy.watch.effective_rules().unwrap()), Instant::now(), vec![]);
        for (time, trigger, subject) in events {
            let event =
                Observation { trigger, key: &subject, subject: &subject, amount: 1, is_expected: false };
            alerts.extend(rules.observe(&event, start + Duration::from_millis(time)).1);
            assert!(rules.0.iter().all(|tally| tally.window.len() <= 101));
        }
        alerts.into_iter().chain(rules.take_repeats()).map(|alert| (alert.rule, alert.count)).collect()
    }

    #[test]
    fn a_burst_counts_only_within_its_window() {
        let denials =
            |gap: u64| (0..20).map(move |index| (index * gap, Trigger::Denial, "a.test:80".to_owned()));
        assert_eq!(fired("", denials(500)), [("repeated-denials".into(), 1)]);
        assert_eq!(fired("", denials(600)), []);
    }

    #[test]
    fn a_sweep_needs_different_subjects() {
        let ports = |kinds: u64| {
            (0..15).map(move |index| (index, Trigger::Denial, format!("a.test:{}", index % kinds)))
        };
        assert_eq!(fired("", ports(10)), [("sweep".into(), 1)]);
        assert_eq!(fired("", ports(9)), []);
    }

    #[test]
    fn probes_count_only_where_a_rule_names_them() {
        let probes = || (0..100).map(|index| (index, Trigger::Probe, "bpf".to_owned()));
        assert_eq!(fired("", probes()), []);
        let named = "watch.rules.mine = { on = 'syscall', only = ['bpf'] }";
        assert_eq!(fired(named, probes()), [("mine".into(), 1), ("mine".into(), 99)]);
    }

    #[test]
    fn a_held_alert_is_due_after_the_pause() {
        let (mut rules, start) =
            (Rules::new(Policy::default().watch.effective_rules().unwrap()), Instant::now());
        let event = Observation {
            trigger: Trigger::Mount,
            key: "mount",
            subject: "mount",
            amount: 1,
            is_expected: false,
        };
        assert_eq!([(); 2].map(|()| rules.observe(&event, start).1.len()), [1, 0]);
        assert_eq!(
            [59, 60, 600].map(|time| rules.take_due(start + Duration::from_secs(time)).len()),
            [0, 1, 0]
        );
    }

    #[test]
    fn a_day_long_flood_is_a_few_alerts_that_lose_no_count_and_hide_no_other() {
        let flood = (0..86_400).map(|index| (index * 1000, Trigger::Mount, format!("call{}", index % 100)));
        let alerts = fired("", flood.chain([(86_400_000, Trigger::Decoy, "/decoy".into())]));
        assert!(alerts.len() < 25 && alerts.contains(&("decoy".into(), 1)), "{alerts:?}");
        assert_eq!(
            alerts.iter().filter(|(rule, _)| rule == "mount").map(|(_, count)| count).sum::<u64>(),
            86_400
        );
    }
}
