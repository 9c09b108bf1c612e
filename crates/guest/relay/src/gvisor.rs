//! A gVisor guest. runsc has built its filesystem, and the link is standard input.

use std::os::fd::OwnedFd;

use cofferdam_jail::{Debugging, Hearer};
use cofferdam_link::relay::{Machine, Relay};
use cofferdam_sys::signal;
use cofferdam_sys::signal::Signal;
use cofferdam_wire::init::{Event, Limit};
use cofferdam_wire::{Channel, Result, Step};
use rustix::process::{Resource, Rlimit};

use crate::Setup;
use crate::tracer::Leash;
use crate::watcher::{Calls, Sensors, watch_decoys};

pub(crate) fn link() -> Result<OwnedFd> {
    rustix::io::fcntl_dupfd_cloexec(rustix::stdio::stdin(), 3).step("take the link")
}

/// init is a thread of process 1 here. gVisor lets a workload stop or kill that, which ends its own sandbox.
pub(crate) fn serve(relay: &mut Relay, setup: &Setup) -> Result<Event> {
    cofferdam_jail::give_owners(&setup.owners).step("give the image's files their owners")?;
    // A process has one tracer at most, so with a debugger nobody hears of refused calls.
    let tracer = (setup.debugging == Debugging::Refused).then(|| crate::tracer::start(setup.profile()));
    let (calls, leash, tracer_pid) = match tracer.transpose()? {
        Some((channel, leash, pid)) => (Some(Calls::Tracer(channel)), Some(leash), Some(pid)),
        None => (None, None, None),
    };
    // To runsc the jail's user is root, and so the owner of its files. This makes them the sandbox user's.
    if setup.uid != 0 {
        cofferdam_sys::process::unshare_user().step("make the guest's user namespace")?;
        for (file, id) in [("uid_map", setup.uid), ("gid_map", setup.gid)] {
            std::fs::write(format!("/proc/self/{file}"), format!("{id} 0 1\n"))
                .step(format_args!("write {file}"))?;
        }
    }
    // More for the relay and the tracer.
    let pids = Some(setup.pids + 1 + u64::from(tracer_pid.is_some()));
    rustix::process::setrlimit(Resource::Nproc, Rlimit { current: pids, maximum: pids })
        .step("limit processes")?;
    let decoys = watch_decoys(setup)?;
    // A signal from the workload must not look like runsc breaking its filter.
    signal::block(&[Signal::SYS]).step("block SIGSYS")?;
    crate::confine(setup, if calls.is_some() { Hearer::Tracer } else { Hearer::Nobody })?;
    signal::block(&[Signal::CHILD]).step("block SIGCHLD")?;

    let (init, socket) = Channel::pair().step("make init's channel")?;
    std::thread::Builder::new()
        .spawn(move || leash.map_or(Ok(()), Leash::put_on).map(|()| cofferdam_init::main(vec![socket])))
        .step("start init")?;
    relay
        .serve(
            &init,
            &mut Gvisor { tracer_pid, memory_bytes: setup.polls_memory.then_some(setup.memory_bytes) },
            &mut Sensors::new(calls, Some(decoys)),
        )
        .step("relay for init")
}

struct Gvisor {
    tracer_pid: Option<i32>,
    /// gVisor's memory is a shared file, which no rlimit counts. Without a cgroup, it is looked at now and then.
    memory_bytes: Option<u64>,
}

fn memory_in_use() -> Option<u64> {
    let table = std::fs::read_to_string("/proc/meminfo").ok()?;
    let kib = table.lines().find_map(|line| line.strip_prefix("AnonPages:")?.strip_suffix("kB"))?;
    kib.trim().parse::<u64>().ok().map(|kib| kib << 10)
}

impl Gvisor {
    /// Spares the tracer, whose death would end this process too, since init is one of its threads.
    fn kill_workload(&self) {
        let mut killed = self.tracer_pid.into_iter().chain([1]).collect::<std::collections::BTreeSet<_>>();
        // A process may have forked between the listing and its kill.
        for _ in 0..1000 {
            let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
            let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
            let new: Vec<_> =
                pids.filter(|pid| killed.insert(*pid)).filter_map(rustix::process::Pid::from_raw).collect();
            if new.is_empty() {
                return;
            }
            for pid in new {
                let _ = rustix::process::kill_process(pid, Signal::KILL);
            }
        }
    }
}

impl Machine for Gvisor {
    fn limits_hit(&mut self) -> Vec<Limit> {
        if self.memory_bytes.is_none_or(|limit| memory_in_use().is_none_or(|used| used <= limit)) {
            return Vec::new();
        }
        self.kill_workload();
        vec![Limit::Memory]
    }

    fn finish(&mut self) -> std::io::Result<()> {
        self.kill_workload();
        Ok(())
    }
}
