//! The probe matrix, and the blast radius that the self-test measured.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use maud::{Markup, html};
use serde_json::Value;

use crate::probes::{Position, Probe, Selftest, Tally};
use crate::status::{absent, left_out};
use crate::text;

const MAX_PROBES: usize = 300;
const MAX_PATHS: usize = 100;

fn title(position: Position) -> &'static str {
    match position {
        Position::Inside => "From inside",
        Position::Escaped => "After an escape",
        Position::Other => "From elsewhere",
    }
}

/// Gathers items by a key, in order of first appearance.
fn gather<'a>(probes: &[&'a Probe], key: fn(&Probe) -> &str) -> Vec<(&'a str, Vec<&'a Probe>)> {
    let mut groups: Vec<(&str, Vec<&Probe>)> = Vec::new();
    for &probe in probes {
        match groups.iter_mut().find(|(name, _)| *name == key(probe)) {
            Some((_, members)) => members.push(probe),
            None => groups.push((key(probe), vec![probe])),
        }
    }
    groups
}

fn cell(probes: &[&Probe], position: Position) -> Markup {
    let here: Vec<_> = probes.iter().filter(|probe| probe.position == position).collect();
    html! {
        @if here.is_empty() {
            td.blank { "not probed" }
        } @else {
            td data-label=(title(position)) {
                @for probe in here {
                    div.result {
                        (probe.tone.badge(&probe.result))
                        div { (probe.detail) " " @for layer in &probe.layers { span.tag { (layer) } " " } }
                    }
                }
            }
        }
    }
}

pub fn matrix(selftest: &Selftest) -> Markup {
    if selftest.probes.is_empty() {
        return absent("The self-test reported no probes.");
    }
    let mut shown: Vec<_> = selftest.probes.iter().enumerate().collect();
    shown.sort_by_key(|(_, probe)| Reverse(probe.tone));
    shown.truncate(MAX_PROBES);
    shown.sort_by_key(|(index, _)| *index);
    let shown: Vec<_> = shown.into_iter().map(|(_, probe)| probe).collect();
    let positions: BTreeSet<_> = shown.iter().map(|probe| probe.position).collect();
    html! {
        p.note {
            "A probe is an ordinary call that the layers tagged beside it should refuse. " b { "Weakened" }
            " means that its canary was safe, but one of those layers is missing."
        }
        table.matrix {
            thead { tr { th { "Probe" } @for position in &positions { th { (title(*position)) } } } }
            @for (group, members) in gather(&shown, Probe::group) {
                @let all = Tally::of(selftest.probes.iter().filter(|probe| probe.group() == group));
                tbody {
                    tr.group {
                        th scope="rowgroup" colspan=(positions.len() + 1) { (group) " " small { (all.breakdown()) } }
                    }
                    @for (id, probes) in gather(&members, |probe| &probe.id) {
                        tr {
                            th scope="row" { code { (id) } }
                            @for position in &positions { (cell(&probes, *position)) }
                        }
                    }
                }
            }
        }
        (left_out(selftest.probes.len() - shown.len(), "probe"))
    }
}

fn reach(title: &str, value: &Value) -> Markup {
    let items = text::list(value);
    html! {
        div.card {
            h3 { (title) " " @if !items.is_empty() { small { (text::number(items.len())) } } }
            @if value.is_null() {
                p.note { "Not reported." }
            } @else if items.is_empty() {
                p { "Nothing." }
            } @else {
                ul.paths { @for item in items.iter().take(MAX_PATHS) { li { code { (text::line(item)) } } } }
                (left_out(items.len().saturating_sub(MAX_PATHS), "item"))
            }
        }
    }
}

pub fn blast_radius(selftest: &Selftest) -> Markup {
    let radius = selftest.blast_radius;
    if !radius.is_object() {
        return absent("The self-test reported no blast radius.");
    }
    html! {
        p.note {
            "What is left to an attacker who controls "
            b { (text::or(text::name(&radius["subject"]), "the jailed process")) } "."
        }
        div.radius {
            (reach("Can read", &radius["read"]))
            (reach("Can write", &radius["write"]))
            (reach("Can reach", &radius["reach"]))
        }
    }
}
