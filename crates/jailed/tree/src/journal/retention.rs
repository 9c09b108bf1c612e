//! How much is kept for one directory, and what goes first.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use cofferdam_workspace::tree::Tree;
use rustix::fs::{AtFlags, OFlags};

use super::{LOG, PACKS};
use crate::version::open_file;

/// Of all the journals of one directory.
pub(super) const MAX_BYTES: u64 = 2 << 30;
/// Of one journal's files in ignored directories. A build replaces many, and waits for each copy.
pub(super) const MAX_IGNORED_BYTES: u64 = 256 << 20;
const MAX_JOURNALS: usize = 100;
const MAX_AGE: Duration = Duration::from_hours(7 * 24);

pub(super) fn new_name(id: &str) -> PathBuf {
    format!("{:020}-{id}", SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos()).into()
}

/// The names of the journals, oldest first.
pub fn list(journals: &Tree) -> Vec<PathBuf> {
    let entries = journals.list("".as_ref()).map(|listing| listing.entries).unwrap_or_default();
    let mut names: Vec<_> = entries.into_iter().map(|(name, _)| PathBuf::from(name)).collect();
    names.sort();
    names
}

/// Runs `act` unless the journal is being written or undone.
fn if_idle(journals: &Tree, name: &Path, act: impl FnOnce()) {
    let log = open_file(journals, &name.join(LOG)).ok();
    if log.as_ref().is_none_or(|(log, _)| log.try_lock().is_ok()) {
        act();
    }
}

fn remove_file(journals: &Tree, name: &Path, file: impl rustix::path::Arg) {
    let _ = journals
        .reach(name, OFlags::PATH)
        .and_then(|directory| rustix::fs::unlinkat(directory, file, AtFlags::empty()));
}

pub(super) fn remove(journals: &Tree, name: &Path) {
    for (file, _) in journals.list(name).map(|listing| listing.entries).unwrap_or_default() {
        remove_file(journals, name, file);
    }
    let _ = journals
        .reach("".as_ref(), OFlags::PATH)
        .and_then(|top| rustix::fs::unlinkat(top, name, AtFlags::REMOVEDIR));
}

/// Removes the journals that are too old, or too many.
pub fn prune(journals: &Tree) {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    let names = list(journals);
    for (index, name) in names.iter().enumerate() {
        let written =
            journals.stat(&name.join(LOG)).or_else(|_| journals.stat(name)).map_or(0, |stat| stat.st_mtime);
        if index + MAX_JOURNALS <= names.len() || Duration::from_secs(written.unsigned_abs()) + MAX_AGE < now
        {
            if_idle(journals, name, || remove(journals, name));
        } else {
            break;
        }
    }
}

fn size_of(journals: &Tree, name: &Path, files: &[&str]) -> u64 {
    files
        .iter()
        .flat_map(|file| journals.stat(&name.join(file)))
        .map(|stat| stat.st_size.unsigned_abs())
        .sum()
}

/// Drops others' ignored files, oldest first, until the journals but `own` take at most `limit`. With `drops_all`, whole
/// journals go next. Returns what they take then.
pub(super) fn make_room(journals: &Tree, own: &Path, limit: u64, drops_all: bool) -> u64 {
    let (mut others, all) = (list(journals), [LOG, PACKS[0], PACKS[1]]);
    others.retain(|name| name != own);
    let mut total = others.iter().map(|name| size_of(journals, name, &all)).sum();
    for is_whole in [false, true].into_iter().take(1 + usize::from(drops_all)) {
        for name in &others {
            if total <= limit {
                return total;
            }
            if_idle(journals, name, || {
                total =
                    total.saturating_sub(size_of(journals, name, if is_whole { &all } else { &all[2..] }));
                if is_whole { remove(journals, name) } else { remove_file(journals, name, PACKS[1]) }
            });
        }
    }
    total
}
