//! A strip chart of when each sort of record was written.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use maud::{Markup, html};
use serde_json::Value;

use crate::events;
use crate::status::Tone;

/// Each lane has at most this many marks, one percent of its width apart.
const SLOTS: u128 = 100;

const LANES: [(&str, Tone); 4] =
    [("Alerts", Tone::Bad), ("Refused", Tone::Warning), ("Allowed", Tone::Good), ("Other", Tone::Neutral)];

fn lane(record: &Value) -> usize {
    match events::kind(record) {
        "alert" => 0,
        "egress.deny" | "syscall.deny" | "file.deny" => 1,
        "egress.allow" => 2,
        _ => 3,
    }
}

fn time(record: &Value) -> Option<SystemTime> {
    // The parser slices by byte position.
    humantime::parse_rfc3339(record["time"].as_str().filter(|time| time.is_ascii())?).ok()
}

fn span(duration: Duration) -> String {
    match duration.as_secs() {
        0..60 => format!("{:.3} s", duration.as_secs_f64()),
        seconds => humantime::format_duration(Duration::from_secs(seconds)).to_string(),
    }
}

/// Measures records from the earliest one.
pub struct Clock {
    start: SystemTime,
    length: Duration,
}

impl Clock {
    pub fn of(records: &[Value]) -> Option<Self> {
        let times: Vec<_> = records.iter().filter_map(time).collect();
        let start = *times.iter().min()?;
        Some(Self { start, length: times.iter().max()?.duration_since(start).ok()? })
    }

    fn elapsed(&self, record: &Value) -> Option<Duration> {
        time(record)?.duration_since(self.start).ok()
    }

    pub fn offset(&self, record: &Value) -> Option<String> {
        Some(format!("+{}", span(self.elapsed(record)?)))
    }
}

pub fn chart(records: &[Value], clock: &Clock) -> Markup {
    let mut slots: [BTreeSet<u128>; LANES.len()] = Default::default();
    for record in records {
        if let Some(elapsed) = clock.elapsed(record) {
            slots[lane(record)].insert(elapsed.as_nanos() * (SLOTS - 1) / clock.length.as_nanos().max(1));
        }
    }
    html! {
        div.card.activity {
            @for ((label, tone), slots) in LANES.iter().zip(&slots) {
                span { (label) }
                svg class=(tone.class()) aria-hidden="true" {
                    @for slot in slots { rect x={ (slot) "%" } width="0.8%" height="100%" rx="2" {} }
                }
            }
            div.axis { span { "0 s" } span { (span(clock.length)) } }
        }
    }
}
