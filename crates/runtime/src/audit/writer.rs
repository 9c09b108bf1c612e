//! Writes one sandbox's log, within a bounded size.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use cofferdam_wire::{Failure, Result, Step};
use cofferdam_workspace::resolve;
use rustix::fs::OFlags;
use serde_json::{Value, json};

use super::Store;
use super::chain::{Chain, FIRST_BYTES};
use crate::quoted;

/// Each kind of record has its own room, so that a flood of one cannot hide another.
const BYTES_PER_KIND: usize = 1 << 20;
/// What the owner orders is never dropped. Past its room, the sandbox ends.
const ORDERED: [&str; 10] = [
    "egress.rules",
    "exec.start",
    "exec.exit",
    "file.copy",
    "egress.grant",
    "egress.revoke",
    "egress.expire",
    "snapshot.create",
    "sandbox.fork",
    "sandbox.rollback",
];
const ORDERED_BYTES: usize = 64 << 20;
/// Past its room, this many different records of a kind are still written once each, and then counted.
const MAX_TALLIES: usize = 1000;

/// The file of `--log`. An earlier log there is replaced only once the sandbox starts.
pub(crate) struct Copy {
    file: File,
    /// Set while the file is ours and empty, and so to be removed if the launch fails.
    made: Option<PathBuf>,
}

impl Copy {
    /// `untrusted` says whether a sandbox could have planted a link at some place.
    pub fn open(path: &Path, untrusted: impl Fn(&Path) -> bool) -> Result<Self> {
        let step = format_args!("write the log to {}", quoted(path));
        let refuse = |cause: &str| Err(Failure::new(step, cause).remedy("give --log another path"));
        if resolve(path).step(step)?.links.iter().any(|link| untrusted(link)) {
            return refuse("the path leads through a symbolic link in a directory that sandboxes write");
        }
        let existing = std::fs::metadata(path).ok();
        let is_stream = existing.as_ref().is_some_and(|file| !file.is_file());
        if is_stream && untrusted(path) {
            return refuse("it is not a regular file");
        }
        let mut options = File::options();
        options
            .read(!is_stream)
            .append(true)
            .create(true)
            .mode(0o600)
            .custom_flags(OFlags::NOCTTY.bits().cast_signed());
        let file = options
            .open(path)
            .step(step)
            .map_err(|error| error.remedy("give --log a path in a directory that you can write"))?;
        let copy = Self { file, made: existing.is_none().then(|| path.into()) };
        let mut start = [0; FIRST_BYTES.len()];
        if !is_stream && copy.file.read_at(&mut start, 0).step(step)? > 0 && start != FIRST_BYTES {
            return refuse("a file that is not an audit log is there");
        }
        if !is_stream && matches!(copy.file.try_lock(), Err(std::fs::TryLockError::WouldBlock)) {
            return refuse("another sandbox is writing its log there");
        }
        Ok(copy)
    }
}

impl Drop for Copy {
    fn drop(&mut self) {
        let _ = self.made.as_ref().map(std::fs::remove_file);
    }
}

#[derive(Default)]
struct Room {
    used: usize,
    /// By their JSON text, the records that came after the room was full, and how often they came again.
    repeats: BTreeMap<String, (Value, u64)>,
    dropped: u64,
}

pub(crate) struct Log {
    chain: Chain,
    file: File,
    copy: Option<Copy>,
    rooms: BTreeMap<&'static str, Room>,
}

impl Log {
    pub fn start(store: &Store, id: &str, mut copy: Option<Copy>, fields: Value) -> Result<Self> {
        let file = failed(store.create(id))?;
        if let Some(copy) = &mut copy {
            copy.made = None;
            if failed(copy.file.metadata())?.is_file() {
                failed(copy.file.set_len(0))?;
            }
        }
        let mut log = Self { chain: Chain::new(id), file, copy, rooms: BTreeMap::new() };
        log.write("sandbox.start", fields)?;
        Ok(log)
    }

    pub fn record(&mut self, kind: &'static str, fields: Value) -> Result<()> {
        let room = self.rooms.entry(kind).or_default();
        if ORDERED.contains(&kind) {
            if room.used >= ORDERED_BYTES {
                return Err(Failure::new(
                    "write the audit log",
                    format_args!("it is full of {kind} records"),
                )
                .remedy("start another sandbox"));
            }
        } else if room.used >= BYTES_PER_KIND {
            let text = fields.to_string();
            if let Some((_, count)) = room.repeats.get_mut(&text) {
                *count += 1;
                return Ok(());
            } else if room.repeats.len() == MAX_TALLIES || room.used >= 2 * BYTES_PER_KIND {
                room.dropped += 1;
                return Ok(());
            }
            room.repeats.insert(text, (fields.clone(), 0));
        }
        let written = self.write(kind, fields)?;
        self.rooms.entry(kind).or_default().used += written;
        Ok(())
    }

    pub fn finish(mut self, fields: Value) -> Result<()> {
        for (kind, room) in std::mem::take(&mut self.rooms) {
            for (mut fields, count) in room.repeats.into_values().filter(|(_, count)| *count > 0) {
                fields["count"] = count.into();
                self.write(kind, fields)?;
            }
            if room.dropped > 0 {
                self.write("log.dropped", json!({ "of": kind, "count": room.dropped }))?;
            }
        }
        self.write("sandbox.exit", fields).map(drop)
    }

    fn write(&mut self, kind: &str, fields: Value) -> Result<usize> {
        let line = self.chain.seal(kind, fields);
        for mut file in std::iter::once(&self.file).chain(self.copy.as_ref().map(|copy| &copy.file)) {
            failed(file.write_all(line.as_bytes()))?;
        }
        Ok(line.len())
    }
}

fn failed<T>(result: io::Result<T>) -> Result<T> {
    result
        .step("write the audit log")
        .map_err(|error| error.remedy("free space for it, or set COFFERDAM_HOME to a disk that has some"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::audit::{Verdict, verify};
    use crate::state::State;

    #[test]
    fn a_flood_is_counted_and_hides_no_other_kind() {
        let home = tempfile::tempdir().unwrap();
        let store = Store::within(&State { path: home.path().into() }).unwrap();
        let mut log = Log::start(&store, "id", None, json!({})).unwrap();
        for index in 0..40_000 {
            log.record("egress.deny", json!({ "host": "a.test", "port": index % 2000 })).unwrap();
        }
        log.record("egress.allow", json!({ "host": "b.test" })).unwrap();
        log.finish(json!({})).unwrap();

        let text = io::read_to_string(store.find(None).unwrap()).unwrap();
        assert!(text.len() < 2 * BYTES_PER_KIND && text.contains("b.test"));
        assert!(matches!(verify(text.as_bytes()).unwrap(), Verdict::Intact { .. }));
        let records = text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        let denials =
            records.filter(|record| record["kind"] == "egress.deny" || record["of"] == "egress.deny");
        assert_eq!(denials.map(|record| record["count"].as_u64().unwrap_or(1)).sum::<u64>(), 40_000);
    }
}
