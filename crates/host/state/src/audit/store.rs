//! The directories of logs: the caller's own, and one for each of a server's tenants.

use std::collections::BTreeMap;
use std::io;
use std::io::BufReader;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use cofferdam_wire::{Failure, Result, Step};
use serde_json::Value;

use super::chain::records;
use super::segments::{Reader, SUFFIX, Writer, log_of};
use crate::directory::State;
use crate::quoted;

const LOGS: &str = "logs";
const TENANTS: &str = "tenants";
/// Between a removed tenant's name and the time of its removal.
pub const RETIRED: char = '@';

/// Logs are named `START-ID`, where START is in microseconds since 1970, so they sort by age.
pub struct Store {
    pub(super) path: PathBuf,
}

impl Store {
    /// The caller's own logs, or those of a tenant.
    pub fn open(tenant: Option<&str>) -> Result<Self> {
        Self::within(&State::locate()?, tenant)
    }

    pub fn within(state: &State, tenant: Option<&str>) -> Result<Self> {
        let own = Self::named(state, LOGS)?;
        tenant.map_or(Ok(own), |tenant| Self::named(state, &format!("{LOGS}/{TENANTS}/{tenant}")))
    }

    pub fn for_trials(state: &State) -> Result<Self> {
        Self::named(state, "selftest-logs")
    }

    fn named(state: &State, name: &str) -> Result<Self> {
        state.directory(name).map(|_| Self { path: state.path.join(name) })
    }

    /// The stores of tenants that lie within this one, by name.
    pub fn tenants(&self) -> Vec<(String, Self)> {
        let entries = std::fs::read_dir(self.path.join(TENANTS)).into_iter().flatten().flatten();
        entries
            .filter_map(|entry| Some((entry.file_name().into_string().ok()?, Self { path: entry.path() })))
            .collect()
    }

    pub(super) fn create(&self, id: &str) -> io::Result<Writer> {
        let start = UNIX_EPOCH.elapsed().unwrap_or_default().as_micros();
        Writer::create(self.path.join(format!("{start:017}-{id}{SUFFIX}")))
    }

    /// The newest log of the sandbox with this id or name, or of any. Tenants' logs within this store count too.
    pub fn find(&self, sandbox: Option<&str>) -> Result<Reader> {
        let mut logs = self.logs().step("list the audit logs")?;
        for (_, tenant) in self.tenants() {
            logs.extend(tenant.logs().unwrap_or_default());
        }
        let newest_first = || logs.iter().rev();
        let found = match sandbox {
            None => newest_first().next(),
            Some(wanted) => newest_first()
                .find(|(name, _)| name.split_once('-').is_some_and(|(_, id)| id == wanted))
                .or_else(|| {
                    newest_first().find(|(_, segments)| sandbox_name(&segments[0]).as_deref() == Some(wanted))
                }),
        };
        let (_, segments) = found.ok_or_else(|| match sandbox {
            None => Failure::new("find a log", "there is none yet").remedy("run a sandbox first"),
            Some(wanted) => {
                Failure::new(format_args!("find the log of {wanted:?}"), "no kept log has that id or name")
                    .remedy("give an id, a --name, or the path of a log file")
            }
        })?;
        Reader::open(&segments[0]).step(format_args!("open the log {}", quoted(&segments[0])))
    }

    /// The first segments of this store's own logs, oldest first. With an `id` they are only that sandbox's, which has
    /// a log for each start. With `since` they are only those that may have a record from then on.
    pub fn search(&self, id: Option<&str>, since: Option<SystemTime>) -> Result<Vec<PathBuf>> {
        let is_recent = |segments: &[PathBuf]| {
            let written = || segments.last()?.metadata().ok()?.modified().ok();
            // A file's time comes from a coarser clock than a record's.
            since.and_then(|since| Some(written()? + Duration::from_secs(2) >= since)).unwrap_or(true)
        };
        let logs = self.logs().step("list the audit logs")?.into_iter().filter(|(name, segments)| {
            id.is_none_or(|id| name.split_once('-').is_some_and(|(_, its)| its == id)) && is_recent(segments)
        });
        Ok(logs.filter_map(|(_, segments)| segments.into_iter().next()).collect())
    }

    /// Keeps a removed tenant's logs under a name that no tenant can have, and returns that.
    pub fn retire(&self, tenant: &str) -> Result<Option<String>> {
        let now = humantime::format_rfc3339_millis(SystemTime::now());
        let (parent, name) = (self.path.join(TENANTS), format!("{tenant}{RETIRED}{now}"));
        match std::fs::rename(parent.join(tenant), parent.join(&name)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            moved => moved.step(format_args!("set the logs of {tenant} aside")).map(|()| Some(name)),
        }
    }

    /// By name, each log's segments in order.
    pub(super) fn logs(&self) -> io::Result<BTreeMap<String, Vec<PathBuf>>> {
        let mut logs = BTreeMap::<_, Vec<_>>::new();
        for entry in std::fs::read_dir(&self.path)? {
            let entry = entry?;
            if let Some(name) = entry.file_name().to_str().and_then(log_of)
                && entry.file_type().is_ok_and(|kind| kind.is_file())
            {
                logs.entry(name.into()).or_default().push(entry.path());
            }
        }
        for segments in logs.values_mut() {
            segments.sort();
        }
        Ok(logs)
    }
}

fn sandbox_name(log: &Path) -> Option<String> {
    let first = records(BufReader::new(Reader::open(log).ok()?)).next()?.ok()?;
    Some(serde_json::from_slice::<Value>(&first).ok()?.get("name")?.as_str()?.into())
}
