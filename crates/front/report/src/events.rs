//! Reads log records, and folds them into a bounded number of rows.

use std::cmp::Reverse;
use std::collections::HashMap;

use serde_json::Value;

use crate::status::Tone;

/// Alerts have this many rows to themselves, so other records never displace one.
const MAX_ALERT_ROWS: usize = 500;
const MAX_OTHER_ROWS: usize = 200;

/// The fields that say where a record stands, and not what happened.
const ENVELOPE: [&str; 7] = ["version", "seq", "time", "sandbox", "kind", "hash", "count"];

pub fn kind(record: &Value) -> &str {
    record["kind"].as_str().unwrap_or("unknown")
}

/// How many events a record stands for.
pub fn count(record: &Value) -> u64 {
    record["count"].as_u64().unwrap_or(1).max(1)
}

pub fn sum<'a>(records: impl Iterator<Item = &'a Value>) -> u64 {
    records.map(count).fold(0, u64::saturating_add)
}

/// How many events of a kind the log itself left out.
pub fn dropped(records: &[Value], of: &str) -> u64 {
    sum(records.iter().filter(|record| kind(record) == "log.dropped" && record["of"] == of))
}

/// How many events of a kind there were, logged or dropped.
pub fn total(records: &[Value], of: &str) -> u64 {
    sum(records.iter().filter(|record| kind(record) == of)).saturating_add(dropped(records, of))
}

pub fn fields(record: &Value) -> impl Iterator<Item = (&String, &Value)> {
    let all = record.as_object().into_iter().flatten();
    all.filter(|(name, value)| !ENVELOPE.contains(&name.as_str()) && !value.is_null())
}

/// An alert's rank. A severity that is not known counts as high.
pub fn severity(alert: &Value) -> u8 {
    match alert["severity"].as_str() {
        Some("low") => 0,
        Some("medium") => 1,
        Some("critical") => 3,
        _ => 2,
    }
}

pub fn tone(record: &Value) -> Tone {
    match kind(record) {
        "alert" if severity(record) >= 2 => Tone::Bad,
        "egress.allow" => Tone::Good,
        "alert"
        | "egress.deny"
        | "egress.fail"
        | "syscall.deny"
        | "file.deny"
        | "decoy.touch"
        | "channel.malformed"
        | "limit.hit"
        | "workspace.protected"
        | "workspace.held"
        | "sandbox.freeze"
        | "log.dropped" => Tone::Warning,
        _ => Tone::Neutral,
    }
}

/// Records that differ only in their envelopes.
pub struct Row<'a> {
    index: usize,
    pub first: &'a Value,
    pub last: &'a Value,
    pub count: u64,
}

pub struct Timeline<'a> {
    /// In order of first appearance.
    pub rows: Vec<Row<'a>>,
    pub alerts_left_out: u64,
    pub others_left_out: u64,
}

fn fold(records: &[Value]) -> Vec<Row<'_>> {
    let mut rows: Vec<Row> = Vec::new();
    let mut seen = HashMap::new();
    for (index, record) in records.iter().enumerate() {
        // The order of freezes and resumes is their meaning, so they never fold.
        let occasion = kind(record).starts_with("sandbox.").then_some(index);
        let key = (kind(record), occasion, fields(record).collect::<Vec<_>>());
        let at = *seen.entry(key).or_insert(rows.len());
        match rows.get_mut(at) {
            Some(row) => (row.last, row.count) = (record, row.count.saturating_add(count(record))),
            None => rows.push(Row { index, first: record, last: record, count: count(record) }),
        }
    }
    rows
}

/// Keeps the first `limit` rows, and returns how many events the rest stood for.
fn cap(rows: &mut Vec<Row>, limit: usize) -> u64 {
    rows.drain(limit.min(rows.len())..).map(|row| row.count).fold(0, u64::saturating_add)
}

/// Orders rows so that each group has its first before any has its second: a flood of one cannot hide another.
fn take_turns<'a>(rows: Vec<Row<'a>>, group: fn(&Value) -> &str) -> Vec<Row<'a>> {
    let mut turns = HashMap::<&str, usize>::new();
    let number =
        |row: Row<'a>| (*turns.entry(group(row.first)).and_modify(|turn| *turn += 1).or_default(), row);
    let mut numbered: Vec<_> = rows.into_iter().map(number).collect();
    numbered.sort_by_key(|(turn, _)| *turn);
    numbered.into_iter().map(|(_, row)| row).collect()
}

pub fn timeline(records: &[Value]) -> Timeline<'_> {
    let (alerts, others) = fold(records).into_iter().partition(|row| kind(row.first) == "alert");
    let mut rows = take_turns(alerts, |alert| alert["rule"].as_str().unwrap_or(""));
    rows.sort_by_key(|row| Reverse(severity(row.first)));
    let alerts_left_out = cap(&mut rows, MAX_ALERT_ROWS);
    let mut others = take_turns(others, kind);
    let others_left_out = cap(&mut others, MAX_OTHER_ROWS);
    rows.append(&mut others);
    rows.sort_by_key(|row| row.index);
    Timeline { rows, alerts_left_out, others_left_out }
}
