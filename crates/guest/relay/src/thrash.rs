//! Ends thrashing at a microVM's memory limit.
//!
//! The kernel kills only when it can evict nothing, and it can always evict the workload's own code. So a workload
//! that creeps up to its limit would reread that code for minutes.

use std::fs::File;
use std::os::fd::AsFd;
use std::time::Duration;
use std::{fs, io};

use rustix::event::PollFlags;

use crate::boot::CGROUP;

/// A workload thrashes when it has less room for files than this,
const ROOM_BYTES: u64 = 2 << 20;
/// and waits for the disk this often in a second,
const FAULTS: u64 = 10;
/// for this many seconds on end.
const SECONDS: usize = 3;

/// Sleeps until the workload reaches `limit`. Returns only on failure.
pub(crate) fn watch(limit: u64) -> io::Result<()> {
    loop {
        let events = File::open(format!("{CGROUP}/memory.events"))?;
        io::read_to_string(&events)?;
        cofferdam_sys::wait::ready([Some((events.as_fd(), PollFlags::PRI))], None)?;
        if thrashes(limit)? {
            // The kernel picks one process, and counts the kill, as if it had run out by itself.
            fs::write("/proc/sysrq-trigger", "f")?;
        }
    }
}

fn thrashes(limit: u64) -> io::Result<bool> {
    let mut before = Usage::read()?;
    for _ in 0..SECONDS {
        std::thread::sleep(Duration::from_secs(1));
        let now = Usage::read()?;
        if now.held_bytes + ROOM_BYTES < limit || now.major_faults < before.major_faults + FAULTS {
            return Ok(false);
        }
        before = now;
    }
    Ok(true)
}

struct Usage {
    /// All but the kernel's caches.
    held_bytes: u64,
    major_faults: u64,
}

impl Usage {
    fn read() -> io::Result<Self> {
        let current = fs::read_to_string(format!("{CGROUP}/memory.current"))?;
        let stat = fs::read_to_string(format!("{CGROUP}/memory.stat"))?;
        let number = |text: &str| text.trim().parse::<u64>().map_err(io::Error::other);
        let field = |name| number(stat.lines().find_map(|line| line.strip_prefix(name)).unwrap_or_default());
        let cached = field("active_file ")? + field("inactive_file ")? + field("slab_reclaimable ")?;
        Ok(Self { held_bytes: number(&current)?.saturating_sub(cached), major_faults: field("pgmajfault ")? })
    }
}
