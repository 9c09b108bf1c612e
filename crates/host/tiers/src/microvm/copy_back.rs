//! Brings a microVM's changes to the host, once the guest is gone.

use std::fs::File;
use std::io::BufReader;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

use cofferdam_blueprint::{Blueprint, Guards, Origin};
use cofferdam_gate::replay::{Order, Report};
use cofferdam_gate::{Briefing, Debriefing};
use cofferdam_jail::{Access, Entry, Filter, JailPlan, Kind, Launcher, Notice};
use cofferdam_state::state_directory;
use cofferdam_tree::changes::each_change;
use cofferdam_wire::{Channel, Result, Step};

use super::disks::Baseline;

/// Where the gate has the directory for the changes that it does not make.
const KEPT: &str = "/.cofferdam-kept";
/// The length of a stream that has only its end mark.
const NO_CHANGES: u64 = 5;
const STEP: &str = "copy the guest's changes back";
const ARRIVING: &str = "changes.partial";

pub(super) struct Changes {
    /// What the shim writes.
    stream: File,
    baseline: Baseline,
}

impl Changes {
    pub(super) fn new(directory: &Path, baseline: Baseline) -> Result<Self> {
        let stream = File::options()
            .read(true)
            .write(true)
            .create(true)
            .truncate(true)
            .open(directory.join(ARRIVING))
            .step("make a file for the guest's changes")?;
        Ok(Self { stream, baseline })
    }
}

impl crate::guest::CopyBack for Changes {
    fn deliver(self: Box<Self>, blueprint: &Blueprint, guards: &Guards) -> Result<(Report, PathBuf)> {
        let view = &blueprint.view;
        let kept = state_directory("kept")?.join(&blueprint.id);
        if let Some(layer) = blueprint.layer.as_ref().filter(|_| view.reviews) {
            self.store(layer).step("keep the guest's changes for review")?;
        }
        // What the host's files were when a killed guest started is not known.
        let is_empty = self.stream.metadata().is_ok_and(|stream| stream.len() == NO_CHANGES);
        if is_empty || !view.has_writable_share() || matches!(blueprint.origin, Origin::KeptLayer) {
            return Ok((Report::default(), kept));
        }
        std::fs::create_dir_all(&kept).step(STEP)?;
        let replayed = self.replay(blueprint, guards, &kept);
        let _ = std::fs::remove_dir(&kept);
        let applied = replayed?.step(STEP);
        let rest = if kept.exists() {
            format!(", and the files that did arrive are in {}", cofferdam_state::quoted(&kept))
        } else {
            String::new()
        };
        Ok((applied.map_err(|error| error.remedy(format!("the host's files are as they were{rest}")))?, kept))
    }
}

impl Changes {
    /// Has a gate make them, in a jail that has only the writable shares. The inner error is the stream's.
    fn replay(
        self,
        blueprint: &Blueprint,
        guards: &Guards,
        kept: &Path,
    ) -> Result<std::result::Result<Report, String>> {
        let (view, mut plan) = (&blueprint.view, JailPlan::closed(cofferdam_gate::IDLE_ROLE, Filter::Gate));
        let mut order = Order { stamps: self.baseline.stamps, kept: KEPT.into(), ..Order::default() };
        let writable =
            |source: &Path| Kind::Host { source: source.into(), access: Access::Write, as_owner: true };
        for (path, is_writable) in &view.shares {
            match guards.gate_of(path) {
                Some(gate) => plan.entries.push(Entry::new(path, gate)),
                None if *is_writable && !guards.fixed.contains(path) => {
                    plan.entries.push(Entry::new(path, writable(path)));
                    order.files.push(path.into());
                }
                None => order.others.push((path.into(), view.is_reviewed(path))),
            }
        }
        order.others.extend(view.hidden.iter().map(|path| (path.into(), false)));
        plan.entries.push(Entry::new(KEPT, writable(kept)));
        plan.resources.file_bytes = u64::MAX;
        let mut jail = Launcher::new(&plan.resources)?.launch(plan, &[])?;
        let gate =
            Channel::<Briefing, Debriefing>::new(jail.gate.take().ok_or("there is no gate").step(STEP)?);
        let heard =
            gate.send_with(&Briefing::Replay(order), &[self.stream.as_fd()]).and_then(|()| gate.receive());
        jail.stop();
        while !matches!(jail.next_notice()?, Notice::Ended(_)) {}
        heard
            .map(|Debriefing(report)| {
                report.map_err(|cause| cofferdam_policy::printable(cause.as_bytes(), 300))
            })
            .step(STEP)
    }

    /// The disk stays too, for `cofferdam start`.
    fn store(&self, layer: &Path) -> std::io::Result<()> {
        each_change(&mut BufReader::new(&self.stream), |_, _, _| Ok(()))?;
        self.stream.sync_data()?;
        std::fs::rename(layer.join(ARRIVING), layer.join(cofferdam_state::registry::CHANGES))?;
        File::open(layer)?.sync_all()
    }
}

impl AsFd for Changes {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}
