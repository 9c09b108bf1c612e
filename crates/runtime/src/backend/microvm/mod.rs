//! The microVM tier: a VMM alone in a jail, whose guest has two disks, one channel, entropy and a console.

mod copy_back;
mod disks;
mod vmm;

use std::io::{self, BufWriter, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use cofferdam_jail::{Access, Enforce, Entry, JailPlan, Kind, Launcher, Limit, Resources};
use cofferdam_kernel::{Cpio, Kernel};
use cofferdam_wire::{Failure, Result, Step};
use cofferdam_workspace::changes::Baseline;
pub(crate) use copy_back::CopyBack;

pub(crate) use self::disks::Staging;
use self::vmm::{Machine, Monitor};
use super::program::{Invocation, Running, guest_program, host_file, launch};
use super::{Amounts, Backend, Behind, Guest, Vacancy, shim};
use crate::blueprint::Blueprint;
use crate::view::{Guards, entries};
use crate::{Spec, state_directory};

/// For the guest's kernel and first process, on top of the workload's memory.
const GUEST_OVERHEAD_BYTES: u64 = 160 << 20;
/// For the VMM, its translated code, and the host's cache of the disks.
const VMM_OVERHEAD_BYTES: u64 = 768 << 20;
const VMM_THREADS: u64 = 256;
const MAX_CPUS: u64 = 32;
const BOOT_TIME: Duration = Duration::from_secs(90);
/// The supervisor ends the command on time. The keeper leaves this long for its changes to come back.
const GRACE: Duration = Duration::from_mins(5);

pub(super) struct Microvm(Launcher);

fn resources(spec: &Spec) -> Resources {
    let amounts = Amounts::of(spec);
    // The guest enforces the limits that were asked for. These hold a VMM that has been taken over.
    let limit = |value| Some(Limit { value, enforce: Enforce::CgroupOrRlimit });
    let shares = spec.policy.limits.cpus.map(|cpus| cpus.thousandths()).filter(|shares| shares % 1000 != 0);
    Resources {
        memory_bytes: limit(amounts.memory + GUEST_OVERHEAD_BYTES + VMM_OVERHEAD_BYTES),
        pids: limit(VMM_THREADS),
        cpu_thousandths: shares.map(|value| Limit { value, enforce: Enforce::Cgroup }),
        scratch_bytes: 1 << 20,
        file_bytes: 0,
        lifetime: Some(amounts.time + BOOT_TIME + GRACE),
    }
}

impl Microvm {
    pub fn new(spec: &Spec) -> Result<Self> {
        if spec.policy.image.is_none() {
            return Err(Failure::new("use the microvm tier", "a microVM needs an image")
                .remedy("get one with `cofferdam image pull debian` or `cofferdam image import NAME PATH`, and pass --image"));
        }
        if !spec.emulate {
            vmm::check_kvm()?;
        }
        Launcher::new(&resources(spec)).map(Self)
    }
}

/// A machine's files, and the jail in which to start it.
struct Prepared {
    plan: JailPlan,
    invocation: Invocation,
    monitor: Monitor,
    /// What the guest puts over its image.
    inside: Vec<Entry>,
    staging: Staging,
    baseline: Baseline,
}

fn prepare(blueprint: &Blueprint) -> Result<Prepared> {
    let (spec, amounts) = (&blueprint.spec, Amounts::of(&blueprint.spec));
    let monitor = Monitor::choose(spec, &blueprint.view)?;
    let kernel = cofferdam_kernel::Store::open(&state_directory("kernels")?)?.current()?;
    let mut inside = entries(blueprint);
    inside.retain(|entry| !matches!(entry.kind, Kind::Image(_)));

    let staging = Staging::new(&blueprint.id)?;
    let image_disk = disks::image_disk(blueprint)?;
    let (work_disk, baseline) = disks::work_disk(blueprint, &inside, &staging, amounts.disk)?;
    let (files, init) = guest_program(monitor.link_kind())?;
    let initramfs = staging.path.join("initramfs");
    write_initramfs(&kernel, &files, &initramfs).step("write the guest's initramfs")?;

    let cores = std::thread::available_parallelism().map_or(1, |cores| cores.get() as u64);
    let cpus = spec.policy.limits.cpus.map_or(cores, |cpus| cpus.thousandths().div_ceil(1000)).min(MAX_CPUS);
    let machine = Machine { memory_mib: (amounts.memory + GUEST_OVERHEAD_BYTES) >> 20, cpus, init };
    let (mut plan, mut invocation) = monitor.plan(&machine)?;
    let disk_bytes = work_disk.metadata().step("measure the guest's disk")?.len();
    plan.resources = Resources { file_bytes: disk_bytes, ..resources(spec) };
    plan.audits_files = blueprint.audit_feed.is_some();
    plan.entries.extend([
        host_file(vmm::KERNEL, &kernel.image, Access::Read)?,
        host_file(vmm::INITRAMFS, &initramfs, Access::Read)?,
        host_file(vmm::IMAGE_DISK, &image_disk, Access::Read)?,
        host_file(vmm::WORK_DISK, &work_disk, Access::Write)?,
    ]);
    spec.weaken(&mut plan);
    if !plan.has("device-model") {
        invocation.arguments.extend(["-device".into(), "virtio-balloon-device".into()]);
    }
    Ok(Prepared { plan, invocation, monitor, inside, staging, baseline })
}

impl Backend for Microvm {
    fn vacancy(&self, blueprint: &Blueprint, _: &Guards) -> Result<Vacancy> {
        let Prepared { plan, invocation, staging, .. } = prepare(blueprint)?;
        Ok(Vacancy {
            plan,
            program: invocation.arguments.into_iter().next(),
            root: "/",
            _staging: Some(staging),
        })
    }

    fn boot(self: Box<Self>, blueprint: &Blueprint, _: &Guards) -> Result<Guest> {
        let Prepared { plan, invocation, monitor, inside, staging, baseline } = prepare(blueprint)?;
        let disk_bytes = plan.resources.file_bytes;
        let (serial, theirs) = UnixStream::pair().step("make the guest's channel")?;
        let input = invocation.listen.is_none().then(|| theirs.as_fd());
        let Running { jail, console, listener } = launch(self.0, plan, &invocation, input)?;
        let copy_back = CopyBack::new(&staging, baseline, Amounts::of(&blueprint.spec).time)?;
        // The jail's mounts keep the files for as long as it lives.
        drop(staging);
        let link = listener.as_ref().map_or(serial.as_fd(), AsFd::as_fd);
        let (agent, shim) = shim::start(
            blueprint,
            &jail,
            inside,
            listener.is_some(),
            &[link, copy_back.as_fd()],
            2 * disk_bytes,
        )?;
        Ok(Guest {
            agent,
            jail,
            behind: Some(Behind { shim, console, name: "the VMM", own_breach: monitor.own_breach() }),
            boot_time: BOOT_TIME,
            copy_back: Some(copy_back),
        })
    }
}

/// The kernel's modules, and then this very binary as the guest's first process.
fn write_initramfs(kernel: &Kernel, files: &[(String, std::path::PathBuf)], path: &Path) -> io::Result<()> {
    let mut out = BufWriter::new(std::fs::File::create_new(path)?);
    io::copy(&mut std::fs::File::open(&kernel.initramfs)?, &mut out)?;
    let mut archive = Cpio::new(out);
    archive.directory(".cofferdam")?;
    for (place, source) in files {
        archive.file(place.trim_start_matches('/'), 0o755, &std::fs::read(source)?)?;
    }
    archive.finish()?.flush()
}
