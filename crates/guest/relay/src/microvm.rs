//! A microVM's init: it runs init in a pid namespace, and answers for the machine.

use std::fs::File;
use std::io::BufWriter;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::{fs, io};

use cofferdam_jail::{Hearer, Listener};
use cofferdam_link::Present;
use cofferdam_link::relay::{Machine, Relay};
use cofferdam_sys::process::{Forked, run_in_child};
use cofferdam_tree::changes;
use cofferdam_wire::init::{Ending, Event, LOOPBACK, Limit, NESTED, Request};
use cofferdam_wire::{Channel, Result, Step};
use rustix::process::{Gid, Signal, Uid, WaitOptions};
use rustix::thread::UnshareFlags;

use crate::boot::CGROUP;
use crate::root::{Layered, WORK};
use crate::watcher::{Calls, Sensors, watch_decoys};
use crate::{Setup, boot, mirror, nested, root, thrash};

pub(crate) fn serve(relay: &mut Relay, setup: &Setup, present: Present) -> Result<Event> {
    boot::catch_up(present).step("set the clock and the random state")?;
    rustix::system::sethostname(setup.hostname.as_bytes()).step("set the host name")?;
    let settings = [
        ("/proc/sys/vm/dirty_expire_centisecs", if setup.is_durable { "500" } else { "3000" }.into()),
        ("/cgroup/workload/memory.max", setup.memory_bytes.to_string()),
        ("/cgroup/workload/pids.max", setup.pids.to_string()),
    ];
    settings
        .iter()
        .try_for_each(|(file, value)| fs::write(file, value).step(format_args!("write {file}")))?;
    let mirror_device = root::mount_disks(setup)?;
    if setup.mirror.as_ref().is_some_and(|mirror| mirror.is_recovering) {
        mirror::start(relay, setup)?;
        return relay.finish_mirror().map(|()| Event::Ended(Ending::Exited(0))).step("send the changes");
    }
    let shares = root::add_layers(setup)?;
    if setup.is_nested {
        nested::prepare_machine().step("prepare the machine for containers")?;
    }

    let (init, socket) = Channel::<Request, Event>::pair().step("make init's channel")?;
    let cgroup = File::open(CGROUP).step("open the workload's cgroup")?;
    let (handover, theirs) = Channel::<Request, Event>::pair().step("make the sensors' channel")?;
    let kept = [socket.as_raw_fd(), theirs.as_raw_fd()];
    let enter = || match enter(setup, &Channel::new(theirs)) {
        Ok(()) => cofferdam_init::serve(socket, if setup.is_nested { NESTED } else { LOOPBACK }),
        Err(failure) => i32::from(
            Channel::<Event, Request>::new(socket).send(&Event::Failed(failure.to_string())).is_err(),
        ),
    };
    let namespaces = UnshareFlags::NEWPID | UnshareFlags::NEWNS;
    let process = run_in_child(namespaces, Some(cgroup.as_fd()), &kept, enter).step("start init")?;
    cofferdam_jail::raise_descriptor_limit(cofferdam_link::relay::DESCRIPTORS)?;
    if let Some((mirror, device)) = setup.mirror.as_ref().zip(mirror_device) {
        mirror::start(relay, setup)?;
        mirror::limit(device, mirror)?;
    }
    handover.send(&Request::Go).step("start init")?;
    // A busy workload must not make the guest look dead.
    let _ = rustix::process::nice(-20);
    let limit = setup.memory_bytes;
    std::thread::Builder::new()
        .spawn(move || {
            thrash::watch(limit).inspect_err(|error| eprintln!("cannot watch for thrashing: {error}"))
        })
        .step("watch the memory limit")?;
    // If none come, init is about to say why.
    let mut fds = handover.receive_with().map(|(_, fds)| fds).unwrap_or_default().into_iter();
    let decoys = fds.next();
    let mut sensors =
        Sensors::new(fds.next().map(|fd| Calls::Listener(Listener::new(fd, setup.profile()), None)), decoys);
    relay
        .serve(&init, &mut Microvm { process, shares, is_durable: setup.is_durable }, &mut sensors)
        .step("relay for init")
}

/// Waits until the shares are up to date, and sends the sensors over `handover`, to where the workload cannot reach them.
fn enter(setup: &Setup, handover: &Channel<Event, Request>) -> Result<()> {
    handover.receive().step("wait for the shared paths")?;
    root::enter(setup)?;
    let decoys = watch_decoys(setup)?;
    let calls = if setup.is_nested {
        nested::delegate_cgroups().step("give the workload its cgroups")?;
        crate::start_session().and_then(|()| become_user(setup))?;
        None
    } else {
        // The capabilities are dropped after the change of user, which would otherwise clear the one needed to.
        let step = "keep the capabilities";
        rustix::thread::set_keep_capabilities(true).step(step)?;
        become_user(setup)?;
        let mut sets = rustix::thread::capabilities(None).step(step)?;
        sets.effective = sets.permitted;
        rustix::thread::set_capabilities(None, sets).step(step)?;
        Some(
            crate::confine(setup, Hearer::Listener)?
                .ok_or("it has no listener")
                .step("enforce the filter")?,
        )
    };
    let sensors: Vec<_> = [&decoys].into_iter().chain(&calls).map(AsFd::as_fd).collect();
    handover.send_with(&Event::Ready, &sensors).step("hand over the sensors")
}

fn become_user(setup: &Setup) -> Result<()> {
    let (uid, gid, step) = (Uid::from_raw(setup.uid), Gid::from_raw(setup.gid), "become the sandbox's user");
    let groups: Vec<_> = setup.groups.iter().copied().map(Gid::from_raw).collect();
    rustix::thread::set_thread_groups(&groups).step(step)?;
    rustix::thread::set_thread_res_gid(gid, gid, gid).step(step)?;
    rustix::thread::set_thread_res_uid(uid, uid, uid).step(step)
}

struct Microvm {
    process: Forked,
    /// Those whose changes await review.
    shares: Vec<(PathBuf, Layered)>,
    is_durable: bool,
}

impl Machine for Microvm {
    fn limits_hit(&mut self) -> Vec<Limit> {
        let counted = |file: &Path, counter| {
            let text = fs::read_to_string(file).unwrap_or_default();
            text.lines().find_map(|line| line.strip_prefix(counter)).is_some_and(|count| count != "0")
        };
        // ext4 refuses a write while a little is still free.
        let is_full =
            |disk| rustix::fs::statvfs(disk).is_ok_and(|space| space.f_bavail < 256 || space.f_favail == 0);
        let full = is_full(WORK) || is_full(mirror::DISK);
        let hits = [
            (Limit::Memory, counted(Path::new("/proc/vmstat"), "oom_kill ")),
            (Limit::Pids, counted(&Path::new(CGROUP).join("pids.events"), "max ")),
            (Limit::Disk, full),
        ];
        hits.into_iter().filter_map(|(limit, hit)| hit.then_some(limit)).collect()
    }

    fn finish(&mut self) -> io::Result<()> {
        let _ = rustix::process::pidfd_send_signal(&self.process.pidfd, Signal::KILL);
        rustix::process::waitpid(Some(self.process.pid), WaitOptions::empty())?;
        self.flush();
        Ok(())
    }

    fn flush(&mut self) {
        self.is_durable.then(rustix::fs::sync);
    }

    fn sleep(&mut self) -> io::Result<()> {
        fs::write(format!("{CGROUP}/cgroup.freeze"), "1")?;
        let is_still =
            || fs::read_to_string(format!("{CGROUP}/cgroup.events")).ok()?.contains("frozen 1").then_some(());
        // A process that is slow to stop is in the kernel, and stops before it returns from there.
        let _ = boot::await_device("the workload at rest", is_still);
        // So that the snapshot's disk is whole without its memory.
        rustix::fs::sync();
        Ok(())
    }

    fn wake(&mut self, present: Present) -> io::Result<()> {
        boot::catch_up(present)?;
        fs::write(format!("{CGROUP}/cgroup.freeze"), "0")
    }

    fn changes(&mut self) -> io::Result<Option<OwnedFd>> {
        if self.shares.is_empty() {
            return Ok(None);
        }
        let ((reader, writer), shares) = (io::pipe()?, self.shares.clone());
        std::thread::Builder::new().spawn(move || {
            let disk = shares.first().and_then(|(_, layers)| rustix::fs::statvfs(&layers.upper).ok());
            let mut out = changes::Writer::new(BufWriter::new(writer))
                .with_spare_bytes(disk.map_or(0, |disk| disk.f_blocks * disk.f_frsize));
            let collect = |(path, layers): &(PathBuf, Layered)| {
                out.compare(path, &layers.lower, &layers.merged, Some(&layers.upper))
            };
            // Without its end mark, the host knows the stream to be incomplete.
            if let Err(error) = shares.iter().try_for_each(collect).and_then(|()| out.finish()) {
                eprintln!("cannot collect the changes: {error}");
            }
        })?;
        Ok(Some(reader.into()))
    }
}
