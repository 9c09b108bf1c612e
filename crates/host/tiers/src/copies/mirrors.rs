//! The folders in which the disks with microVMs' shares are kept.
//!
//! One in `live` is in use if it is locked, and otherwise was left by a sandbox that was killed. One in `idle` is an exact
//! copy, for the next sandbox with the same shares. One in `failed` could not be recovered, and is its owner's to remove.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use cofferdam_blueprint::{Blueprint, Guards, Spec};
use cofferdam_policy::{Files, Home, Limits, Policy, PolicyPath};
use cofferdam_state::registry::{remove_tree, remove_unused};
use cofferdam_state::{Marks, State, state_directory};
use cofferdam_wire::{Result, Step};
use serde::{Deserialize, Serialize};

const PARENT: &str = "mirrors";
const VERSION: u32 = 1;
const RECORD: &str = "record.json";
const MAX_IDLE: usize = 6;
const IDLE_TIME: Duration = Duration::from_hours(7 * 24);
/// How long a killed sandbox's disk waits for its shares to be used again.
const WAITING_TIME: Duration = Duration::from_hours(90 * 24);

/// What it takes to bring a disk's changes to the host without its sandbox. It has no value of the caller's.
#[derive(Serialize, Deserialize)]
pub(crate) struct Record {
    version: u32,
    pub id: String,
    /// By number: the path, and whether it is writable.
    pub shares: Vec<(OsString, bool)>,
    /// The content that the disk was made to hold at most.
    pub capacity: u64,
    pub used: SystemTime,
    pub marks: Marks,
    /// Its paths are below, since they need not be UTF-8.
    policy: Policy,
    workspace: Option<OsString>,
    /// Those that the policy reads, writes and hides, and those that no sandbox may change.
    paths: [Vec<OsString>; 4],
    emulate: bool,
}

impl Record {
    pub fn new(blueprint: &Blueprint, guards: &Guards, shares: Vec<(OsString, bool)>, capacity: u64) -> Self {
        let Blueprint { id, spec, view, marks, .. } = blueprint;
        let list = |paths: &[PolicyPath]| paths.iter().map(|path| path.0.clone().into()).collect();
        let policy = Policy {
            isolation: spec.policy.isolation,
            vmm: spec.policy.vmm,
            workspace: spec.policy.workspace.clone(),
            home: Home { name: spec.policy.home.name.clone(), ..Home::default() },
            limits: Limits { timeout: None, ..spec.policy.limits },
            ..Policy::default()
        };
        Self {
            version: VERSION,
            id: id.clone(),
            shares,
            capacity,
            used: SystemTime::now(),
            marks: Marks { authority: None, ..marks.clone() },
            policy,
            workspace: view.workspace.clone().map(Into::into),
            paths: [
                list(&spec.policy.files.read),
                list(&spec.policy.files.write),
                view.hidden.iter().map(Into::into).collect(),
                guards.fixed.iter().map(Into::into).collect(),
            ],
            emulate: spec.emulate,
        }
    }

    /// That of a sandbox with the same rights over the host's files, and no other.
    pub fn spec(&self) -> Spec {
        let [read, write, hide, fixed] =
            self.paths.clone().map(|paths| paths.into_iter().map(PathBuf::from).collect::<Vec<_>>());
        let present =
            |paths: Vec<PathBuf>| paths.into_iter().filter(|path| path.exists()).map(PolicyPath).collect();
        let files = Files {
            read: present(read),
            write: present(write),
            hide: hide.into_iter().map(PolicyPath).collect(),
        };
        Spec {
            policy: Policy { files, ..self.policy.clone() },
            policy_files: fixed,
            workspace: self.workspace.clone().map(Into::into),
            emulate: self.emulate,
            ..Spec::default()
        }
    }

    fn writable(&self) -> impl Iterator<Item = &Path> {
        self.shares.iter().filter(|(_, is_writable)| *is_writable).map(|(path, _)| Path::new(path))
    }
}

/// It is locked while this lives. Dropping it leaves it for a recovery.
pub(crate) struct Folder {
    pub path: PathBuf,
    _lock: File,
}

fn directory(name: &str) -> Result<PathBuf> {
    let path = state_directory(PARENT)?.join(name);
    fs::create_dir_all(&path).step("make a place for the shares' disk").map(|()| path)
}

fn entries(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
}

impl Folder {
    fn lock(path: PathBuf) -> Option<Self> {
        let lock = File::open(&path).ok().filter(|lock| lock.try_lock().is_ok())?;
        // Its last holder may have moved it meanwhile.
        let inode = |found: io::Result<fs::Metadata>| {
            found.ok().map(|found| std::os::unix::fs::MetadataExt::ino(&found))
        };
        (inode(lock.metadata()) == inode(path.metadata())).then_some(Self { path, _lock: lock })
    }

    fn move_to(&mut self, path: PathBuf) -> io::Result<()> {
        fs::rename(&self.path, &path).map(|()| self.path = path)
    }

    /// The idle one that has this key, or else an empty one.
    pub fn take(key: &str) -> Result<Self> {
        let (step, name) = ("make a place for the shares' disk", cofferdam_wire::random_hex(8)?);
        let (idle, live) = (directory("idle")?, directory("live")?.join(&name));
        // Held so that no sweep sees a folder between its making and its locking.
        let turn = File::open(&idle).step(step)?;
        turn.lock().step(step)?;
        let mut folder = match Self::lock(idle.join(key)) {
            Some(folder) => folder,
            None => {
                fs::create_dir(idle.join(&name)).step(step)?;
                Self::lock(idle.join(name)).ok_or("it is locked").step(step)?
            }
        };
        folder.move_to(live).step(step).map(|()| folder)
    }

    /// Those that killed sandboxes left, with changes for a path within or above one of `shares`. Any that has none is removed.
    pub fn left_in(state: &State, shares: &[&Path]) -> Vec<(Self, Record)> {
        let mut found = Vec::new();
        for folder in entries(&state.path.join(PARENT).join("live")).filter_map(Self::lock) {
            let is_near =
                |own: &Path| shares.iter().any(|share| own.starts_with(share) || share.starts_with(own));
            let is_waiting = |record: &Record| {
                record.writable().next().is_some()
                    && !record.used.elapsed().is_ok_and(|age| age > WAITING_TIME)
            };
            match folder.record() {
                _ if !folder.has_index() => folder.remove(),
                Some(record) if record.writable().any(is_near) => found.push((folder, record)),
                Some(record) if !is_waiting(&record) => folder.remove(),
                _ => {}
            }
        }
        found.sort_by_key(|(_, record)| record.used);
        found
    }

    pub fn disk(&self) -> PathBuf {
        self.path.join("disk")
    }

    /// The gate's own directory.
    pub fn state(&self) -> PathBuf {
        self.path.join("gate")
    }

    /// No workload starts before there is one.
    pub fn has_index(&self) -> bool {
        self.state().join(cofferdam_mirror::INDEX).exists()
    }

    pub fn record(&self) -> Option<Record> {
        let record: Record = serde_json::from_slice(&fs::read(self.path.join(RECORD)).ok()?).ok()?;
        (record.version == VERSION).then_some(record)
    }

    pub fn write(&self, record: &Record) -> io::Result<()> {
        fs::create_dir_all(self.state())?;
        fs::write(self.path.join("draft"), serde_json::to_vec(record)?)?;
        fs::rename(self.path.join("draft"), self.path.join(RECORD))
    }

    /// Makes it as if it were new.
    pub fn clear(&self) -> io::Result<()> {
        remove_tree(&self.state())?;
        File::create(self.disk()).map(drop)
    }

    pub fn remove(self) {
        let _ = self.clear().and_then(|()| remove_tree(&self.path));
    }

    /// Keeps it for the next sandbox with this key, and drops the idle ones that are least likely to be wanted.
    pub fn keep(mut self, key: &str, record: Record) {
        let Ok(idle) = directory("idle") else { return self.remove() };
        let kept = self.write(&Record { used: SystemTime::now(), ..record });
        if kept.and_then(|()| self.move_to(idle.join(key))).is_err() {
            self.remove();
        }
        prune();
    }

    /// Returns where its disk is now.
    pub fn give_up(mut self) -> PathBuf {
        if let Ok(failed) = directory("failed") {
            let _ = self.move_to(failed.join(self.path.file_name().unwrap_or_default()));
        }
        self.disk()
    }
}

/// Removes the idle copies that are old, too many, or of a path that is gone.
pub fn prune() {
    let Ok(idle) = cofferdam_state::state_path().map(|state| state.join(PARENT).join("idle")) else { return };
    let Ok(turn) = File::open(&idle).and_then(|turn| turn.lock().map(|()| turn)) else { return };
    let used = |path: PathBuf| {
        let record = Folder::lock(path.clone()).and_then(|folder| folder.record());
        let record = record.filter(|record| record.shares.iter().all(|(share, _)| Path::new(share).exists()));
        (
            record
                .and_then(|record| record.used.elapsed().ok())
                .filter(|age| *age < IDLE_TIME)
                .unwrap_or(Duration::MAX),
            path,
        )
    };
    let mut all: Vec<_> = entries(&idle).map(used).collect();
    all.sort();
    for (rank, (age, path)) in all.into_iter().enumerate() {
        if rank >= MAX_IDLE || age == Duration::MAX {
            remove_unused(&path);
        }
    }
    drop(turn);
}
