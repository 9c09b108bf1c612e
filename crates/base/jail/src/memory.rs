//! The memory limit of a jail that has no cgroup. The keeper counts what the jail's processes use, and kills the largest.

use std::collections::BTreeMap;
use std::io::Read;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, iter};

use rustix::process::{Pid, Signal, pidfd_send_signal};

use crate::report::Resource;
use crate::stillness::Stillness;
use crate::usage::Unlinked;

/// How fast a jail is taken to fill memory. The next count comes before it could have reached its limit at this rate.
const BYTES_PER_MILLISECOND: u64 = 4 << 20;
const SHORTEST_PAUSE: Duration = Duration::from_millis(10);
/// Looking through every descriptor for memory files costs more than the rest, so it is done only this often.
const FILE_PAUSE: Duration = Duration::from_secs(1);

/// A count is not of one moment: a process that exits during it passes its part of a page on to one that is yet to be read.
/// So the same processes are counted this often, and must be over the limit each time.
const RECOUNTS: usize = 3;

pub(crate) struct MemoryWatch {
    first: Pid,
    /// The jail's own `/proc`, so that a count costs nothing for the host's other processes.
    proc: OwnedFd,
    limit: u64,
    /// The limit on processes and threads, where that is an rlimit, which tells nobody of its refusals.
    max_threads: Option<u64>,
    /// The bytes in memory files, and when they were counted.
    in_files: (u64, Instant),
    /// The last count, and whether the one before was the same.
    counted: (u64, bool),
    /// While this holds, that count does too.
    stillness: Option<Stillness>,
    pause: Duration,
    pub due: Instant,
}

struct Process {
    directory: PathBuf,
    parent: u64,
    threads: u64,
    address_space: u64,
    private: u64,
    shared: u64,
}

/// The sum of some rows of a table in `/proc`.
fn sum(table: &str, names: &[&str]) -> u64 {
    let rows = table.lines().filter_map(|line| line.split_once(':')).filter(|(name, _)| names.contains(name));
    rows.filter_map(|(_, value)| value.split_whitespace().next()?.parse::<u64>().ok()).sum()
}

fn read(path: PathBuf) -> Option<String> {
    // These files claim to be empty, so a buffer would otherwise start small and take many reads.
    let mut bytes = Vec::with_capacity(4096);
    fs::File::open(path).ok()?.read_to_end(&mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

impl Process {
    /// Each page counts whole, however many processes share it.
    fn read(directory: &Path) -> Option<Self> {
        // Once the first thread has exited, only the others show the memory.
        let threads = iter::once(()).flat_map(|()| directory.join("task").read_dir()).flatten().flatten();
        iter::once(directory.to_owned()).chain(threads.map(|thread| thread.path())).find_map(|directory| {
            let status = read(directory.join("status")).filter(|status| status.contains("\nVmSize:"))?;
            Some(Self {
                directory,
                parent: sum(&status, &["PPid"]),
                threads: sum(&status, &["Threads"]),
                address_space: sum(&status, &["VmSize"]),
                private: sum(&status, &["RssAnon", "VmSwap"]) << 10,
                shared: sum(&status, &["RssShmem"]) << 10,
            })
        })
    }

    /// Counts only this process's part of each shared page. The kernel walks the page tables for that.
    fn apportion(self) -> Option<Self> {
        // A process can keep the table from us, but not its status. One that has neither has exited.
        let Some(table) = read(self.directory.join("smaps_rollup")) else {
            return Self::read(&self.directory);
        };
        let (private, shared) =
            (sum(&table, &["Pss_Anon", "SwapPss"]) << 10, sum(&table, &["Pss_Shmem"]) << 10);
        Some(Self { private, shared, ..self })
    }
}

impl MemoryWatch {
    pub fn new(first: Pid, proc: OwnedFd, limit: u64, max_threads: Option<u64>) -> Self {
        let now = Instant::now();
        let (counted, stillness, pause) = ((0, false), None, SHORTEST_PAUSE);
        Self {
            first,
            proc,
            limit,
            max_threads,
            in_files: (0, now),
            counted,
            stillness,
            pause,
            due: now + pause,
        }
    }

    /// Counts if that is due, and returns the limits that are hit. The next count is at most `longest` away.
    pub fn check(&mut self, scratch_bytes: u64, longest: Duration) -> Vec<Resource> {
        let start = Instant::now();
        if start < self.due {
            return Vec::new();
        }
        if self.stillness.as_ref().is_some_and(Stillness::holds) {
            self.due = start + self.pause;
            return Vec::new();
        }
        let (stillness, mut processes) = (self.counted.1.then(|| Stillness::note(self.first)).flatten(), 0);
        let top = PathBuf::from(format!("/proc/self/fd/{}", self.proc.as_raw_fd()));
        let read = |entry: fs::DirEntry| {
            let pid = entry.file_name().to_str()?.parse::<u64>().ok()?;
            processes += 1;
            Some((pid, Process::read(&entry.path())?))
        };
        let mut all: BTreeMap<_, _> =
            top.read_dir().into_iter().flatten().flatten().filter_map(read).collect();
        let threads: u64 = all.values().map(|process| process.threads).sum();
        if start - self.in_files.1 >= FILE_PAUSE {
            self.in_files =
                (Unlinked::count(all.values().map(|process| &process.directory)).in_memory, start);
        }
        let mut used = self.used(&all, scratch_bytes);
        for _ in 0..RECOUNTS {
            if used <= self.limit {
                break;
            }
            let again = |pid: u64| Some((pid, Process::read(&top.join(pid.to_string()))?));
            all = all.into_keys().filter_map(again).collect();
            forget_borrowers(&mut all);
            all = all.into_iter().filter_map(|(pid, process)| Some((pid, process.apportion()?))).collect();
            self.in_files =
                (Unlinked::count(all.values().map(|process| &process.directory)).in_memory, start);
            used = self.used(&all, scratch_bytes);
        }

        let mut hits = Vec::new();
        let weight = |(_, process): &(&u64, &Process)| {
            process.private + process.shared + Unlinked::count([&process.directory]).in_memory
        };
        if used > self.limit
            && let Some((pid, _)) = all.range(2..).max_by_key(weight)
            && fs::File::open(top.join(pid.to_string()))
                .is_ok_and(|process| pidfd_send_signal(process, Signal::KILL).is_ok())
        {
            hits.push(Resource::Memory);
        }
        hits.extend(self.max_threads.filter(|most| threads >= *most).map(|_| Resource::Pids));

        let pause = match self.max_threads {
            Some(most) if threads > most / 2 => SHORTEST_PAUSE,
            _ => Duration::from_millis(self.limit.saturating_sub(used) / BYTES_PER_MILLISECOND),
        };
        // Counting takes a fifth of a core at most.
        self.pause = pause.clamp(SHORTEST_PAUSE, longest);
        self.due = Instant::now() + self.pause.max(4 * start.elapsed());
        self.counted = (used, used == self.counted.0);
        // Only a count that has looked at the memory files too is whole.
        let is_settled = self.in_files.1 == start && used <= self.limit;
        self.stillness = stillness.filter(|stillness| is_settled && stillness.covers(processes));
        hits
    }

    fn used(&self, all: &BTreeMap<u64, Process>, scratch_bytes: u64) -> u64 {
        let (private, shared) = all
            .values()
            .fold((0, 0), |(private, shared), process| (private + process.private, shared + process.shared));
        // With the private directories full, a command that would empty them must still run.
        let scratch_bytes = scratch_bytes.min(self.limit - (self.limit / 4).min(256 << 20));
        // Shared memory is often a mapping of those files, which must not count twice.
        private + shared.max(scratch_bytes + self.in_files.0)
    }
}

/// After `vfork`, a child shows all its parent's memory as its own, until it executes a program.
fn forget_borrowers(all: &mut BTreeMap<u64, Process>) {
    let size = |process: &Process| (process.address_space, process.private);
    let is_whole = |process: &Process| {
        read(process.directory.join("smaps_rollup"))
            .is_some_and(|table| sum(&table, &["Pss_Anon"]) == sum(&table, &["Anonymous"]))
    };
    let borrows =
        |process: &Process| all.get(&process.parent).map(size) == Some(size(process)) && is_whole(process);
    let borrowers: Vec<_> = all.iter().filter(|(_, process)| borrows(process)).map(|(pid, _)| *pid).collect();
    all.retain(|pid, _| borrowers.binary_search(pid).is_err());
}
