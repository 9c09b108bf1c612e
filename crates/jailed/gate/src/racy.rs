//! Keeps an edit that git could miss from being lost.
//!
//! Git knows a file by its size and the second of its last change. Whichever git writes the index next must mark a file
//! that changed again within that second. The host's git does not, if the sandbox's recorded other owners or inodes.
//! The sandbox's git then takes the file for unchanged, and a checkout overwrites it. So such a file gets the next second as its time.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use cofferdam_tree::journal;
use cofferdam_workspace::tree::Tree;
use rustix::fs::{OFlags, Timespec, Timestamps, UTIME_OMIT};

use crate::files::{self, kind_of};

#[derive(Default)]
pub(crate) struct RacyFiles {
    /// In which an index was last written.
    second: i64,
    /// By path, the size and the second that each had before it changed again in that second.
    suspects: BTreeMap<PathBuf, (i64, i64)>,
}

/// The clock that gives files their times may be this far behind.
const LAG: Duration = Duration::from_millis(20);

fn now() -> Duration {
    UNIX_EPOCH.elapsed().unwrap_or_default()
}

impl RacyFiles {
    pub fn next_due(&self) -> Option<Duration> {
        let (_, (_, modified)) = self.suspects.first_key_value()?;
        let next = Duration::from_secs(modified.unsigned_abs() + 1) + LAG;
        Some(next.saturating_sub(now()).min(Duration::from_secs(1)))
    }

    /// Call it before the host's `path` is written, replaced or removed.
    pub fn watch(&mut self, host: &Tree, path: &Path) {
        if path.iter().any(|name| name == ".git") {
            if path.ends_with("index") {
                self.second = now().as_secs().cast_signed();
            }
            // The sandbox's git marks them by itself.
            if let Some(top) = path.ancestors().nth(2).filter(|_| path.ends_with(".git/index")) {
                self.suspects.retain(|suspect, _| !suspect.starts_with(top));
            }
        } else if let seconds = (now().saturating_sub(LAG).as_secs().cast_signed()..=self.second)
            && !seconds.is_empty()
            && let Ok(stat) = host.stat(path)
            && kind_of(&stat).is_file()
            && seconds.contains(&stat.st_mtime)
        {
            self.suspects.entry(path.into()).or_insert((stat.st_size, stat.st_mtime));
        }
    }

    /// Call it once their second is over, or the sandbox is.
    pub fn date(&mut self, host: &Tree, journal: &mut journal::Writer) {
        for (path, (size, modified)) in std::mem::take(&mut self.suspects) {
            let is_racy = host.stat(&path).is_ok_and(|stat| {
                kind_of(&stat).is_file() && (stat.st_size, stat.st_mtime) == (size, modified)
            });
            if is_racy && let Ok(file) = files::open(host, &path, OFlags::RDONLY | OFlags::NONBLOCK) {
                journal.keep(host, &path);
                let last_modification = Timespec { tv_sec: modified + 1, tv_nsec: 0 };
                let last_access = Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT };
                let _ = rustix::fs::futimens(file, &Timestamps { last_access, last_modification });
            }
        }
    }
}
