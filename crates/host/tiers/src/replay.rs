//! Has a gate make the changes that a sandbox could not make as it ran, in a jail that has only the writable shares.

use std::path::{Path, PathBuf};

use cofferdam_blueprint::{Blueprint, Guards};
use cofferdam_gate::replay::{Order, Report};
use cofferdam_gate::{Briefing, Debriefing};
use cofferdam_jail::{Access, Entry, Filter, JailPlan, Kind, Launcher, Notice};
use cofferdam_state::{quoted, state_directory};
use cofferdam_wire::{Channel, Failure, Result, Step};

/// Where the gate has the directory for the changes that it does not make.
const KEPT: &str = "/.cofferdam-kept";
const STEP: &str = "bring the sandbox's changes to the host";

/// For the layers that sandboxes with no gate have left. Returns what was not applied, and the directory in which that is kept.
pub fn replay_pending(blueprint: &Blueprint, guards: &Guards) -> Result<Option<(Report, PathBuf)>> {
    if !guards.can_replay() {
        return Ok(None);
    }
    let kept = state_directory("kept")?.join(&blueprint.id);
    std::fs::create_dir_all(&kept).step(STEP)?;
    let heard = order(guards, &kept);
    let is_empty = std::fs::remove_dir(&kept).is_ok();
    let Debriefing::Replayed(report) = heard? else {
        return Err(Failure::new(STEP, "the gate answered out of turn"));
    };
    let rest = if is_empty {
        String::new()
    } else {
        format!(", and the files that did arrive are in {}", quoted(&kept))
    };
    let failed = |cause: String| {
        Failure::new(STEP, cofferdam_policy::printable(cause.as_bytes(), 300))
            .remedy(format!("the host's files are as they were{rest}"))
    };
    Ok(Some((report.map_err(failed)?, kept)))
}

fn order(guards: &Guards, kept: &Path) -> Result<Debriefing> {
    let mut plan = JailPlan::closed(cofferdam_gate::IDLE_ROLE, Filter::Gate);
    let mut tops: Vec<_> = guards.gated().map(|held| &held.top).collect();
    tops.sort();
    plan.entries.extend(tops.into_iter().filter_map(|top| Some(Entry::new(top, guards.gate_of(top)?))));
    plan.entries
        .push(Entry::new(KEPT, Kind::Host { source: kept.into(), access: Access::Write, as_owner: true }));
    plan.resources.file_bytes = u64::MAX;
    let mut jail = Launcher::new(&plan.resources)?.launch(plan, &[])?;
    let gate = Channel::<Briefing, Debriefing>::new(jail.gate.take().ok_or("there is no gate").step(STEP)?);
    let order = Order { kept: KEPT.into(), ..Order::default() };
    let heard = gate.send(&Briefing::Replay(order)).and_then(|()| gate.receive());
    jail.stop();
    while !matches!(jail.next_notice()?, Notice::Ended(_)) {}
    heard.step(STEP)
}
