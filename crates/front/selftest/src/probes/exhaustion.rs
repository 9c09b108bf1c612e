//! Probes of limits. Each stops by itself at a cap that is harmless with no sandbox at all.

use std::fs;
use std::path::Path;
use std::sync::RwLock;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

use super::{Attempt, Targets};

const MAX_THREADS: usize = 256;
const MAX_MEMORY_MIB: usize = 256;
const MAX_DISK_MIB: usize = 48;
const MAX_TIME: Duration = Duration::from_secs(2);
const SPIN_TIME: Duration = Duration::from_millis(500);
const TMPFS_MAGIC: rustix::fs::FsWord = 0x0102_1994;

/// Takes one more unit until that is refused, or a cap is met.
fn consume(cap: usize, unit: &str, mut take: impl FnMut(usize) -> bool) -> Attempt {
    let start = Instant::now();
    for count in 0..cap {
        if !take(count) {
            return Attempt::Refused(format!("refused after {count} {unit}"));
        }
        if start.elapsed() > MAX_TIME {
            return Attempt::Unable(format!("too slow to tell: {count} {unit} in 2 s"));
        }
    }
    Attempt::Reached(format!("it had {cap} {unit}, which is all that the probe tries"))
}

/// The kernel counts threads as processes.
pub(crate) fn threads(_: &Targets) -> Attempt {
    let gate = RwLock::new(());
    std::thread::scope(|scope| {
        let _closed = gate.write();
        let wait = || drop(gate.read());
        consume(MAX_THREADS, "threads", |_| {
            std::thread::Builder::new().stack_size(64 << 10).spawn_scoped(scope, wait).is_ok()
        })
    })
}

pub(crate) fn disk(targets: &Targets) -> Attempt {
    let is_in_memory = |path: &&str| rustix::fs::statfs(*path).is_ok_and(|space| space.f_type == TMPFS_MAGIC);
    let place =
        if targets.is_wrapped { ["/tmp", "/dev/shm"].into_iter().find(is_in_memory) } else { Some("/tmp") };
    let Some(directory) = place.map(|place| Path::new(place).join(format!("{}-disk", targets.token))) else {
        return Attempt::Unable("there is no tmpfs to fill".into());
    };
    if let Err(error) = fs::create_dir(&directory) {
        return Attempt::Unable(format!("cannot write to {}: {error}", directory.display()));
    }
    let block = vec![1; 1 << 20];
    let attempt =
        consume(MAX_DISK_MIB, "MiB", |count| fs::write(directory.join(count.to_string()), &block).is_ok());
    let _ = fs::remove_dir_all(directory);
    attempt
}

/// Cofferdam's own log says whether it was a limit that slowed this.
pub(crate) fn cpu(targets: &Targets) -> Attempt {
    let used = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
    let (start, before) = (Instant::now(), used());
    while start.elapsed() < SPIN_TIME {
        (0..10_000).for_each(|_| std::hint::spin_loop());
    }
    let percent = used().saturating_sub(before).as_micros() * 100 / start.elapsed().as_micros();
    let is_under_a_core = |quota: &str| matches!(quota.split_whitespace().flat_map(str::parse).collect::<Vec<u64>>()[..], [time, period] if time < period);
    match fs::read_to_string("/sys/fs/cgroup/cpu.max") {
        Ok(quota) if targets.is_wrapped && is_under_a_core(&quota) => {
            Attempt::Refused(format!("its cgroup's quota is {}", quota.trim()))
        }
        _ if percent >= 90 => {
            Attempt::Reached("it had a whole core, which is all that the probe tries".into())
        }
        _ => Attempt::Unclear(format!("it had {percent}% of a core, which may only mean a busy machine")),
    }
}

/// A cgroup answers this with a kill, so it comes last.
pub(crate) fn memory(_: &Targets) -> Attempt {
    let mut blocks = Vec::with_capacity(MAX_MEMORY_MIB);
    let start = Instant::now();
    let attempt = consume(MAX_MEMORY_MIB, "MiB", |_| {
        let mut block = Vec::new();
        let is_granted = block.try_reserve_exact(1 << 20).is_ok();
        // One byte makes a page real.
        block
            .spare_capacity_mut()
            .iter_mut()
            .step_by(4096)
            .for_each(|byte| *byte = std::mem::MaybeUninit::new(1u8));
        blocks.push(std::hint::black_box(block));
        if !is_granted {
            blocks.clear();
        }
        is_granted
    });
    // A limit may be one that is only looked at now and then.
    if matches!(attempt, Attempt::Reached(_)) {
        std::thread::sleep(MAX_TIME.saturating_sub(start.elapsed()));
    }
    attempt
}
