//! How long logs are kept, and how much of them.

use std::time::Duration;
use std::{fs, io};

use cofferdam_policy::{Age, Size, defaults};
use cofferdam_wire::{Failure, Result, Step};
use serde::{Deserialize, Serialize};

use super::Store;
use crate::quoted;

const FILE: &str = ".retention.json";
/// Its time is that of the last pruning.
const PRUNED: &str = ".pruned";
/// Pruning looks at every log, so a launch does it only this often.
const PRUNE_INTERVAL: Duration = Duration::from_hours(1);
const VERSION: u32 = 1;

/// For one owner: the caller, or one tenant of a server.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Retention {
    /// Since a log's last record.
    pub age: Age,
    /// Of all the owner's logs together.
    pub size: Size,
}

impl Default for Retention {
    fn default() -> Self {
        Self { age: defaults::LOG_RETENTION, size: defaults::LOG_RETENTION_SIZE }
    }
}

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    #[serde(flatten)]
    retention: Retention,
}

impl Store {
    /// What `cofferdam log keep` has set.
    pub fn retention(&self) -> Result<Retention> {
        let path = self.path.join(FILE);
        let damaged = |cause: String| {
            Failure::new(format_args!("read {}", quoted(&path)), cause)
                .remedy("no log is removed until you run `cofferdam log keep --age AGE --size SIZE`")
        };
        match fs::read(&path).and_then(|bytes| Ok(serde_json::from_slice(&bytes)?)) {
            Ok(Stored { version: VERSION, retention }) => Ok(retention),
            Ok(_) => Err(damaged("a later release wrote it".into())),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Retention::default()),
            Err(error) => Err(damaged(format!("it is damaged ({error})"))),
        }
    }

    /// Also prunes by it, and returns how many logs that removed.
    pub fn set_retention(&self, retention: Retention) -> Result<usize> {
        // First, so that a lower limit makes room on a full disk.
        let removed = self.prune(retention);
        let stored = Stored { version: VERSION, retention };
        let write = || crate::files::replace(&self.path.join(FILE), &serde_json::to_vec(&stored)?);
        write().step(format_args!("write {}", quoted(&self.path.join(FILE)))).map(|()| removed)
    }

    /// Prunes by the stored retention, unless that was done within the hour.
    pub fn prune_if_due(&self) -> Result<()> {
        let marker = self.path.join(PRUNED);
        let age =
            marker.metadata().and_then(|marker| marker.modified()).ok().and_then(|time| time.elapsed().ok());
        if age.is_some_and(|age| age < PRUNE_INTERVAL) {
            return Ok(());
        }
        let _ = fs::File::create(marker);
        self.retention().map(|retention| _ = self.prune(retention))
    }

    /// Removes the finished logs that are too old, and then the oldest until the rest fit. Returns how many.
    pub fn prune(&self, Retention { age, size }: Retention) -> usize {
        let (mut logs, mut removed) = (Vec::new(), 0);
        for segments in self.logs().unwrap_or_default().into_values() {
            let files: Vec<_> = segments.iter().flat_map(|segment| segment.symlink_metadata()).collect();
            let bytes: u64 = files.iter().map(|file| file.len().next_multiple_of(4096)).sum();
            logs.extend(
                files.iter().flat_map(fs::Metadata::modified).max().map(|last| (last, bytes, segments)),
            );
        }
        logs.sort();
        let mut total: u64 = logs.iter().map(|(_, bytes, _)| bytes).sum();
        for (last, bytes, segments) in logs {
            if total <= size.bytes() && last.elapsed().unwrap_or_default() <= age.duration() {
                break;
            }
            if fs::File::open(&segments[0]).is_ok_and(|first| first.try_lock().is_ok()) {
                for segment in segments {
                    let _ = fs::remove_file(segment);
                }
                (total, removed) = (total - bytes, removed + 1);
            }
        }
        removed
    }
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;
    use crate::directory::State;

    #[test]
    fn logs_go_by_age_and_size_but_never_while_they_are_written() {
        let home = tempfile::tempdir().unwrap();
        let store = Store::within(&State { path: home.path().into() }, None).unwrap();
        let logs = [("live", 9), ("old", 8), ("large", 3), ("first", 2), ("last", 1)].map(|(id, days)| {
            let mut log = store.create(id).unwrap();
            log.write(&vec![b'x'; if id == "large" { 2 << 20 } else { 1 }]).unwrap();
            let time = SystemTime::now() - Duration::from_hours(24 * days);
            fs::File::open(&log.first).unwrap().set_modified(time).unwrap();
            (id == "live").then_some(log)
        });
        let kept_with = |age: &str, size: &str| {
            store.prune(Retention { age: age.parse().unwrap(), size: size.parse().unwrap() });
            let mut ids = vec!["live", "old", "large", "first", "last"];
            ids.retain(|id| store.find(Some(id)).is_ok());
            ids.join(" ")
        };
        assert_eq!(kept_with("10d", "3M"), "live old large first last");
        assert_eq!(kept_with("7d", "3M"), "live large first last");
        assert_eq!(kept_with("7d", "1M"), "live first last");
        drop(logs);
        assert_eq!(kept_with("7d", "1M"), "first last");
    }
}
