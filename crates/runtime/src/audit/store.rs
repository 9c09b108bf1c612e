//! The directory of logs, and how many it keeps.

use std::fs::File;
use std::io::{self, BufReader};
use std::os::fd::OwnedFd;
use std::time::{SystemTime, UNIX_EPOCH};

use cofferdam_wire::{Failure, Result, Step};
use rustix::fs::{AtFlags, Dir, Mode, OFlags};
use serde_json::Value;

use super::chain::records;
use crate::state::State;

/// With the cap on each log's size, this bounds the directory.
const MAX_LOGS: usize = 500;

/// Logs are named `START-ID.jsonl`, where START is in microseconds since 1970, so they sort by age.
pub struct Store(OwnedFd);

impl Store {
    pub fn open() -> Result<Self> {
        Self::within(&State::locate()?)
    }

    pub(crate) fn within(state: &State) -> Result<Self> {
        state.directory("logs").map(Self)
    }

    pub(crate) fn for_trials(state: &State) -> Result<Self> {
        state.directory("selftest-logs").map(Self)
    }

    /// The file stays locked while it is open, which keeps it from being pruned.
    pub(super) fn create(&self, id: &str) -> io::Result<File> {
        let start = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_micros();
        let file =
            self.file(&format!("{start:017}-{id}.jsonl"), OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)?;
        file.lock()?;
        Ok(file)
    }

    /// Removes the oldest finished logs beyond the limit.
    pub(crate) fn prune(&self) {
        for name in self.newest_first().unwrap_or_default().iter().skip(MAX_LOGS) {
            if self.file(name, OFlags::RDONLY).is_ok_and(|file| file.try_lock().is_ok()) {
                let _ = rustix::fs::unlinkat(&self.0, name, AtFlags::empty());
            }
        }
    }

    /// The newest log of the sandbox with this id or name, or of any.
    pub fn find(&self, sandbox: Option<&str>) -> Result<File> {
        let names = self.newest_first().step("list the audit logs")?;
        let found = match sandbox {
            None => names.first(),
            Some(wanted) => {
                let by_id = names.iter().find(|name| name.ends_with(&format!("-{wanted}.jsonl")));
                by_id.or_else(|| {
                    names.iter().find(|name| self.sandbox_name(name).is_some_and(|name| name == wanted))
                })
            }
        };
        let name = found.ok_or_else(|| match sandbox {
            None => Failure::new("find a log", "there is none yet").remedy("run a sandbox first"),
            Some(wanted) => {
                Failure::new(format_args!("find the log of {wanted:?}"), "no kept log has that id or name")
                    .remedy("give an id, a --name, or the path of a log file")
            }
        })?;
        self.file(name, OFlags::RDONLY).step(format_args!("open the log {name}"))
    }

    fn sandbox_name(&self, log: &str) -> Option<String> {
        let first = records(BufReader::new(self.file(log, OFlags::RDONLY).ok()?)).next()?.ok()?;
        Some(serde_json::from_slice::<Value>(&first).ok()?.get("name")?.as_str()?.into())
    }

    fn newest_first(&self) -> io::Result<Vec<String>> {
        let is_log =
            |name: &&str| name.ends_with(".jsonl") && name.starts_with(|first: char| first.is_ascii_digit());
        let mut names = Vec::new();
        for entry in Dir::read_from(&self.0)? {
            names.extend(entry?.file_name().to_str().ok().filter(is_log).map(String::from));
        }
        names.sort_unstable_by(|a, b| b.cmp(a));
        Ok(names)
    }

    fn file(&self, name: &str, flags: OFlags) -> io::Result<File> {
        let flags = flags | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        Ok(rustix::fs::openat(&self.0, name, flags, Mode::RUSR | Mode::WUSR)?.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keeps_the_newest_logs_and_any_that_is_still_written() {
        let home = tempfile::tempdir().unwrap();
        let store = Store::within(&State { path: home.path().into() }).unwrap();
        let _live = store.create("live").unwrap();
        drop(store.create("old").unwrap());
        (0..MAX_LOGS).for_each(|index| drop(store.create(&index.to_string()).unwrap()));
        assert!(store.find(Some("old")).is_ok());

        store.prune();
        assert!(store.find(Some("old")).is_err());
        assert!(store.find(Some("live")).is_ok() && store.find(Some("0")).is_ok());
        assert_eq!(store.newest_first().unwrap().len(), MAX_LOGS + 1);
    }
}
