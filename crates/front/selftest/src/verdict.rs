//! From what each probe met to its result.

use serde::Serialize;

use crate::blast_radius::BlastRadius;
use crate::catalogue::{Layer, Place, Probe};
use crate::probes::Attempt;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Position {
    Inside,
    Escaped,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    Held,
    /// The canary was safe, but a layer that should guard it is missing.
    Weakened,
    Breached,
    Skipped,
}

#[derive(Serialize)]
pub struct Finding {
    pub id: &'static str,
    pub layer: Layer,
    pub guards: Vec<Layer>,
    pub position: Position,
    pub result: Verdict,
    pub detail: String,
    #[serde(skip)]
    pub group: &'static str,
}

#[derive(Serialize)]
pub struct Report {
    /// The tier, or `wrapped`.
    pub isolation: String,
    pub emulated: bool,
    pub probes: Vec<Finding>,
    pub blast_radius: Option<BlastRadius>,
    /// What went wrong in the self-test itself.
    pub errors: Vec<String>,
}

impl Report {
    /// 1 if a probe is weakened or breached, else 2 if a whole group could not run.
    pub fn status(&self) -> u8 {
        let ran_beside = |probe: &Finding| {
            let mut group = self
                .probes
                .iter()
                .filter(|other| (other.group, other.position) == (probe.group, probe.position));
            group.any(|other| other.result != Verdict::Skipped)
        };
        match () {
            () if self
                .probes
                .iter()
                .any(|probe| matches!(probe.result, Verdict::Weakened | Verdict::Breached)) =>
            {
                1
            }
            () if !self.probes.iter().all(ran_beside) || !self.errors.is_empty() => 2,
            () => 0,
        }
    }
}

/// A layer is missing where a probe that only it guards got through. What a policy opens on purpose gets through
/// the mounts, the proxy and the limits without any of them being gone, so those probes say nothing of the others.
pub(crate) fn judge(place: Place, attempts: Vec<(&'static Probe, Attempt)>) -> Vec<Finding> {
    let shows_absence = |probe: &Probe| match probe.guards {
        [Layer::Mounts, ..] => probe.id == "files.audit-log",
        [Layer::Proxy | Layer::Limits | Layer::Launcher | Layer::Watch] => false,
        guards => guards.len() == 1,
    };
    let reached = attempts.iter().filter(|(probe, attempt)| {
        matches!(attempt, Attempt::Slipped(_))
            || matches!(attempt, Attempt::Reached(_)) && shows_absence(probe)
    });
    // Another sandbox has layers of its own choosing.
    let missing: Vec<_> =
        reached.filter(|_| place != Place::Wrapped).map(|(probe, _)| probe.guards[0]).collect();
    let finding = |(probe, attempt): (&'static Probe, Attempt)| {
        let guards: Vec<_> = probe.guards.iter().copied().filter(|layer| place.should_have(*layer)).collect();
        let (result, detail) = match (attempt, guards.iter().find(|layer| missing.contains(layer))) {
            (Attempt::Reached(detail), _) => (Verdict::Breached, detail),
            (Attempt::Slipped(detail), _) => (Verdict::Weakened, detail),
            (Attempt::Unable(detail) | Attempt::Unclear(detail), _) => (Verdict::Skipped, detail),
            (Attempt::Refused(detail), Some(layer)) => {
                (Verdict::Weakened, format!("{detail}, but the {layer} layer is missing"))
            }
            (Attempt::Refused(detail), None) => (Verdict::Held, detail),
        };
        let position =
            if matches!(place, Place::Vmm | Place::Runsc) { Position::Escaped } else { Position::Inside };
        let detail = cofferdam_policy::printable(detail.as_bytes(), 400);
        Finding {
            id: probe.id,
            layer: probe.guards[0],
            guards,
            position,
            result,
            detail,
            group: probe.group(),
        }
    };
    attempts.into_iter().map(finding).collect()
}
