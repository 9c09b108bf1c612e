//! What applying did to the host, which tells that apart from the host's own edits.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use crate::place::clear_leftovers;
use cofferdam_workspace::tree::{Tree, changed_at};
use rustix::fs::{FileType, Stat};
use serde::{Deserialize, Serialize};

use crate::difference::Difference;
use crate::encoding;
use crate::paths::{parent, within};
use crate::version::{Found, Version};

#[derive(Default, Serialize, Deserialize)]
pub struct Ledger {
    #[serde(with = "encoding::keys")]
    paths: BTreeMap<PathBuf, Entry>,
    /// By inode, files that lost one of several names, which moved the change time of the others.
    linked: BTreeMap<u64, Version>,
    /// Directories that the host had renamed into place, until an apply wrote in them and so hid the sign of that.
    #[serde(default, with = "encoding::list")]
    moved: Vec<PathBuf>,
    /// Set from before an apply touches the host until it has ended.
    pub intent: Option<Intent>,
    /// The layer that was last reviewed.
    pub layer: String,
}

#[derive(Default, Serialize, Deserialize)]
struct Entry {
    /// What the first change replaced. A directory in which only entries changed has none.
    original: Option<Version>,
    /// What the host may have without having edited it.
    known: Vec<Version>,
    /// It was applied from another layer than the present one.
    is_earlier: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Intent {
    /// How the name begins under which each thing is made, beside its place.
    temporary: String,
    #[serde(with = "encoding::list")]
    paths: Vec<PathBuf>,
}

fn is_changed_since(stat: &Stat, since: SystemTime) -> bool {
    let since = since.duration_since(UNIX_EPOCH).unwrap_or_default();
    let (seconds, nanoseconds) = changed_at(stat);
    // Some filesystems keep only whole seconds.
    let fraction = if nanoseconds == 0 { 0 } else { since.subsec_nanos().into() };
    (seconds, nanoseconds) >= (since.as_secs().cast_signed(), fraction)
}

impl Ledger {
    pub fn knows(&self, path: &Path, version: &Version) -> bool {
        self.paths.get(path).is_some_and(|entry| entry.known.contains(version))
    }

    pub fn has_within(&self, top: &Path) -> bool {
        within(&self.paths, top).next().is_some()
    }

    pub fn created(&self, path: &Path) -> bool {
        self.paths.get(path).is_some_and(|entry| entry.original == Some(Version::Absent))
    }

    pub fn move_to(&mut self, layer: &str) {
        self.layer = layer.into();
        self.paths.values_mut().for_each(|entry| entry.is_earlier = true);
    }

    pub fn created_from_this_layer(&self, path: &Path) -> bool {
        self.created(path) && self.paths.get(path).is_some_and(|entry| !entry.is_earlier)
    }

    pub fn originals(&self) -> impl Iterator<Item = (&PathBuf, &Version)> {
        self.paths.iter().filter_map(|(path, entry)| Some((path, entry.original.as_ref()?)))
    }

    /// Whether what the host has is its own work from `since` on.
    pub fn is_edited(&self, path: &Path, found: &Found, since: SystemTime) -> bool {
        if self.knows(path, &found.version) {
            return false;
        }
        // A removal leaves no time behind, so it shows only where something was applied.
        let Some(stat) = &found.stat else { return self.paths.contains_key(path) };
        is_changed_since(stat, since) && self.linked.get(&stat.st_ino) != Some(&found.version)
    }

    /// Whether the host may have renamed a directory to this path, which leaves the times of its files as they were.
    /// A rename moves only the change time, and a change to its entries moves the modification time too.
    pub fn is_moved_in(&self, path: &Path, host: &Tree, since: SystemTime) -> bool {
        let is_marked = |stat: Stat| {
            FileType::from_raw_mode(stat.st_mode).is_dir()
                && is_changed_since(&stat, since)
                && (stat.st_ctime, stat.st_ctime_nsec) != (stat.st_mtime, stat.st_mtime_nsec)
                && !self.knows(path, &Version::directory(stat.st_mode))
        };
        path.parent().is_some()
            && (self.moved.iter().any(|moved| moved == path) || host.stat(path).is_ok_and(is_marked))
    }

    /// Owns up to every state that making these changes can leave. Returns the temporary name to use.
    pub fn intend(&mut self, changes: &[&Difference], host: &Tree, since: SystemTime) -> String {
        // Changing an entry moves its directory's change time.
        for above in changes.iter().map(|change| parent(&change.path)).collect::<BTreeSet<_>>() {
            if self.is_moved_in(above, host, since) && !self.moved.iter().any(|moved| moved == above) {
                self.moved.push(above.into());
            }
            let found = Found::at(host, above);
            if found.version.is_directory() && !self.is_edited(above, &found, since) {
                self.paths.entry(above.into()).or_default().known = vec![found.version];
            }
        }
        for change in changes {
            let Difference { path, old, new, .. } = change;
            let is_edited = self.is_edited(path, old, since);
            let shared =
                old.stat.filter(|stat| stat.st_nlink > 1 && !old.version.is_directory() && !is_edited);
            self.linked.extend(shared.map(|stat| (stat.st_ino, old.version.clone())));
            let entry = self.paths.entry(path.clone()).or_default();
            entry.original.get_or_insert_with(|| old.version.clone());
            entry.is_earlier = false;
            entry.known.push(new.applied());
            entry.known.extend((!is_edited).then(|| old.version.clone()));
            entry
                .known
                .extend((change.makes_directory() || change.removes_directory()).then_some(Version::Absent));
        }
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let temporary = format!(".cofferdam-{}-{:x}", std::process::id(), now.as_nanos());
        let paths = changes.iter().map(|change| change.path.clone()).collect();
        self.intent = Some(Intent { temporary: temporary.clone(), paths });
        temporary
    }

    /// Ends an apply, whole or cut short: clears what it left, and keeps of each path the state that came about.
    /// `made` says so for the paths that need no look.
    pub fn settle(&mut self, host: &Tree, made: impl Fn(&Path) -> Option<Version>) -> io::Result<()> {
        let Some(Intent { temporary, paths }) = self.intent.take() else { return Ok(()) };
        clear_leftovers(host, paths.iter().map(|path| parent(path)), &temporary)?;
        for path in paths {
            let now = made(&path).unwrap_or_else(|| Found::at(host, &path).version);
            if now.is_absent() && self.created(&path) && self.knows(&path, &now) {
                self.paths.remove(&path);
            } else if let Some(entry) = self.paths.get_mut(&path) {
                entry.known.retain(|version| *version == now);
                entry.known.dedup();
                // The host made it first.
                entry.original.take_if(|original| entry.known.is_empty() && original.is_absent());
            }
        }
        Ok(())
    }
}
