//! What a jail is using, as the host sees it.

use std::os::fd::OwnedFd;
use std::time::Duration;

use cofferdam_wire::Message;
use rustix::process::Pid;
use serde::{Deserialize, Serialize};

use crate::family::{family, stat_fields};

/// In /proc, on every architecture that Cofferdam runs on.
const TICK: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Usage {
    pub processes: u64,
    /// A page that several processes share counts in part for each.
    pub memory_bytes: u64,
    pub cpu: Duration,
    pub scratch_bytes: u64,
}

impl Message for Usage {
    const MAX_BYTES: usize = 64;
}

pub(crate) fn measure(first: Pid, scratch: Option<&OwnedFd>) -> Usage {
    let space = scratch.and_then(|scratch| rustix::fs::fstatvfs(scratch).ok());
    let scratch_bytes = space.map_or(0, |space| (space.f_blocks - space.f_bfree) * space.f_frsize);
    let mut usage = Usage { scratch_bytes, ..Usage::default() };
    for (process, _) in family(first) {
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
