//! The host's side of a microVM's mirror: the disk that has the shares, and the gate that keeps that in step with them.

use std::cell::{OnceCell, RefCell};
use std::ffi::OsString;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use cofferdam_blueprint::{Blueprint, Guards};
use cofferdam_gate::mirror::Order;
use cofferdam_gate::replay::{Refusal, Report};
use cofferdam_gate::{Briefing, Debriefing};
use cofferdam_jail::{Access, Entry, Filter, Jail, JailPlan, Kind, Launcher, Notice};
use cofferdam_mirror::Begin;
use cofferdam_relay::{MIRRORED, MirrorSetup};
use cofferdam_state::state_directory;
use cofferdam_sys::wait::readable;
use cofferdam_wire::{Channel, Failure, Result, Step};

use super::disks::{self, Content};
use super::mirrors::{Folder, Record};
use crate::resources::Amounts;

const STEP: &str = "bring the sandbox's changes to the host";
/// Where the gate has its two directories.
const STATE: &str = "/.cofferdam-state";
const KEPT: &str = "/.cofferdam-kept";
/// Past this much that the host has changed, a new copy is quicker.
const MAX_CHANGED_FILES: u64 = 5000;
const MAX_CHANGED_BYTES: u64 = 256 << 20;
/// What a disk may take of the host's for files that are gone.
const MAX_WASTED_BYTES: u64 = 2 << 30;

/// Whether a sandbox's shares are mirrored. A snapshot must hold all of a machine, so one that can have snapshots keeps a plain copy.
pub(crate) fn is_wanted(Blueprint { view, spec, .. }: &Blueprint) -> bool {
    view.has_writable_share() || !spec.is_long_lived() && !view.reviews
}

/// The paths to mirror, and whether each is writable.
pub(crate) fn shares(blueprint @ Blueprint { view, home, .. }: &Blueprint) -> Vec<(OsString, bool)> {
    let shown = view.shares.iter().filter(|(path, _)| is_wanted(blueprint) && !view.is_reviewed(path));
    let shown = shown.map(|(path, is_writable)| (path.into(), *is_writable));
    shown.chain(home.iter().map(|home| (home.files().into(), true))).collect()
}

/// The shares under their numbers in `/tree/shares`, as the guest is to see them.
fn tree(blueprint: &Blueprint, guards: &Guards, shares: &[(OsString, bool)]) -> Result<Vec<Entry>> {
    let (top, home) = (Path::new("/tree").join(MIRRORED), cofferdam_blueprint::home_gate(blueprint)?);
    let mut entries = vec![Entry::new("/tree", Kind::Scratch { mode: 0o755 })];
    for (number, (path, is_writable)) in shares.iter().enumerate() {
        let (path, place) = (Path::new(path), top.join(number.to_string()));
        match home.as_ref().filter(|home| home.path == path) {
            Some(home) => entries.push(Entry::new(place, home.kind.clone())),
            // A recovery may find that it is gone.
            None if !blueprint.view.shares.contains_key(path) => {
                entries.push(Entry::new(place, Kind::File(Vec::new())))
            }
            None => {
                let access =
                    if *is_writable && !guards.fixed.contains(path) { Access::Write } else { Access::Read };
                entries.extend(disks::share_entries(blueprint, guards, (path, access), &place));
            }
        }
    }
    Ok(entries)
}

/// A disk that is ready for a machine.
pub(crate) struct Prepared {
    folder: Folder,
    record: Record,
    begin: Begin,
    /// What the disk is kept under afterwards, if it may be.
    key: Option<String>,
    /// The files that the guest has to look through first.
    pub files: u64,
}

impl Prepared {
    /// Takes the disk of an earlier sandbox that had the same shares, or else makes one.
    pub fn new(blueprint: &Blueprint, guards: &Guards) -> Result<Option<Self>> {
        let (shares, room, step) =
            (shares(blueprint), Amounts::of(&blueprint.spec).disk, "make the shares' disk");
        if shares.is_empty() {
            return Ok(None);
        }
        let Blueprint { account, view, spec, .. } = blueprint;
        let key =
            format!("{shares:?} {:?} {:?} {} {} {room}", view.hidden, view.shares, account.uid, account.gid);
        // Root of a guest can read what was removed from its disk, and make that differ from what it has told the host.
        let key = Some(cofferdam_state::digest(key.as_bytes(), 16))
            .filter(|_| !spec.policy.nested && !spec.is_weakened());
        let folder = Folder::take(key.as_ref().unwrap_or(&blueprint.id))?;
        let earlier = folder.record().filter(|_| folder.has_index());
        let (start, mut content) =
            (SystemTime::now(), Content::since(earlier.as_ref().map(|record| record.used)));
        content.add_held(guards)?;
        for (number, (path, _)) in shares.iter().enumerate() {
            content.add_share(
                path.as_ref(),
                &Path::new("/tree").join(MIRRORED).join(number.to_string()),
                view,
            )?;
        }
        let taken = folder.disk().metadata().map_or(u64::MAX, |disk| disk.blocks() * 512);
        let earlier = earlier.filter(|record| {
            content.bytes <= record.capacity
                && content.changed.0 <= MAX_CHANGED_FILES
                && content.changed.1 <= MAX_CHANGED_BYTES
                && taken <= 2 * content.bytes + MAX_WASTED_BYTES
        });
        let (begin, capacity) = match earlier {
            Some(record) => (Begin::Resume, record.capacity),
            None => {
                let spare = content.bytes / 2 + room.min(4 << 30);
                folder.clear().step(step)?;
                let entries =
                    [tree(blueprint, guards, &shares)?, std::mem::take(&mut content.unreadable)].concat();
                disks::mirror_disk(blueprint, &entries, &folder.disk(), &content, room + spare)?;
                let start = start.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos().cast_signed();
                (Begin::Fresh(start), content.bytes + spare)
            }
        };
        let record = Record::new(blueprint, guards, shares, capacity);
        folder.write(&record).step(step)?;

        Ok(Some(Self { folder, record, begin, key, files: content.files }))
    }

    /// For a stand-in, which starts with nothing and has only these shares.
    pub fn empty(blueprint: &Blueprint, guards: &Guards, shares: Vec<(OsString, bool)>) -> Result<Self> {
        let (folder, record) = (Folder::take(&blueprint.id)?, Record::new(blueprint, guards, shares, 0));
        let disk = folder.write(&record).and_then(|()| std::fs::File::create(folder.disk()));
        disk.and_then(|disk| disk.set_len(1 << 20)).step("make the shares' disk")?;
        Ok(Self { folder, record, begin: Begin::Fresh(0), key: None, files: 0 })
    }

    pub(crate) fn recovering(folder: Folder, record: Record) -> Self {
        Self { folder, record, begin: Begin::Recover, key: None, files: 0 }
    }

    pub fn disk(&self) -> PathBuf {
        self.folder.disk()
    }

    pub fn setup(&self, blueprint: &Blueprint) -> MirrorSetup {
        MirrorSetup {
            shares: self.record.shares.iter().map(|(path, _)| path.clone()).collect(),
            room: Amounts::of(&blueprint.spec).disk,
            is_recovering: self.begin == Begin::Recover,
        }
    }

    /// Starts the gate. Returns the other end of its stream too.
    pub fn start(self, blueprint: &Blueprint, guards: &Guards) -> Result<(Mirror, OwnedFd)> {
        let Self { folder, record, begin, key, .. } = self;
        let (view, kept) = (&blueprint.view, state_directory("kept")?.join(&blueprint.id));
        std::fs::create_dir_all(&kept).step(STEP)?;
        let mut plan = JailPlan::closed(cofferdam_gate::IDLE_ROLE, Filter::Gate);
        let writable = |source: PathBuf| Kind::Host { source, access: Access::Write, as_owner: true };
        (plan.needs_gate, plan.entries) = (true, tree(blueprint, guards, &record.shares)?);
        plan.entries
            .extend([Entry::new(STATE, writable(folder.state())), Entry::new(KEPT, writable(kept.clone()))]);
        (plan.resources.file_bytes, plan.resources.scratch_bytes) = (u64::MAX, 16 << 20);
        let mut jail = Launcher::new(&plan.resources)?.launch(plan, &[])?;
        let gate = Channel::new(jail.gate.take().ok_or("there is no gate").step(STEP)?);
        let order = Order {
            tree: Path::new("/tree").join(MIRRORED).into(),
            shares: record.shares.clone(),
            hidden: view.hidden.iter().chain(view.shares.keys()).map(Into::into).collect(),
            begin,
            state: STATE.into(),
            kept: KEPT.into(),
            disk_bytes: folder.disk().metadata().step(STEP)?.len(),
        };
        let (ours, theirs) = UnixStream::pair().step(STEP)?;
        gate.send_with(&Briefing::Mirror(order), &[ours.as_fd()]).step(STEP)?;
        Ok((
            Mirror {
                jail,
                gate,
                folder,
                record,
                key,
                kept,
                report: RefCell::default(),
                ended: OnceCell::new(),
            },
            theirs.into(),
        ))
    }
}

/// A gate that mirrors. Dropping it ends the gate, and leaves the disk for a recovery.
pub struct Mirror {
    jail: Jail,
    gate: Channel<Briefing, Debriefing>,
    folder: Folder,
    record: Record,
    key: Option<String>,
    /// The directory for the guest's versions of what was not applied.
    pub kept: PathBuf,
    report: RefCell<Report>,
    ended: OnceCell<std::result::Result<bool, String>>,
}

/// What became of a mirror.
pub struct Ended {
    pub report: Report,
    pub kept: PathBuf,
    /// The disk, if it may have changes that the host lacks, and why.
    pub left: Option<(Left, Failure)>,
}

/// The disk of a guest that ended before the host had all of its changes.
pub struct Left(pub(crate) Folder, pub(crate) Record);

impl Left {
    pub fn discard(self) {
        self.0.remove();
    }
}

impl Mirror {
    pub(crate) fn source(&self) -> Option<BorrowedFd<'_>> {
        self.ended.get().is_none().then(|| self.gate.as_fd())
    }

    /// The changes that have been refused since the last call. It waits no longer than `patience` for the gate to speak.
    pub fn hear(&self, patience: Duration) -> Vec<(OsString, Refusal)> {
        let mut report = self.report.borrow_mut();
        let before = report.refused.len();
        if self.source().is_some() && readable([self.source()], Some(patience)).is_ok_and(|[spoke]| spoke) {
            match self.gate.receive() {
                Ok(Debriefing::Refused(more)) => report.add(more),
                Ok(Debriefing::Mirrored(ended)) => drop(self.ended.set(ended)),
                _ => drop(self.ended.set(Err("it has been killed".into()))),
            }
        }
        report.refused[before..].into()
    }

    /// Why the gate has given up, if it has, and not just because the guest has gone.
    pub(crate) fn fault(&self) -> Option<String> {
        for _ in 0..2 {
            self.hear(Duration::from_millis(50));
        }
        let cause = self.ended.get()?.as_ref().err().filter(|cause| *cause != cofferdam_mirror::GONE)?;
        Some(format!(
            "\ncofferdam: the gate has ended: {}",
            cofferdam_policy::printable(cause.as_bytes(), 300)
        ))
    }

    /// Call it once the guest and its shim are gone. With `is_suspect`, no later sandbox gets the disk.
    pub fn finish(self, is_suspect: bool) -> Ended {
        let deadline = std::time::Instant::now() + crate::resources::COPY_BACK_TIME;
        while let (None, Some(left)) =
            (self.ended.get(), deadline.checked_duration_since(std::time::Instant::now()))
        {
            self.hear(left);
        }
        let Self { jail, folder, record, key, kept, report, ended, .. } = self;
        jail.stop();
        let closed = std::iter::repeat_with(|| jail.next_notice())
            .find(|notice| !matches!(notice, Ok(Notice::LimitHit(_))));
        let _ = std::fs::remove_dir(&kept);
        let failed = |cause: String| Failure::new(STEP, cofferdam_policy::printable(cause.as_bytes(), 300));
        let ended =
            ended.into_inner().unwrap_or_else(|| Err("the gate does not answer".into())).map_err(failed);
        let left = match (closed.transpose().and(ended), key.filter(|_| !is_suspect)) {
            (Err(failure), _) if folder.has_index() => Some((Left(folder, record), failure)),
            (Ok(true), Some(key)) => {
                folder.keep(&key, record);
                None
            }
            _ => {
                folder.remove();
                None
            }
        };
        Ended { report: report.into_inner(), kept, left }
    }
}
