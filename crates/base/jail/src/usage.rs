//! What a jail is using, as the host sees it.

use std::collections::BTreeSet;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use cofferdam_wire::Message;
use rustix::process::Pid;
use serde::{Deserialize, Serialize};

use crate::family::{family_at_a_glance, stat_fields};

/// In /proc, on every architecture that Cofferdam runs on.
const TICK: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Usage {
    pub processes: u64,
    /// A page that several processes share counts in part for each.
    pub memory_bytes: u64,
    pub cpu: Duration,
    pub scratch_bytes: u64,
    /// In files that are open but deleted.
    pub deleted_bytes: u64,
}

/// The bytes in files that have no name, and that some processes keep open.
#[derive(Default)]
pub(crate) struct Unlinked {
    /// From `memfd_create`.
    pub in_memory: u64,
    pub deleted: u64,
}

impl Unlinked {
    /// `processes` are directories in `/proc`.
    pub fn count(processes: impl IntoIterator<Item = impl AsRef<Path>>) -> Self {
        let (mut unlinked, mut seen) = (Self::default(), BTreeSet::new());
        let tables = processes.into_iter().flat_map(|process| process.as_ref().join("fd").read_dir());
        for descriptor in tables.flatten().flatten().map(|entry| entry.path()) {
            let name = descriptor.read_link().unwrap_or_default().into_os_string().into_encoded_bytes();
            if name.ends_with(b" (deleted)")
                && let Ok(file) = descriptor.metadata()
                && seen.insert((file.dev(), file.ino()))
            {
                let total = if name.starts_with(b"/memfd:") {
                    &mut unlinked.in_memory
                } else {
                    &mut unlinked.deleted
                };
                *total += file.blocks() * 512;
            }
        }
        unlinked
    }
}

pub(crate) fn scratch_bytes(scratch: Option<&OwnedFd>) -> u64 {
    let space = scratch.and_then(|scratch| rustix::fs::fstatvfs(scratch).ok());
    space.map_or(0, |space| (space.f_blocks - space.f_bfree) * space.f_frsize)
}

impl Message for Usage {
    const MAX_BYTES: usize = 64;
}

pub(crate) fn measure(first: Pid, scratch: Option<&OwnedFd>) -> Usage {
    let family = family_at_a_glance(first);
    let deleted_bytes =
        Unlinked::count(family.iter().map(|(process, _)| format!("/proc/{}", process.pid))).deleted;
    let mut usage = Usage { scratch_bytes: scratch_bytes(scratch), deleted_bytes, ..Usage::default() };
    for (process, _) in family {
        let fields = stat_fields(process.pid).unwrap_or_default();
        let number =
            |index: usize| fields.get(index).and_then(|field| field.parse::<u32>().ok()).unwrap_or(0);
        usage.processes += 1;
        // Its own time, and that of the children that it has collected.
        usage.cpu += (11..15).map(|index| TICK * number(index)).sum();
        usage.memory_bytes += proportional_bytes(process.pid).unwrap_or(u64::from(number(21)) << 12);
    }
    usage
}

fn proportional_bytes(pid: Pid) -> Option<u64> {
    let table = std::fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).ok()?;
    let kib = table.lines().find_map(|line| line.strip_prefix("Pss:")?.strip_suffix("kB"))?;
    kib.trim().parse::<u64>().ok().map(|kib| kib << 10)
}
