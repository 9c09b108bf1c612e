//! Has a gate make the changes that a sandbox could not make as it ran, in a jail that has only the writable shares.

use std::collections::HashMap;
use std::ffi::OsString;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};

use cofferdam_blueprint::{Blueprint, Guards};
use cofferdam_gate::replay::{Order, Report};
use cofferdam_gate::{Briefing, Debriefing};
use cofferdam_jail::{Access, Entry, Filter, JailPlan, Kind, Launcher, Notice};
use cofferdam_state::{quoted, state_directory};
use cofferdam_tree::Stamp;
use cofferdam_wire::{Channel, Failure, Result, Step};

/// Where the gate has the directory for the changes that it does not make.
const KEPT: &str = "/.cofferdam-kept";
const STEP: &str = "bring the sandbox's changes to the host";

/// A guest's stream of changes, and the host's files as they were when the guest got them.
pub(crate) type Stream<'a> = (BorrowedFd<'a>, HashMap<OsString, Stamp>);

/// For the layers that sandboxes with no gate have left. Returns what was not applied, and the directory in which that is kept.
pub fn replay_pending(blueprint: &Blueprint, guards: &Guards) -> Result<Option<(Report, PathBuf)>> {
    guards.can_replay().then(|| replay(blueprint, guards, None)).transpose()
}

pub(crate) fn replay(
    blueprint: &Blueprint,
    guards: &Guards,
    stream: Option<Stream<'_>>,
) -> Result<(Report, PathBuf)> {
    let kept = state_directory("kept")?.join(&blueprint.id);
    std::fs::create_dir_all(&kept).step(STEP)?;
    let heard = order(blueprint, guards, stream, &kept);
    let is_empty = std::fs::remove_dir(&kept).is_ok();
    let Debriefing(report) = heard?;
    let rest = if is_empty {
        String::new()
    } else {
        format!(", and the files that did arrive are in {}", quoted(&kept))
    };
    let failed = |cause: String| {
        Failure::new(STEP, cofferdam_policy::printable(cause.as_bytes(), 300))
            .remedy(format!("the host's files are as they were{rest}"))
    };
    Ok((report.map_err(failed)?, kept))
}

fn order(
    blueprint @ Blueprint { view, .. }: &Blueprint,
    guards: &Guards,
    stream: Option<Stream<'_>>,
    kept: &Path,
) -> Result<Debriefing> {
    let (stream, stamps) = stream.unzip();
    let mut order = Order { stamps: stamps.unwrap_or_default(), kept: KEPT.into(), ..Order::default() };
    let mut plan = JailPlan::closed(cofferdam_gate::IDLE_ROLE, Filter::Gate);
    let writable =
        |source: &Path| Kind::Host { source: source.into(), access: Access::Write, as_owner: true };
    for (path, is_writable) in &view.shares {
        match guards.gate_of(path).filter(|_| *is_writable) {
            Some(gate) => plan.entries.push(Entry::new(path, gate)),
            None if *is_writable && !guards.fixed.contains(path) => {
                plan.entries.push(Entry::new(path, writable(path)));
                order.files.push(path.into());
            }
            None => order.others.push((path.into(), view.is_reviewed(path))),
        }
    }
    order.others.extend(view.hidden.iter().map(|path| (path.into(), false)));
    plan.entries.extend(cofferdam_blueprint::home_gate(blueprint)?);
    plan.entries.push(Entry::new(KEPT, writable(kept)));
    plan.resources.file_bytes = u64::MAX;
    let mut jail = Launcher::new(&plan.resources)?.launch(plan, &[])?;
    let gate = Channel::<Briefing, Debriefing>::new(jail.gate.take().ok_or("there is no gate").step(STEP)?);
    let heard = gate.send_with(&Briefing::Replay(order), stream.as_slice()).and_then(|()| gate.receive());
    jail.stop();
    while !matches!(jail.next_notice()?, Notice::Ended(_)) {}
    heard.step(STEP)
}
