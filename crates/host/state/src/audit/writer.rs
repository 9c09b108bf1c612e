//! Writes one sandbox's log. It leaves nothing out while there is room, and says when there is none.

use std::collections::BTreeMap;
use std::io;
use std::time::{Duration, Instant};

use cofferdam_events::Event;
use cofferdam_wire::{Failure, Result, Step};
use serde_json::Value;

use super::chain::Chain;
use super::{Copy, Store, escape_non_ascii, segments};
use crate::directory::name_full_disk;

/// Of each kind that may be summed, this much is written before repeats are summed.
const UNSUMMED_BYTES: u64 = 1 << 20;
/// The sums are written out when there are this many, and at this interval.
const MAX_TALLIES: usize = 1000;
const TALLY_TIME: Duration = Duration::from_secs(10);
/// Past the limit, for the owner's commands, and for what was under way as egress stopped.
const OVERRUN_BYTES: u64 = 64 << 20;
/// Set aside on the disk, so that the owner can still get work out when that is full.
const RESERVE_BYTES: u64 = 256 << 10;
/// What a command of the owner's must leave of that, for its end and the sandbox's.
const CLOSING_BYTES: u64 = 16 << 10;

/// Why the log has no room for more of a workload's doings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shortage {
    Limit,
    Disk,
}

pub struct Log {
    chain: Chain,
    segments: segments::Writer,
    copy: Option<Copy>,
    bytes: u64,
    max_bytes: u64,
    keeps_reserve: bool,
    is_disk_full: bool,
    unsummed_bytes: BTreeMap<&'static str, u64>,
    /// By kind and JSON text, repeated events and how many of them are yet to be written.
    tallies: BTreeMap<(&'static str, String), (Value, u64)>,
    tallied_since: Instant,
    dropped: BTreeMap<&'static str, u64>,
}

impl Log {
    pub fn start(
        store: &Store,
        id: &str,
        mut copy: Option<Copy>,
        max_bytes: u64,
        first: &Event,
    ) -> Result<Self> {
        let segments = in_store(store.create(id))?;
        in_copy(copy.as_mut().map_or(Ok(()), Copy::start))?;
        let mut log = Self {
            chain: Chain::new(id),
            segments,
            copy,
            bytes: 0,
            max_bytes,
            keeps_reserve: false,
            is_disk_full: false,
            unsummed_bytes: BTreeMap::new(),
            tallies: BTreeMap::new(),
            tallied_since: Instant::now(),
            dropped: BTreeMap::new(),
        };
        log.write(first.kind(), first.fields())?;
        Ok(log)
    }

    /// The first segment.
    pub fn path(&self) -> &std::path::Path {
        &self.segments.first
    }

    /// For a sandbox that holds work which its end would lose, or which must be settled at its end.
    pub fn keep_reserve(&mut self) {
        self.keeps_reserve = true;
        self.refill_reserve();
    }

    fn refill_reserve(&mut self) {
        self.is_disk_full = self.keeps_reserve
            && self.segments.reserved() < RESERVE_BYTES / 2
            && self.segments.reserve(RESERVE_BYTES).is_err();
    }

    pub fn shortage(&self) -> Option<Shortage> {
        if self.bytes >= self.max_bytes {
            Some(Shortage::Limit)
        } else {
            self.is_disk_full.then_some(Shortage::Disk)
        }
    }

    /// Refuses, with no harm done, a command of the owner's whose record would not fit.
    pub fn make_room(&mut self, event: &Event) -> Result<()> {
        let bytes = escape_non_ascii(&event.fields().to_string()).len() as u64 + CLOSING_BYTES;
        if self.bytes + bytes > self.max_bytes.saturating_add(OVERRUN_BYTES) {
            return Err(Failure::new("write the audit log", "it is full")
                .remedy("go on in a `cofferdam fork`, which has a log of its own"));
        }
        in_store(self.segments.reserve(bytes))
    }

    pub fn record(&mut self, event: &Event) -> Result<()> {
        let (kind, fields) = (event.kind(), event.fields());
        if event.may_be_summed() {
            return self.record_or_sum(kind, fields);
        }
        if self.bytes >= self.max_bytes.saturating_add(OVERRUN_BYTES) {
            *self.dropped.entry(kind).or_default() += 1;
            return Ok(());
        }
        self.write(kind, fields).map(drop)
    }

    fn record_or_sum(&mut self, kind: &'static str, fields: Value) -> Result<()> {
        let has_room = self.shortage().is_none();
        if has_room && self.unsummed_bytes.get(kind).is_none_or(|bytes| *bytes < UNSUMMED_BYTES) {
            let written = self.write(kind, fields)?;
            *self.unsummed_bytes.entry(kind).or_default() += written;
            return Ok(());
        }
        let key = (kind, fields.to_string());
        if let Some((_, count)) = self.tallies.get_mut(&key) {
            *count += 1;
        } else if has_room {
            if self.tallies.len() >= MAX_TALLIES {
                self.write_tallies()?;
            }
            self.write(kind, fields.clone())?;
            self.tallies.insert(key, (fields, 0));
        } else if self.tallies.len() < MAX_TALLIES {
            self.tallies.insert(key, (fields, 1));
        } else {
            *self.dropped.entry(kind).or_default() += 1;
        }
        Ok(())
    }

    /// Whether it has sums to write, or waits for room on the disk.
    pub fn needs_ticks(&self) -> bool {
        self.is_disk_full
            || self.shortage().is_none() && !(self.tallies.is_empty() && self.dropped.is_empty())
    }

    /// Call it soon after each record, and a few times a second while [`Self::needs_ticks`].
    pub fn tick(&mut self) -> Result<()> {
        self.refill_reserve();
        if self.tallied_since.elapsed() >= TALLY_TIME && self.shortage().is_none() {
            self.write_tallies()?;
        }
        Ok(())
    }

    /// On a full disk, the sums that do not fit become one for each kind.
    fn write_tallies(&mut self) -> Result<()> {
        self.tallied_since = Instant::now();
        for ((kind, _), (mut fields, count)) in std::mem::take(&mut self.tallies) {
            if count > 0 && self.is_disk_full && self.segments.reserved() < 2 * CLOSING_BYTES {
                *self.dropped.entry(kind).or_default() += count;
            } else if count > 0 {
                fields["count"] = count.into();
                self.write(kind, fields)?;
            }
        }
        for (kind, count) in std::mem::take(&mut self.dropped) {
            let dropped = Event::LogDropped { of: kind, count };
            self.write(dropped.kind(), dropped.fields())?;
        }
        Ok(())
    }

    pub fn finish(mut self, last: &Event) -> Result<()> {
        self.write_tallies()?;
        self.write(last.kind(), last.fields()).map(drop)
    }

    fn write(&mut self, kind: &str, fields: Value) -> Result<u64> {
        let line = self.chain.seal(kind, fields);
        in_store(self.segments.write(line.as_bytes()))?;
        in_copy(self.copy.as_mut().map_or(Ok(()), |copy| copy.write(line.as_bytes())))?;
        self.bytes += line.len() as u64;
        self.refill_reserve();
        Ok(line.len() as u64)
    }
}

fn in_store<T>(result: io::Result<T>) -> Result<T> {
    result.step("write the audit log").map_err(name_full_disk)
}

fn in_copy(result: io::Result<()>) -> Result<()> {
    result
        .step("write the audit log's copy")
        .map_err(|failure| failure.remedy("give --log a file on a disk with room"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::audit::{Verdict, verify};
    use crate::directory::State;

    fn start() -> Event {
        let (name, command, workspace, image, emulated, snapshot, warm) = Default::default();
        let (tenant, policy, layers, sees, webhook) = Default::default();
        Event::SandboxStart {
            name,
            command,
            workspace,
            image,
            emulated,
            snapshot,
            warm,
            tenant,
            policy,
            layers,
            sees,
            webhook,
        }
    }

    fn denial(port: u16) -> Event {
        Event::ConnectionDeny { host: "a.test".into(), port, reason: "no-rule" }
    }

    fn command(bytes: usize) -> Event {
        Event::ExecStart { job: String::new(), command: vec!["a".repeat(bytes)], detached: None }
    }

    fn written(max_bytes: u64, fill: impl FnOnce(&mut Log)) -> (Vec<Value>, usize) {
        let home = tempfile::tempdir().unwrap();
        let store = Store::within(&State { path: home.path().into() }, None).unwrap();
        let mut log = Log::start(&store, "id", None, max_bytes, &start()).unwrap();
        log.keep_reserve();
        fill(&mut log);
        log.finish(&Event::SandboxExit { status: 0, reason: "exited", error: None }).unwrap();
        let text = io::read_to_string(store.find(None).unwrap()).unwrap();
        assert!(matches!(verify(text.as_bytes()).unwrap(), Verdict::Intact { .. }));
        let segments = store.logs().unwrap().into_values().flatten().count();
        (text.lines().map(|line| serde_json::from_str(line).unwrap()).collect(), segments)
    }

    fn count(records: &[Value], is_wanted: impl Fn(&Value) -> bool) -> u64 {
        records
            .iter()
            .filter(|record| is_wanted(record))
            .map(|record| record["count"].as_u64().unwrap_or(1))
            .sum()
    }

    #[test]
    fn only_identical_denials_are_summed() {
        let (records, _) = written(1 << 30, |log| {
            for port in 0..12_000 {
                log.record(&denial(65535)).unwrap();
                log.record(&denial(port)).unwrap();
            }
        });
        assert_eq!(count(&records, |record| record["port"] == 65535), 12_000);
        assert_eq!(
            records.iter().filter(|record| record["port"].as_u64().is_some_and(|port| port < 65535)).count(),
            12_000
        );
        assert!(records.len() < 16_000);
    }

    #[test]
    fn the_chain_runs_through_the_segments() {
        let (records, segments) = written(1 << 30, |log| {
            for _ in 0..17 {
                log.record(&command(1 << 20)).unwrap();
            }
        });
        assert_eq!((records.len(), segments), (19, 2));
    }

    #[test]
    fn a_reader_skips_whole_segments() {
        let home = tempfile::tempdir().unwrap();
        let store = Store::within(&State { path: home.path().into() }, None).unwrap();
        let mut log = Log::start(&store, "id", None, 1 << 30, &start()).unwrap();
        (0..18).for_each(|_| log.record(&command(1 << 20)).unwrap());
        for (wanted, is_skipped) in [(3, false), (18, true), (99, true)] {
            let mut reader = store.find(None).unwrap();
            let reached = reader.skip_towards(wanted);
            let next = crate::audit::records(io::BufReader::new(reader)).next().unwrap().unwrap();
            assert_eq!(serde_json::from_slice::<Value>(&next).unwrap()["seq"], reached);
            assert!(reached <= wanted && (reached > 0) == is_skipped);
        }
    }

    #[test]
    fn a_full_log_says_so_and_still_takes_the_owners_commands() {
        let (records, _) = written(10_000, |log| {
            assert_eq!(log.shortage(), None);
            for port in 0..3000 {
                log.record(&denial(port)).unwrap();
            }
            assert_eq!(log.shortage(), Some(Shortage::Limit));
            log.make_room(&command(0)).and_then(|()| log.record(&command(0))).unwrap();
        });
        assert_eq!(
            count(&records, |record| record["kind"] == "egress.deny" || record["of"] == "egress.deny"),
            3000
        );
        assert!(records.len() < 1100 && count(&records, |record| record["kind"] == "exec.start") == 1);
    }
}
