//! The host's state, as `doctor` reported it.

use std::cmp::Reverse;

use maud::{Markup, html};
use serde_json::Value;

use crate::status::{Tone, absent, left_out};
use crate::text;

const MAX_FINDINGS: usize = 100;

type Findings<'a> = Vec<(Tone, &'a Value)>;

/// Advisories and checks, each with the worst first.
pub struct Host<'a> {
    pub kernel: String,
    pub list_date: String,
    pub advisories: Findings<'a>,
    pub checks: Findings<'a>,
}

impl<'a> Host<'a> {
    pub fn read(doctor: &'a Value) -> Self {
        Self {
            kernel: text::or(text::name(&doctor["kernel"]), "unknown"),
            list_date: text::or(text::name(&doctor["list_date"]), "an unknown date"),
            advisories: findings(&doctor["advisories"], |status| match status {
                "fixed" | "not-affected" => Tone::Good,
                "vulnerable" | "reboot-needed" => Tone::Bad,
                _ => Tone::Unknown,
            }),
            checks: findings(&doctor["checks"], |status| match status {
                "ok" => Tone::Good,
                "warning" => Tone::Warning,
                "problem" => Tone::Bad,
                _ => Tone::Unknown,
            }),
        }
    }
}

fn findings(list: &Value, tone: fn(&str) -> Tone) -> Findings<'_> {
    let mut findings: Findings =
        text::list(list).iter().map(|item| (tone(item["status"].as_str().unwrap_or("")), item)).collect();
    findings.sort_by_key(|(tone, _)| Reverse(*tone));
    findings
}

fn table(noun: &str, findings: &Findings) -> Markup {
    html! {
        table.findings {
            thead { tr { th { (noun) } th { "Status" } th { "Detail" } } }
            tbody {
                @for (tone, finding) in findings.iter().take(MAX_FINDINGS) {
                    tr {
                        th scope="row" { code { (text::name(&finding["id"])) } }
                        td { (tone.badge(&text::or(text::name(&finding["status"]), "unknown"))) }
                        td {
                            @if !finding["title"].is_null() { b { (text::line(&finding["title"])) } }
                            p { (text::prose(&finding["detail"])) }
                            @for (label, field) in [("Exposure: ", "exposure"), ("Remedy: ", "remedy")] {
                                @let prose = text::prose(&finding[field]);
                                @if !prose.is_empty() { p { span.label { (label) } (prose) } }
                            }
                        }
                    }
                }
            }
        }
        (left_out(findings.len().saturating_sub(MAX_FINDINGS), "row"))
    }
}

pub fn section(host: &Host) -> Markup {
    html! {
        p.note { "Kernel " code { (host.kernel) } ", against the advisory list of " (host.list_date) "." }
        @if host.advisories.is_empty() {
            (absent("No advisories were reported."))
        } @else {
            (table("Advisory", &host.advisories))
        }
        @if host.checks.is_empty() { (absent("No checks were reported.")) } @else { (table("Check", &host.checks)) }
    }
}
