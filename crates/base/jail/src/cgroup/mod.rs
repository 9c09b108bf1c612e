//! Memory, process and CPU limits, in cgroups beneath the keeper's own.

mod delegation;
mod layout;

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::{fs, io};

use cofferdam_wire::{Failure, Result, Step};
use delegation::Vacated;
pub(crate) use delegation::scope_command;
use layout::Layout;
use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};

use crate::plan::{Enforce, Resources};
use crate::report::{Enforcement, Resource};

/// A jail's cgroup is this and its keeper's pid.
const PREFIX: &str = "cofferdam-";
pub(crate) const CPU_PERIOD_MICROSECONDS: u64 = 100_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Controller {
    Memory,
    Pids,
    Cpu,
}

impl Controller {
    fn name(self) -> &'static str {
        match self {
            Self::Memory => "memory",
            Self::Pids => "pids",
            Self::Cpu => "cpu",
        }
    }
}

/// The cgroups of one jail. Dropping this removes them, so the jail must be gone by then.
#[derive(Default)]
pub(crate) struct Cgroups {
    limits: Vec<(Controller, Enforcement, PathBuf)>,
    directories: Vec<PathBuf>,
    /// A lock on each directory. A keeper in another pid namespace cannot tell by our pid that we live.
    locks: Vec<File>,
    unified: Option<File>,
    fallback: Option<Failure>,
    vacated: Option<Vacated>,
}

impl Cgroups {
    pub fn create(resources: &Resources) -> Result<Self> {
        let layout = if resources.wants_cgroup() { Layout::read() } else { Layout::default() };
        let mut cgroups = Self::default();
        let wanted = [
            (Controller::Memory, resources.memory_bytes),
            (Controller::Pids, resources.pids),
            (Controller::Cpu, resources.cpu_thousandths),
        ];
        for (controller, limit) in
            wanted.into_iter().filter_map(|(controller, limit)| Some((controller, limit?)))
        {
            if limit.enforce != Enforce::Rlimit {
                match cgroups.add(&layout, controller, limit.value) {
                    Ok(()) => continue,
                    Err(error) if limit.enforce == Enforce::Cgroup || controller == Controller::Cpu => {
                        return Err(error.remedy(
                            "this limit needs a cgroup: leave it out, run as root, or on cgroup v2 run under a \
                             systemd user session (see docs/limits.md)",
                        ));
                    }
                    Err(error) => drop(cgroups.fallback.get_or_insert(error)),
                }
            }
            let instead = if limit.enforce == Enforce::CgroupOrPolling {
                Enforcement::Polling
            } else {
                Enforcement::Rlimit
            };
            cgroups.limits.push((controller, instead, PathBuf::new()));
        }
        Ok(cgroups)
    }

    fn add(&mut self, layout: &Layout, controller: Controller, value: u64) -> Result<()> {
        let step = format_args!("limit {}", controller.name());
        let (version, own) =
            layout.own(controller).ok_or("no cgroup hierarchy has that controller").step(step)?;
        let within = format_args!("{step} beneath {}", own.display());
        if version == Enforcement::CgroupV2 {
            delegation::enable(&own, controller, &mut self.vacated).step(within)?;
        }
        let directory = own.join(format!("{PREFIX}{}", std::process::id()));
        if !self.directories.contains(&directory) {
            // One left by a killed keeper that had this pid.
            remove_unlocked(&directory);
            fs::create_dir(&directory).step(within)?;
            self.directories.push(directory.clone());
            self.locks.push(File::open(&directory).and_then(|lock| lock.lock().map(|()| lock)).step(within)?);
        }
        set_limit(&directory, version, controller, value).step(within)?;
        if version == Enforcement::CgroupV2 {
            self.unified = Some(File::open(&directory).step(within)?);
        }
        self.limits.push((controller, version, directory));
        Ok(())
    }

    /// The v2 cgroup for the jail to be born in.
    pub fn unified(&self) -> Option<BorrowedFd<'_>> {
        self.unified.as_ref().map(AsFd::as_fd)
    }

    /// Moves the calling thread into the v1 cgroups. A thread that moves itself skips the machine-wide lock
    /// that makes moving a process take milliseconds.
    pub fn join(&self) -> Result<()> {
        let mut legacy = self.limits.iter().filter(|(_, version, _)| *version == Enforcement::CgroupV1);
        legacy.try_for_each(|(_, _, directory)| {
            write(directory, "tasks", "0").step(format_args!("join the cgroup {}", directory.display()))
        })
    }

    pub fn enforcement(&self, controller: Controller) -> Enforcement {
        self.limits
            .iter()
            .find(|(limited, ..)| *limited == controller)
            .map_or(Enforcement::None, |(_, how, _)| *how)
    }

    pub fn fallback(&self) -> Option<&Failure> {
        self.fallback.as_ref()
    }

    pub fn is_empty(&self) -> bool {
        self.directories.is_empty()
    }

    /// What the memory cgroup holds, or 0 without one.
    pub fn memory_bytes(&self) -> u64 {
        let file =
            self.limits.iter().find_map(|(controller, version, directory)| match (controller, version) {
                (Controller::Memory, Enforcement::CgroupV1) => Some(directory.join("memory.usage_in_bytes")),
                (Controller::Memory, Enforcement::CgroupV2) => Some(directory.join("memory.current")),
                _ => None,
            });
        file.and_then(|file| fs::read_to_string(file).ok()?.trim().parse().ok()).unwrap_or(0)
    }

    pub fn limits_hit(&self) -> impl Iterator<Item = Resource> + use<'_> {
        self.limits.iter().filter_map(|(controller, version, directory)| {
            let (resource, file, counter) = match (controller, version) {
                (_, Enforcement::Polling | Enforcement::Rlimit | Enforcement::None) => return None,
                (Controller::Memory, Enforcement::CgroupV1) => {
                    (Resource::Memory, "memory.oom_control", "oom_kill ")
                }
                (Controller::Memory, _) => (Resource::Memory, "memory.events", "oom_kill "),
                (Controller::Pids, _) => (Resource::Pids, "pids.events", "max "),
                (Controller::Cpu, _) => (Resource::Cpu, "cpu.stat", "nr_throttled "),
            };
            let text = fs::read_to_string(directory.join(file)).ok()?;
            (text.lines().find_map(|line| line.strip_prefix(counter))? != "0").then_some(resource)
        })
    }

    /// Removes the cgroups beside ours whose keepers were killed. The kernel keeps any that is in use.
    pub fn sweep(&self) {
        let parents = self.directories.iter().filter_map(|directory| fs::read_dir(directory.parent()?).ok());
        for sibling in parents.flatten().flatten() {
            let name = sibling.file_name();
            let keeper = name.to_str().and_then(|name| name.strip_prefix(PREFIX)?.parse::<u32>().ok());
            let keeper = keeper.and_then(|pid| Pid::from_raw(pid.try_into().ok()?));
            if keeper.is_some_and(|pid| test_kill_process(pid) == Err(Errno::SRCH)) {
                remove_unlocked(&sibling.path());
            }
        }
    }
}

fn remove_unlocked(directory: &Path) {
    if File::open(directory).is_ok_and(|lock| lock.try_lock().is_ok()) {
        let _ = fs::remove_dir(directory);
    }
}

impl Drop for Cgroups {
    fn drop(&mut self) {
        for directory in &self.directories {
            // What cannot be removed now, a later sweep removes.
            let _ = fs::remove_dir(directory);
        }
    }
}

fn set_limit(directory: &Path, version: Enforcement, controller: Controller, value: u64) -> io::Result<()> {
    // The swap files are absent where the kernel has no swap, or does not account for it.
    let if_present = |result: io::Result<()>| match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result,
    };
    let quota = value * CPU_PERIOD_MICROSECONDS / 1000;
    let value = value.to_string();
    match (controller, version) {
        (Controller::Memory, Enforcement::CgroupV1) => {
            write(directory, "memory.limit_in_bytes", &value)?;
            // Inherited; where the killer is off, a process at the limit would hang.
            write(directory, "memory.oom_control", "0")?;
            write(directory, "memory.swappiness", "0")?;
            if_present(write(directory, "memory.memsw.limit_in_bytes", &value))
        }
        (Controller::Memory, _) => {
            write(directory, "memory.max", &value)?;
            if_present(write(directory, "memory.swap.max", "0"))
        }
        (Controller::Pids, _) => write(directory, "pids.max", &value),
        (Controller::Cpu, Enforcement::CgroupV1) => {
            write(directory, "cpu.cfs_period_us", &CPU_PERIOD_MICROSECONDS.to_string())?;
            write(directory, "cpu.cfs_quota_us", &quota.to_string())
        }
        (Controller::Cpu, _) => write(directory, "cpu.max", &format!("{quota} {CPU_PERIOD_MICROSECONDS}")),
    }
}

fn write(directory: &Path, file: &str, content: &str) -> io::Result<()> {
    File::options().write(true).open(directory.join(file))?.write_all(content.as_bytes())
}
