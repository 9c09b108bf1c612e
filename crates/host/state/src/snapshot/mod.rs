//! Snapshots on the disk: a directory of parts, and a manifest with their sums. `docs/snapshots.md` gives the format.

mod draft;
pub mod sparse;

use std::collections::BTreeMap;
use std::fs;
use std::fs::File;
use std::io::{BufReader, Seek};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use cofferdam_archive::Readable;
use cofferdam_wire::{Failure, Result, Step};
pub use draft::Draft;
use serde::{Deserialize, Serialize};

use self::sparse::{Sum, scan};
use crate::registry::{Folder, check_name, remove_unused};

const VERSION: u32 = 1;
pub const MANIFEST: &str = "manifest.json";
/// What the name of a paused sandbox's snapshot starts with.
pub const PAUSED: &str = "paused";
/// The part with the sandbox's files: an archive, or a microVM's disk. The others make up its memory.
pub const FILES: &str = "files";

#[derive(Clone, Serialize, Deserialize)]
pub struct Manifest {
    version: u32,
    pub created: SystemTime,
    /// What can run the memory. Without memory there is none.
    engine: Option<String>,
    pub parts: BTreeMap<String, Sum>,
}

impl Manifest {
    pub fn drop_memory(&mut self) {
        self.engine = None;
        self.parts.retain(|name, _| name == FILES);
    }

    pub fn read(directory: &Path) -> std::result::Result<Self, String> {
        let text = fs::read(directory.join(MANIFEST))
            .map_err(|error| format!("its manifest cannot be read ({error})"))?;
        let value: serde_json::Value = serde_json::from_slice(&text).unwrap_or_default();
        if value["version"].as_u64().is_some_and(|version| version > VERSION.into()) {
            return Err("a later release wrote it".into());
        }
        let whole = serde_json::from_value::<Self>(value)
            .ok()
            .filter(|manifest| manifest.parts.keys().all(|name| check_name(name).is_ok()));
        whole.ok_or_else(|| "its manifest is corrupt".into())
    }
}

/// How much of a snapshot to take or to restore.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Depth {
    Whole,
    FilesOnly,
    /// The files, as far as they can be read, whatever their checksum.
    Salvage,
}

/// A snapshot that has been checked. It is not removed while this lives.
pub struct Restoring {
    /// As `SANDBOX/NAME`.
    pub title: String,
    pub path: PathBuf,
    /// Set if the memory is to be restored.
    pub engine: Option<String>,
    pub parts: Vec<String>,
    pub depth: Depth,
    _lock: File,
}

fn without_memory(failure: Failure) -> Failure {
    failure
        .of_kind(cofferdam_wire::ErrorKind::MemoryUnusable)
        .remedy("pass --files-only to get its files without its processes")
}

impl Restoring {
    pub fn open(folder: &Folder, name: &str, depth: Depth) -> Result<Self> {
        let (path, step) = (find(folder, name)?, format_args!("restore the snapshot {name}"));
        let lock = File::open(&path).and_then(|lock| lock.lock_shared().map(|()| lock)).step(step)?;
        let title = format!("{}/{name}", folder.id());
        let mut restoring = Self { title, path, engine: None, parts: Vec::new(), depth, _lock: lock };
        if depth == Depth::Salvage {
            return Ok(restoring);
        }
        let salvage = "pass --salvage to get what can still be read of its files";
        let manifest =
            Manifest::read(&restoring.path).step(step).map_err(|failure| failure.remedy(salvage))?;
        let is_whole = |part: &str| {
            File::open(restoring.path.join(part))
                .and_then(|file| scan(&file, None))
                .ok()
                .is_some_and(|sum| manifest.parts.get(part) == Some(&sum))
        };
        let wanted =
            manifest.parts.keys().filter(|part| *part != FILES && depth == Depth::Whole).map(String::as_str);
        if let Some(part) = [FILES].into_iter().chain(wanted).find(|part| !is_whole(part)) {
            let cause = format!("it is corrupt: its part `{part}` does not match its checksum");
            let failure = Failure::new(step, cause);
            return Err(if part == FILES { failure.remedy(salvage) } else { without_memory(failure) });
        }
        (restoring.engine, restoring.parts) =
            (manifest.engine.filter(|_| depth == Depth::Whole), manifest.parts.into_keys().collect());
        Ok(restoring)
    }

    pub fn part(&self, name: &str) -> Result<File> {
        File::open(self.path.join(name)).step(format_args!("open the snapshot's {name}"))
    }

    /// The size that the manifest gives a part, or 0.
    pub fn recorded_bytes(&self, part: &str) -> u64 {
        Manifest::read(&self.path)
            .ok()
            .and_then(|manifest| Some(manifest.parts.get(part)?.bytes))
            .unwrap_or(0)
    }

    /// An engine is a list of what the memory depends on, which a later release may make longer.
    pub fn check_engine(&self, present: &str) -> Result<()> {
        let fits = |saved: &str| {
            present.strip_prefix(saved).is_some_and(|more| more.is_empty() || more.starts_with(';'))
        };
        match self.engine.as_ref().filter(|saved| !fits(saved)) {
            None => Ok(()),
            Some(saved) => {
                let cause = format!(
                    "it is incompatible: it was made by {}, and this is {present}",
                    cofferdam_policy::printable(saved.as_bytes(), 200)
                );
                Err(without_memory(Failure::new("restore the snapshot's memory", cause)))
            }
        }
    }
}

/// What a salvage would get of a snapshot's files, in words, unless they are intact. With nothing to get, it fails.
pub fn assess_damage(folder: &Folder, name: &str, is_disk: bool) -> Result<Option<String>> {
    let (snapshot, step) =
        (Restoring::open(folder, name, Depth::Salvage)?, format!("salvage the snapshot {name}"));
    let nothing = || {
        Failure::new(&step, "none of its files can be read").remedy(format!(
            "the sandbox is as it was; `cofferdam snapshot ls {}` lists its others",
            folder.id()
        ))
    };
    let mut part = snapshot.part(FILES).map_err(|_| nothing())?;
    let sum = scan(&part, None).step(&step)?;
    if Manifest::read(&snapshot.path).is_ok_and(|manifest| manifest.parts.get(FILES) == Some(&sum)) {
        return Ok(None);
    }
    let state = if is_disk {
        match snapshot.recorded_bytes(FILES).saturating_sub(sum.bytes) {
            _ if sum.bytes == 0 => return Err(nothing()),
            0 => "its disk cannot be verified, so any file may be missing or wrong".into(),
            lost => {
                format!("the last {lost} bytes of its disk are gone, so any file may be missing or wrong")
            }
        }
    } else {
        part.rewind().step(&step)?;
        match cofferdam_archive::measure_readable(BufReader::new(part)) {
            Readable { files: 0, .. } => return Err(nothing()),
            Readable { files, has_end: true } => format!("its files, {files} in all, cannot be verified"),
            Readable { files, .. } => {
                format!("it breaks off after file number {files}, and any later ones are gone")
            }
        }
    };
    Ok(Some(format!("the snapshot {name} is damaged: {state}")))
}

fn find(folder: &Folder, name: &str) -> Result<PathBuf> {
    // A fork's snapshot has no name, and so has the leading dot of a draft.
    let path = check_name(name.trim_start_matches('.')).ok().map(|_| folder.snapshots().join(name));
    path.filter(|path| path.is_dir()).ok_or_else(|| {
        Failure::new(
            format_args!("find the snapshot `{}`", cofferdam_policy::printable(name.as_bytes(), 80)),
            "the sandbox has none of that name",
        )
        .of_kind(cofferdam_wire::ErrorKind::NotFound)
        .remedy(format!("see `cofferdam snapshot ls {}`", folder.id()))
    })
}

#[derive(Clone, Debug)]
pub struct Listed {
    pub name: String,
    pub created: SystemTime,
    pub has_memory: bool,
    /// On the disk.
    pub bytes: u64,
    /// Why its manifest cannot be used. The parts are checked only when they are restored.
    pub fault: Option<String>,
}

/// Oldest first.
pub fn list(folder: &Folder) -> Vec<Listed> {
    let describe = |entry: fs::DirEntry| {
        let (name, manifest) = (check_name(entry.file_name().to_str()?).ok()?, Manifest::read(&entry.path()));
        let bytes = fs::read_dir(entry.path())
            .ok()?
            .flatten()
            .flat_map(|part| part.metadata())
            .map(|part| part.blocks() * 512)
            .sum();
        let created = manifest
            .as_ref()
            .map(|manifest| manifest.created)
            .or_else(|_| entry.metadata()?.modified())
            .ok()?;
        let has_memory = manifest.as_ref().is_ok_and(|manifest| manifest.engine.is_some());
        Some(Listed { name, created, has_memory, bytes, fault: manifest.err() })
    };
    let mut all: Vec<_> =
        fs::read_dir(folder.snapshots()).into_iter().flatten().flatten().filter_map(describe).collect();
    all.sort_by_key(|snapshot| snapshot.created);
    all
}

/// The snapshots that pauses have made, oldest first.
pub fn list_paused(folder: &Folder) -> Vec<Listed> {
    list(folder).into_iter().filter(|listed| listed.name.starts_with(PAUSED)).collect()
}

/// Sandboxes that were restored from it go on: their memory stays mapped.
pub fn remove(folder: &Folder, name: &str) -> Result<()> {
    let (path, step) = (find(folder, name)?, format_args!("remove the snapshot {name}"));
    let gone = path.with_file_name(format!(".{}", cofferdam_wire::random_hex(6)?));
    File::open(&path).and_then(|lock| lock.lock().and_then(|()| fs::rename(path, &gone))).step(step)?;
    remove_unused(&gone);
    Ok(())
}
