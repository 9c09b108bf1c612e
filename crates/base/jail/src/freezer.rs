//! Holds every process of a jail still: with its v2 cgroup if it has one, and otherwise with SIGSTOP.

use std::collections::BTreeMap;
use std::fs;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use cofferdam_wire::{Failure, Result, Step};
use rustix::fs::{Mode, OFlags};
use rustix::process::{Pid, Signal};

use crate::family::{Process, family};

/// How long processes may take to stop.
const SETTLING: Duration = Duration::from_secs(5);

/// Dropping this thaws nothing. A frozen process can still be killed.
pub(crate) enum Frozen<'a> {
    Cgroup(BorrowedFd<'a>),
    /// A process can arrange its own SIGCONT, so these are checked for having run.
    Stopped {
        /// No process can join it unless one of these runs, so a check need not look through the host's.
        family: Vec<(Process, char)>,
        signalled: Vec<Process>,
        switches: Switches,
    },
}

/// How often each thread has left a CPU.
type Switches = BTreeMap<String, u64>;

impl<'a> Frozen<'a> {
    pub fn new(first: Pid, cgroup: Option<BorrowedFd<'a>>) -> Result<Self> {
        if let Some(cgroup) = cgroup {
            return set_freeze(cgroup, b"1")
                .and_then(|()| settle(cgroup))
                .step("freeze the sandbox")
                .map(|()| Self::Cgroup(cgroup));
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
                    return Ok(Self::Stopped { family, signalled, switches });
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
            Self::Stopped { family, switches, .. } if still_threads(family).as_ref() != Some(switches) => {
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

/// Gives writes that are under way time to end. A process that is slower stops before it returns from the kernel.
fn settle(cgroup: BorrowedFd<'_>) -> rustix::io::Result<()> {
    let events = rustix::fs::openat(cgroup, "cgroup.events", OFlags::CLOEXEC, Mode::empty())?;
    let (deadline, mut text) = (Instant::now() + SETTLING, [0; 64]);
    while Instant::now() < deadline {
        let count = rustix::io::pread(&events, &mut text, 0)?;
        if text[..count].windows(8).any(|part| part == b"frozen 1") {
            break;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    Ok(())
}

fn set_freeze(cgroup: BorrowedFd<'_>, value: &[u8]) -> rustix::io::Result<()> {
    let file = rustix::fs::openat(cgroup, "cgroup.freeze", OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
    rustix::io::write(file, value).map(drop)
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
