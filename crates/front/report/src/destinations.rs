//! Where a sandbox tried to connect, and what the proxy decided.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use maud::{Markup, html};
use serde_json::Value;

use crate::status::{Tone, absent, left_out};
use crate::{Log, events, text};

/// For each outcome, so that a flood of denials cannot hide a connection that was allowed.
const MAX_DESTINATIONS: usize = 100;
const MAX_REASONS: usize = 3;

const OUTCOMES: [(&str, &str, Tone); 3] = [
    ("egress.allow", "allowed", Tone::Good),
    ("egress.deny", "denied", Tone::Warning),
    ("egress.fail", "unreachable", Tone::Neutral),
];

#[derive(Default)]
struct Destination {
    count: u64,
    reasons: BTreeSet<String>,
}

fn address(record: &Value) -> String {
    let (host, port) = (text::line(&record["host"]), text::or(text::name(&record["port"]), "?"));
    match host.as_str() {
        "" => "(no valid host)".into(),
        _ if host.contains(':') && !host.starts_with('[') => format!("[{host}]:{port}"),
        _ => format!("{host}:{port}"),
    }
}

/// The destinations of one kind of record, busiest first.
fn gather(records: &[Value], kind: &str) -> Vec<(String, Destination)> {
    let mut found = BTreeMap::<_, Destination>::new();
    for record in records.iter().filter(|record| events::kind(record) == kind) {
        let destination = found.entry(address(record)).or_default();
        destination.count = destination.count.saturating_add(events::count(record));
        destination.reasons.insert(text::name(&record["reason"]));
    }
    let mut found: Vec<_> = found.into_iter().collect();
    found.sort_by_key(|(_, destination)| Reverse(destination.count));
    found
}

fn row(address: &str, destination: &Destination, word: &str, tone: Tone, most: u64) -> Markup {
    let width = (u128::from(destination.count) * 100 / u128::from(most)).max(2);
    html! {
        tr {
            th scope="row" { code { (address) } }
            td { (tone.badge(word)) }
            td {
                @for reason in destination.reasons.iter().take(MAX_REASONS) { span.tag { (reason) } " " }
                (left_out(destination.reasons.len().saturating_sub(MAX_REASONS), "reason"))
            }
            td.number {
                (text::number(destination.count))
                svg class={ "bar " (tone.class()) } aria-hidden="true" {
                    rect width={ (width) "%" } height="100%" rx="2" {}
                }
            }
        }
    }
}

pub fn section(log: &Log) -> Markup {
    if log.records.is_empty() {
        return absent("The log has no records.");
    }
    let found = OUTCOMES.map(|(kind, ..)| gather(log.records, kind));
    let most = found.iter().flatten().map(|(_, destination)| destination.count).max();
    html! {
        @if let Some(most) = most {
            table.destinations {
                thead { tr { th { "Destination" } th { "Outcome" } th { "Reason" } th.number { "Connections" } } }
                tbody {
                    @for ((_, word, tone), found) in OUTCOMES.iter().zip(&found) {
                        @for (address, destination) in found.iter().take(MAX_DESTINATIONS) {
                            (row(address, destination, word, *tone, most))
                        }
                    }
                }
            }
        } @else {
            p.note { "The log records no connection." }
        }
        @for ((kind, word, _), found) in OUTCOMES.iter().zip(&found) {
            (left_out(found.len().saturating_sub(MAX_DESTINATIONS), &format!("{word} destination")))
            @let dropped = events::dropped(log.records, kind);
            @if dropped > 0 {
                p.note {
                    "The log counts " (text::plural(dropped, &format!("more {word} connection")))
                    " without naming the host."
                }
            }
        }
    }
}
