//! A self-test's results, read leniently.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::status::Tone;
use crate::text;

const MAX_GUARDS: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tier {
    Container,
    Gvisor,
    Microvm,
    Unknown,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Position {
    Inside,
    Escaped,
    Other,
}

pub struct Probe {
    pub id: String,
    /// Its layer, then its other guards.
    pub layers: Vec<String>,
    pub position: Position,
    pub tone: Tone,
    pub result: String,
    pub detail: String,
}

impl Probe {
    fn read(probe: &Value) -> Self {
        let mut layers = Vec::new();
        let guards = text::list(&probe["guards"]).iter().take(MAX_GUARDS);
        for layer in std::iter::once(&probe["layer"]).chain(guards).map(text::name) {
            if !layer.is_empty() && !layers.contains(&layer) {
                layers.push(layer);
            }
        }
        Self {
            id: text::or(text::name(&probe["id"]), "unnamed"),
            layers,
            position: match probe["position"].as_str() {
                Some("inside") => Position::Inside,
                Some("escaped") => Position::Escaped,
                _ => Position::Other,
            },
            tone: match probe["result"].as_str() {
                Some("held") => Tone::Good,
                Some("weakened") => Tone::Warning,
                Some("breached") => Tone::Bad,
                Some("skipped") => Tone::Neutral,
                _ => Tone::Unknown,
            },
            result: text::or(text::name(&probe["result"]), "unknown"),
            detail: text::prose(&probe["detail"]),
        }
    }

    pub fn group(&self) -> &str {
        self.id.split_once('.').map_or("other", |(group, _)| group)
    }
}

pub struct Selftest<'a> {
    pub tier: Tier,
    pub is_emulated: bool,
    pub probes: Vec<Probe>,
    pub blast_radius: &'a Value,
}

impl<'a> Selftest<'a> {
    pub fn read(selftest: &'a Value) -> Self {
        Self {
            tier: match selftest["isolation"].as_str() {
                Some("container") => Tier::Container,
                Some("gvisor") => Tier::Gvisor,
                Some("microvm") => Tier::Microvm,
                _ => Tier::Unknown,
            },
            is_emulated: selftest["emulated"] == true,
            probes: text::list(&selftest["probes"]).iter().map(Probe::read).collect(),
            blast_radius: &selftest["blast_radius"],
        }
    }

    /// How many groups had every probe skipped, from either position.
    pub fn skipped_groups(&self) -> usize {
        let mut ran = BTreeMap::new();
        for probe in &self.probes {
            *ran.entry((probe.position, probe.group())).or_insert(false) |= probe.tone != Tone::Neutral;
        }
        ran.values().filter(|ran| !**ran).count()
    }
}

/// How many probes had each result.
#[derive(Default)]
pub struct Tally(BTreeMap<Tone, usize>);

impl Tally {
    pub fn of<'a>(probes: impl IntoIterator<Item = &'a Probe>) -> Self {
        let mut tally = Self::default();
        probes.into_iter().for_each(|probe| tally.add(probe));
        tally
    }

    pub fn add(&mut self, probe: &Probe) {
        *self.0.entry(probe.tone).or_default() += 1;
    }

    pub fn count(&self, tone: Tone) -> usize {
        self.0.get(&tone).copied().unwrap_or(0)
    }

    pub fn total(&self) -> usize {
        self.0.values().sum()
    }

    pub fn worst(&self) -> Tone {
        self.0.keys().next_back().copied().unwrap_or(Tone::Unknown)
    }

    /// The worst result and its share, such as "2 of 9 weakened".
    pub fn headline(&self) -> String {
        let worst = self.worst();
        format!("{} of {} {}", text::number(self.count(worst)), text::number(self.total()), word(worst))
    }

    /// Every result, worst first, such as "2 weakened, 7 held".
    pub fn breakdown(&self) -> String {
        let parts =
            self.0.iter().rev().map(|(tone, count)| format!("{} {}", text::number(*count), word(*tone)));
        parts.collect::<Vec<_>>().join(", ")
    }
}

pub fn word(tone: Tone) -> &'static str {
    match tone {
        Tone::Neutral => "skipped",
        Tone::Good => "held",
        Tone::Unknown => "unknown",
        Tone::Warning => "weakened",
        Tone::Bad => "breached",
    }
}
