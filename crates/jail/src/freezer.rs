//! Holds every process of a jail still: with its v2 cgroup if it has one, and otherwise with SIGSTOP.

use std::collections::BTreeMap;
use std::fs;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use cofferdam_wire::{Failure, Result, Step};
use rustix::fs::{Mode, OFlags};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

/// How long processes may take to stop.
const SETTLING: Duration = Duration::from_secs(5);

/// Dropping this thaws nothing. A frozen process can still be killed.
pub(crate) enum Frozen<'a> {
    Cgroup(BorrowedFd<'a>),
    /// A process can arrange its own SIGCONT, so these are checked for having run.
    Stopped {
        first: Pid,
        signalled: Vec<Process>,
        switches: Switches,
    },
}

/// How often each thread has left a CPU.
type Switches = BTreeMap<String, u64>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Process {
    pid: Pid,
    /// Tells it from a later process with the same pid.
    started: u64,
}

impl<'a> Frozen<'a> {
    pub fn new(first: Pid, cgroup: Option<BorrowedFd<'a>>) -> Result<Self> {
        if let Some(cgroup) = cgroup {
            return set_freeze(cgroup, b"1").step("freeze the sandbox").map(|()| Self::Cgroup(cgroup));
        }
        let (deadline, mut signalled, mut previous) = (Instant::now() + SETTLING, Vec::new(), None);
        while Instant::now() < deadline {
            let family = family(first);
            for (process, state) in &family {
                // One that a shell has stopped stays so after the thaw.
                if !matches!(state, 'T' | 't') {
                    process.signal(Signal::STOP);
                    signalled.extend((!signalled.contains(process)).then_some(*process));
                }
            }
            match still_threads(&family) {
                Some(switches) if previous.as_ref() == Some(&switches) => {
                    return Ok(Self::Stopped { first, signalled, switches });
                }
                now => previous = now,
            }
            std::thread::sleep(Duration::from_millis(20));
        }
        Err(Failure::new("freeze the sandbox", "its processes would not stop, so it was killed"))
    }

    /// An error means that the jail must be killed.
    pub fn check(&self) -> Result<()> {
        match self {
            Self::Stopped { first, switches, .. }
                if still_threads(&family(*first)).as_ref() != Some(switches) =>
            {
                Err(Failure::new("keep the sandbox frozen", "one of its processes ran, so it was killed"))
            }
            _ => Ok(()),
        }
    }

    pub fn thaw(self) -> Result<()> {
        match self {
            Self::Cgroup(cgroup) => set_freeze(cgroup, b"0").step("resume the sandbox")?,
            // Children first, so that no shell finds its job stopped.
            Self::Stopped { signalled, .. } => {
                signalled.iter().rev().for_each(|each| each.signal(Signal::CONT))
            }
        }
        Ok(())
    }
}

fn set_freeze(cgroup: BorrowedFd<'_>, value: &[u8]) -> rustix::io::Result<()> {
    let file = rustix::fs::openat(cgroup, "cgroup.freeze", OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
    rustix::io::write(file, value).map(drop)
}

impl Process {
    /// The process, its parent and its state.
    fn read(pid: Pid) -> Option<(Self, i32, char)> {
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        // The name before these fields is the process's own to choose.
        let stat = String::from_utf8_lossy(&stat);
        let fields: Vec<_> = stat.rsplit_once(") ")?.1.split(' ').collect();
        let process = Self { pid, started: fields.get(19)?.parse().ok()? };
        Some((process, fields.get(1)?.parse().ok()?, fields.first()?.chars().next()?))
    }

    fn signal(self, signal: Signal) {
        if let Ok(handle) = pidfd_open(self.pid, PidfdFlags::empty())
            && Self::read(self.pid).is_some_and(|(now, ..)| now == self)
        {
            let _ = pidfd_send_signal(handle, signal);
        }
    }
}

/// `first` and its descendants with their states, parents before children. Orphans stay in it, as the first
/// process of a pid namespace adopts them.
fn family(first: Pid) -> Vec<(Process, char)> {
    let pids = fs::read_dir("/proc").into_iter().flatten().flatten();
    let all =
        pids.filter_map(|entry| Process::read(Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?));
    let (mut children, mut family) = (BTreeMap::<i32, Vec<_>>::new(), Vec::new());
    for (process, parent, state) in all {
        if process.pid == first { &mut family } else { children.entry(parent).or_default() }
            .push((process, state));
    }
    let mut next = 0;
    while let Some((process, _)) = family.get(next) {
        family.extend(children.remove(&process.pid.as_raw_pid()).unwrap_or_default());
        next += 1;
    }
    family
}

/// `None` if any thread is running or could be woken. One in an uninterruptible wait stops when that ends.
fn still_threads(family: &[(Process, char)]) -> Option<Switches> {
    let mut switches = Switches::new();
    for (process, _) in family {
        for thread in fs::read_dir(format!("/proc/{}/task", process.pid)).ok()?.flatten() {
            let status = fs::read(thread.path().join("status")).ok()?;
            let status = String::from_utf8_lossy(&status);
            let field = |name| status.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
            if field("State:")?.starts_with(['R', 'S']) {
                return None;
            }
            switches.insert(field("Pid:")?.into(), field("voluntary_ctxt_switches:")?.parse().ok()?);
        }
    }
    Some(switches).filter(|switches| !switches.is_empty())
}
