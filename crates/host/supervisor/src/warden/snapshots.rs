//! Saves the sandbox, and replaces it with an earlier self.

use std::time::{Duration, Instant};

use cofferdam_blueprint::Origin;
use cofferdam_events::Event as LogEvent;
use cofferdam_policy::Action;
use cofferdam_state::registry::{check_name, remove_unused};
use cofferdam_state::snapshot;
use cofferdam_state::snapshot::{Depth, Draft, Restoring};
use cofferdam_tiers::BootResult;
use cofferdam_wire::init::{Event, Request};
use cofferdam_wire::{Failure, Result, Step};

use super::Warden;
use super::clients::ClientId;
use crate::journal::status;
use crate::launch::{Launch, await_ready, coverage, first_requests, watch_disks};
use crate::supervise::Progress;
use crate::watch::Sensors;

/// For a guest to write out what it has cached.
const PARKING: Duration = Duration::from_mins(2);
/// A snapshot that raises the alert again by itself must not be restored for ever.
const MAX_ROLLBACKS: usize = 3;
const ROLLBACK_WINDOW: Duration = Duration::from_mins(10);

/// What becomes of a guest once it has been saved.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Afterwards {
    Wake,
    /// It is about to be ended, so that the snapshot has all that it ever told anyone.
    StayParked,
}

impl Warden {
    /// One that is given no name lasts as long as the client's connection.
    pub(super) fn snapshot(
        &mut self,
        launch: &Launch,
        client: ClientId,
        name: Option<String>,
        depth: Depth,
    ) -> Result<String> {
        if let Some(name) = name {
            return self.keep_snapshot(launch, &name, depth, Afterwards::Wake).map(|_| name);
        }
        let (mut draft, engine) = self.draft(launch, depth, Afterwards::Wake, "fork")?;
        let (name, memory) =
            (draft.path.file_name().unwrap_or_default().to_string_lossy().into(), engine.is_some());
        draft.seal(engine, false)?;
        self.supervisor.journal.record(LogEvent::SandboxFork { memory });
        self.clients.hold(client, draft);
        Ok(name)
    }

    /// Returns whether it has the memory. After an error the guest is awake.
    pub(super) fn keep_snapshot(
        &mut self,
        launch: &Launch,
        name: &str,
        depth: Depth,
        afterwards: Afterwards,
    ) -> Result<bool> {
        let step = "take a snapshot";
        if self.claim.folder.snapshots().join(check_name(name).step(step)?).exists() {
            return Err(Failure::new(step, "one has that name already")
                .of_kind(cofferdam_wire::ErrorKind::AlreadyExists)
                .remedy("pick another, or remove it with `cofferdam snapshot rm`"));
        }
        let (mut draft, engine) = self.draft(launch, depth, afterwards, step)?;
        let memory = engine.is_some();
        // A snapshot is no use without the record.
        let kept = draft
            .seal(engine, true)
            .and_then(|()| self.claim.folder.write(&self.claim.record, true))
            .and_then(|()| draft.publish(name));
        if kept.is_err()
            && afterwards == Afterwards::StayParked
            && self.supervisor.guest.virtualizer.is_some()
        {
            self.busy_with("snapshot", |warden| Ok(warden.pass(&Request::Wake, &Event::Awake)?))?;
        }
        kept?;
        self.supervisor.journal.record(LogEvent::SnapshotCreate { name: name.into(), memory });
        Ok(memory)
    }

    /// Returns what can run its memory too, if it has any.
    fn draft(
        &mut self,
        launch: &Launch,
        depth: Depth,
        afterwards: Afterwards,
        step: &str,
    ) -> Result<(Draft, Option<String>)> {
        launch.blueprint.check_snapshots().step(step)?;
        let limits = self.claim.record.policy.effective_limits();
        let room = [limits.disk, limits.memory]
            .into_iter()
            .flatten()
            .map(|size| size.bytes())
            .fold(0, u64::saturating_add);
        let mut draft = Draft::new(&self.claim.folder.snapshots(), room.saturating_mul(2))?;
        let engine = self.busy_with("snapshot", |warden| warden.save(&mut draft, depth, afterwards, step))?;
        Ok((draft, engine))
    }

    fn save(
        &mut self,
        draft: &mut Draft,
        depth: Depth,
        afterwards: Afterwards,
        step: &str,
    ) -> BootResult<Option<String>> {
        let packer = self.supervisor.guest.jail.packer()?;
        if self.supervisor.guest.virtualizer.is_none() {
            self.supervisor.guest.jail.set_frozen(true);
            let packed =
                packer.pack("/").and_then(|archive| self.meanwhile(|| draft.add_archive(archive))?);
            self.supervisor.guest.jail.set_frozen(self.supervisor.progress.is_frozen);
            return Ok(packed.map(|()| None)?);
        }
        self.check_awake(step)?;
        self.pass(&Request::Park, &Event::Parked)?;
        let mut snapshotter = self.supervisor.guest.snapshotter.take();
        let saved = self.meanwhile(|| match &mut snapshotter {
            Some(snapshotter) => snapshotter.save(&packer, draft, depth == Depth::Whole),
            None => Ok(None),
        });
        self.supervisor.guest.snapshotter = snapshotter;
        if afterwards == Afterwards::StayParked && matches!(saved, Ok(Ok(_))) {
            return saved?;
        }
        let woken = self.pass(&Request::Wake, &Event::Awake);
        saved?.and_then(|engine| Ok(woken.map(|()| engine)?))
    }

    /// Parks or wakes the link. A guest that does not follow is ended, and so is one that raises an alert
    /// meanwhile, since it could put off a freeze or a rollback for as long as it put off its answer.
    fn pass(&mut self, request: &Request, answer: &Event) -> Result<()> {
        self.supervisor.tell(request);
        let deadline = Instant::now() + PARKING;
        while self.supervisor.is_alive() && Instant::now() < deadline {
            let event = self.turn().inspect_err(|failure| self.supervisor.journal.fail(failure.clone()))?;
            self.supervisor.journal.settle(Action::Kill);
            if event.as_ref() == Some(answer) && self.supervisor.is_alive() {
                return Ok(());
            }
        }
        let failure =
            Failure::new("hold the guest for a snapshot", "it ended, raised an alert or took too long");
        self.supervisor.journal.fail(failure.clone());
        Err(failure)
    }

    /// Runs a task, during which requests for the guest stay in the queue. An attack ends the sandbox, even if it came
    /// from a VMM that was only helping.
    fn busy_with<T>(
        &mut self,
        task: &'static str,
        work: impl FnOnce(&mut Self) -> BootResult<T>,
    ) -> Result<T> {
        self.task = Some(task);
        let result = work(self);
        self.task = None;
        result.map_err(|error| {
            let (failure, escape, malformed) = error.into_parts();
            self.supervisor.escape = escape.or(self.supervisor.escape.take());
            if let Some(cause) = malformed {
                self.supervisor.journal.malformed(&cause);
            }
            failure
        })
    }

    /// The new sandbox is ready before the old one ends, so a failure changes nothing.
    pub(super) fn roll_back(
        &mut self,
        launch: &mut Launch,
        name: &str,
        depth: Depth,
        cause: &'static str,
    ) -> Result<()> {
        launch.blueprint.check_snapshots().step("roll back")?;
        let origin = Origin::Snapshot(Restoring::open(&self.claim.folder, name, depth)?);
        let layer = crate::launch::new_layer(&self.claim, &launch.blueprint)?;
        let (blueprint, has_memory) = (&mut launch.blueprint, origin.memory().is_some());
        let before = blueprint.layer.replace(layer.clone());
        blueprint.origin = origin;
        // Nobody hears the old sandbox meanwhile.
        let was_frozen = self.supervisor.progress.is_frozen;
        self.supervisor.set_frozen(true);
        // The disk need never hold more than two layers.
        self.claim.await_removal();
        let replaced = self.busy_with("rollback", |warden| warden.replace(launch));
        launch.blueprint.origin.release();
        if let Err(failure) = replaced {
            launch.blueprint.layer = before;
            self.supervisor.set_frozen(was_frozen);
            remove_unused(&layer);
            return Err(failure);
        }
        self.supervisor.journal.record(LogEvent::SandboxRollback {
            snapshot: name.into(),
            memory: has_memory,
            cause,
        });
        let status = if cause == "alert" { status::ALERTED } else { status::FAILED_AFTER_START };
        self.drop_jobs(status, format!("the sandbox was rolled back to the snapshot {name}"));
        Ok(())
    }

    fn replace(&mut self, Launch { blueprint, guards, rules, .. }: &Launch) -> BootResult<()> {
        let (mut guest, ready) = self.meanwhile(|| {
            let guest = cofferdam_tiers::choose(&blueprint.spec)?.boot(blueprint, guards)?;
            await_ready(&guest, &first_requests(blueprint, vec![Request::Stay])).map(|ready| (guest, ready))
        })??;
        let (supervisor, coverage) = (&mut self.supervisor, coverage(&guest, blueprint));
        coverage.check(rules, blueprint.spec.policy.watch.decoys)?;
        let (disks, mut sensors) =
            (watch_disks(blueprint, &guest)?, Sensors::take_from(&mut guest.jail, &blueprint.decoys, None)?);
        let old_layer = self.claim.adopt_layer(blueprint.layer.as_deref())?;

        supervisor.hear_last();
        let old = std::mem::replace(&mut supervisor.guest, guest);
        old.jail.stop();
        supervisor.stop_proxy();
        supervisor.escape = old.end().map(|who| old.escape(who)).or(supervisor.escape.take());
        old_layer.iter().for_each(|layer| self.claim.remove_layer(layer));
        sensors.take_feed_from(&mut supervisor.sensors, &supervisor.guest.jail);
        if let Some(egress) = &mut supervisor.egress {
            egress.move_to(ready.listener);
        }
        (supervisor.sensors, supervisor.disks, supervisor.progress, supervisor.coverage) =
            (sensors, disks, Progress::default(), coverage);
        supervisor.guest.set_time_left(self.claim.record.time_left());
        supervisor.journal.start_afresh();
        self.phase = super::Phase::Running;
        ready.hits.into_iter().for_each(|hit| supervisor.journal.hit(hit));
        Ok(())
    }

    /// Where that cannot be done, the alert kills.
    pub(super) fn roll_back_for_alert(&mut self, launch: &mut Launch) {
        self.supervisor.set_frozen(true);
        self.rollbacks.retain(|time| time.elapsed() < ROLLBACK_WINDOW);
        self.rollbacks.push(Instant::now());
        let step = "roll back for the alert";
        let done = match snapshot::list(&self.claim.folder).pop() {
            _ if self.phase.is_ending() => Err(Failure::new(step, "the sandbox is stopping")),
            _ if self.rollbacks.len() > MAX_ROLLBACKS => Err(Failure::new(
                step,
                format_args!("that has been done {MAX_ROLLBACKS} times in ten minutes"),
            )),
            Some(last) => self.roll_back(launch, &last.name, Depth::Whole, "alert"),
            None => Err(Failure::new(step, "the sandbox has no snapshot")),
        };
        if let Err(failure) = done {
            self.supervisor.journal.settle(Action::Kill);
            self.supervisor.journal.fail(failure);
        }
    }
}
