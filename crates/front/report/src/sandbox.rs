//! One sandbox's facts and timeline.

use maud::{Markup, html};
use serde_json::Value;

use crate::activity::Clock;
use crate::events::Row;
use crate::status::Tone;
use crate::{Log, activity, events, status, text};

const MAX_FIELDS: usize = 6;
const MAX_ARGUMENTS: usize = 200;

/// The first record of a kind, or null.
fn find<'a>(log: &Log<'a>, kind: &str) -> &'a Value {
    log.records.iter().find(|record| events::kind(record) == kind).unwrap_or(&Value::Null)
}

pub fn is_emulated(log: &Log) -> bool {
    find(log, "sandbox.start")["emulated"] == true
}

/// The sandbox's name, or else its id.
pub fn name(log: &Log) -> String {
    let id = log.records.first().map(|record| text::name(&record["sandbox"])).unwrap_or_default();
    text::or(text::name(&find(log, "sandbox.start")["name"]), &id)
}

/// The arguments, quoted where their boundaries would otherwise be lost.
fn command(value: &Value) -> String {
    let words = text::list(value).iter().take(MAX_ARGUMENTS).map(text::prose);
    let words =
        words.map(|word| if word.is_empty() || word.contains(' ') { format!("'{word}'") } else { word });
    let more = (text::list(value).len() > MAX_ARGUMENTS).then(|| "...".into());
    text::sentence(&words.chain(more).collect::<Vec<_>>().join(" "))
}

fn facts(log: &Log) -> Markup {
    let (start, exit) = (find(log, "sandbox.start"), find(log, "sandbox.exit"));
    let facts = [
        ("Name", text::name(&start["name"])),
        ("Id", text::name(&start["sandbox"])),
        ("Tier", text::name(&start["policy"]["isolation"])),
        ("Started", text::name(&start["time"])),
        ("Command", command(&start["command"])),
        ("Workspace", text::line(&start["workspace"])),
        ("Image", text::name(&start["image"])),
        ("Exit status", text::or(text::name(&exit["status"]), "not recorded")),
    ];
    html! {
        dl.card.facts {
            @for (label, value) in facts.iter().filter(|(_, value)| !value.is_empty()) {
                div { dt { (label) } dd { code { (value) } } }
            }
        }
    }
}

fn fields(record: &Value, except: &[&str]) -> Markup {
    let fields: Vec<_> =
        events::fields(record).filter(|(name, _)| !except.contains(&name.as_str())).collect();
    html! {
        @for (name, value) in fields.iter().take(MAX_FIELDS) {
            span.field { span.label { (text::key(name)) } " " code { (text::line(value)) } } " "
        }
        (status::left_out(fields.len().saturating_sub(MAX_FIELDS), "field"))
    }
}

fn row(row: &Row, clock: Option<&Clock>) -> Markup {
    let when =
        |record| clock.and_then(|clock| clock.offset(record)).unwrap_or_else(|| text::name(&record["time"]));
    let (record, first, last) = (row.first, when(row.first), when(row.last));
    let (kind, tone) = (events::kind(record), events::tone(record));
    html! {
        tr class=[(kind == "alert").then(|| format!("alert {}", tone.class()))] {
            td.time { (first) @if last != first { small { " to " (last) } } }
            @if kind == "alert" {
                td { (tone.badge(&format!("{} alert", text::name(&record["severity"])))) }
                td {
                    p { b { (text::name(&record["rule"])) } " " bdi { (text::line(&record["detail"])) } }
                    (fields(record, &["rule", "severity", "detail"]))
                }
            } @else {
                td { (tone.badge(&text::key(kind))) }
                td {
                    @if kind == "sandbox.start" {
                        code { (command(&record["command"])) }
                    } @else {
                        (fields(record, &[]))
                    }
                }
            }
            @if row.count > 1 { td.number { "×" (text::number(row.count)) } } @else { td.blank {} }
        }
    }
}

pub fn section(log: &Log) -> Markup {
    let (tone, word) = if log.is_intact { (Tone::Good, "Log intact") } else { (Tone::Bad, "Log not intact") };
    let (timeline, clock) = (events::timeline(log.records), Clock::of(log.records));
    html! {
        p class={ "notice " (tone.class()) } { (tone.badge(word)) span { (text::sentence(log.verdict)) } }
        @if log.records.is_empty() {
            (status::absent("The log has no records."))
        } @else {
            (facts(log))
            @if let Some(clock) = &clock { (activity::chart(log.records, clock)) }
            table.timeline {
                thead { tr { th { "Time" } th { "Event" } th { "Detail" } th.number { "Count" } } }
                tbody { @for each in &timeline.rows { (row(each, clock.as_ref())) } }
            }
            p.note {
                "Repeats are folded into their first row."
                @if timeline.alerts_left_out > 0 {
                    " " b { (text::plural(timeline.alerts_left_out, "more alert")) " left out" }
                    ", none more severe than those shown."
                }
                @if timeline.others_left_out > 0 {
                    " " b { (text::plural(timeline.others_left_out, "more event")) " left out" } "."
                }
                " For every record, run " code { "cofferdam log show" } "."
            }
        }
    }
}
