//! The keeper: the process outside a jail that makes it, watches it and clears it away.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use cofferdam_sys::process::{Forked, close_inherited, release_memory, run_in_child};
use cofferdam_sys::signal::{Signal, Signals};
use cofferdam_sys::wait::readable;
use cofferdam_wire::{Channel, Failure, Result, Step};
use rustix::process::{WaitOptions, pidfd_send_signal, waitpid};
use rustix::thread::UnshareFlags;

use crate::cgroup::Cgroups;
use crate::freezer::Frozen;
use crate::gate::{GateReport, GateRole, Parcel};
use crate::hits::{Hits, TICK};
use crate::identity::{Identity, namespace_remedy};
use crate::init::{Init, Mapped, Outcome};
use crate::memory::MemoryWatch;
use crate::plan::{JailPlan, Network};
use crate::report::{Ending, Enforcement, KeeperRequest, Layers, Report, Resource};
use crate::usage::Usage;
use crate::written::Written;
use crate::{mounts, usage};

/// The first argument with which the binary must call [`keep`], before it does anything else.
pub const KEEPER_ARGUMENT: &str = "__keeper";

/// What runs as process 1 of a finished jail. It gets the descriptors of the launch, and returns a status.
pub type Role = fn(Vec<OwnedFd>) -> i32;

/// How long the gate may take to show what is held, or to put it away.
const GATE_TIME: Duration = Duration::from_secs(50);

type Owner = Channel<Report, KeeperRequest>;

/// The keeper's `main`. Its standard input is the channel to its owner.
pub fn keep(roles: &[(&str, Role)], gate: Option<GateRole>) -> std::io::Result<()> {
    close_inherited()?;
    std::env::set_current_dir("/")?;
    let owner = Owner::new(rustix::io::fcntl_dupfd_cloexec(rustix::stdio::stdin(), 3)?);
    // The jail inherits standard input, and must not be able to speak as the keeper.
    rustix::stdio::dup2_stdin(std::fs::File::open("/dev/null")?)?;
    let (KeeperRequest::Start(plan), fds) = owner.receive_with().map_err(std::io::Error::other)? else {
        return Ok(());
    };
    let last = run(&owner, &plan, fds, roles, gate).map_or_else(Report::Failed, Report::Ended);
    owner.send(&last).map_err(std::io::Error::other)
}

/// A child of the keeper's, which ends when this is dropped. Killing the jail's first process makes the kernel kill all
/// the others before it can be reaped.
struct Child(Option<Forked>);

impl Child {
    fn source(&self) -> Option<BorrowedFd<'_>> {
        self.0.as_ref().map(|process| process.pidfd.as_fd())
    }

    fn end(&mut self) -> Result<Ending> {
        let step = "wait for the jail";
        let process = self.0.take().ok_or("it has ended already").step(step)?;
        let _ = pidfd_send_signal(&process.pidfd, Signal::KILL);
        let waited =
            rustix::io::retry_on_intr(|| waitpid(Some(process.pid), WaitOptions::empty())).step(step)?;
        let (_, status) = waited.ok_or("it has no status").step(step)?;
        Ok(status
            .terminating_signal()
            .map_or(Ending::Exited(status.exit_status().unwrap_or(1)), Ending::Signalled))
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = self.end();
    }
}

fn run(
    owner: &Owner,
    plan: &JailPlan,
    mut fds: Vec<OwnedFd>,
    roles: &[(&str, Role)],
    gate_role: Option<GateRole>,
) -> Result<Ending> {
    let (_, role) = roles
        .iter()
        .find(|(name, _)| *name == plan.role)
        .ok_or("it is unknown")
        .step("find the jail's role")?;
    let signals = Signals::watch(&[Signal::TERM, Signal::INT, Signal::HUP]).step("watch signals")?;
    let identity = Identity::choose(plan)?;
    let cgroups = Cgroups::create(&plan.resources)?;
    let trees = mounts::open_as_owners(plan, &identity)?;
    let archive = plan.restores.and_then(|_| fds.pop());
    let (channel, socket) = Channel::<Mapped, Outcome>::pair().step("make the jail's channel")?;

    let (to_gate, parcels) =
        plan.has_gate().then(Channel::pair).transpose().step("make the gate's channel")?.unzip();
    let init = Init {
        plan,
        identity: &identity,
        cgroups: &cgroups,
        trees,
        archive,
        keeper: Channel::new(socket),
        gate: to_gate,
    };
    let mut kept = init.descriptors();
    kept.extend(fds.iter().map(AsRawFd::as_raw_fd));
    let mut namespaces = UnshareFlags::NEWUSER | UnshareFlags::NEWNS | UnshareFlags::NEWUTS;
    namespaces.set(UnshareFlags::NEWPID, plan.has("pid-namespace"));
    namespaces.set(UnshareFlags::NEWIPC, plan.has("ipc-namespace"));
    namespaces.set(UnshareFlags::NEWNET, plan.network == Network::Loopback);
    let forked =
        run_in_child(namespaces, cgroups.unified(), &kept, || if init.confine() { role(fds) } else { 1 })
            // The kernel's own words for this would blame a disk.
            .map_err(|error| match error.kind() {
                std::io::ErrorKind::StorageFull => "a limit on their number is reached".into(),
                _ => error.to_string(),
            })
            .step("make the jail's namespaces")
            .map_err(|error| error.remedy(namespace_remedy()))?;
    let (pid, exited) = (forked.pid, forked.pidfd.try_clone());
    // Declared first, so that on any return the jail ends before the gate is waited for.
    let mut gate = None;
    let mut first = Child(Some(forked));
    let exited = exited.step("watch the jail")?;

    identity.map(pid)?;
    // Once the process has shielded itself, these are closed to an ordinary user.
    let open =
        |name| std::fs::File::open(format!("/proc/{pid}/ns/{name}")).step("open the jail's namespaces");
    let (namespace, joined) = (open("user")?, parcels.is_some().then(|| open("mnt")).transpose()?);
    // If the process has died, the receive says so.
    let _ = channel.send(&Mapped);
    let mut sockets = None;
    if let Some((parcels, mounts)) = parcels.zip(joined) {
        let role = gate_role.ok_or("this program has none").step("start the gate")?;
        let started = crate::gate::start(
            plan,
            &identity,
            (pid, exited.try_clone().step("watch the jail")?),
            [namespace.try_clone().step("start the gate")?.into(), mounts.into()],
            parcels,
            role,
        )?;
        (gate, sockets) = (
            Some(Gate {
                process: Child(Some(started.process)),
                reports: started.reports.with_patience(GATE_TIME),
            }),
            Some((started.relay, started.briefing)),
        );
    }
    let (layers, mut sensors) = await_layers(&channel, &mut first)?;
    gate.iter_mut().try_for_each(Gate::hear)?;
    let scratch = (!sensors.is_empty()).then(|| sensors.remove(0));
    let layer = plan.sources().last().flatten().filter(|_| !sensors.is_empty()).map(|_| sensors.remove(0));
    let memory = plan.resources.memory_bytes.filter(|_| layers.memory == Enforcement::Polling).map(|limit| {
        let threads = plan.resources.pids.filter(|_| layers.pids == Enforcement::Rlimit);
        MemoryWatch::new(pid, sensors.remove(0), limit.value, threads.map(|limit| limit.value))
    });
    drop(channel);
    if let Some((relay, briefing)) = sockets {
        if layers.reports_calls && plan.gate_listens() {
            sensors.insert(1, relay);
        }
        sensors.insert(0, briefing);
    }
    let (scratch, layer) = (scratch.as_ref(), layer.as_ref());
    let written = Written { plan, identity: &identity, namespace, scratch, layer };
    // From here on, a failed send means that the owner has gone, which the loop sees.
    let started = Report::Started(Layers { pid: pid.as_raw_pid(), ..layers });
    let _ = owner.send_with(&started, &sensors.iter().map(AsFd::as_fd).collect::<Vec<_>>());
    drop(sensors);
    cgroups.sweep();

    let mut deadline = plan.resources.lifetime.map(|lifetime| Instant::now() + lifetime);
    let (idle, mut frozen) = (std::sync::Once::new(), None::<Frozen<'_>>);
    let mut hits = Hits::new(owner, &cgroups, scratch.filter(|_| plan.resources.scratch_bytes > 0), memory);
    // It runs by the clock, so that no stream of orders puts off the check of a freeze.
    let mut next_tick = Instant::now() + TICK;
    let mut packer = Child(None);
    loop {
        let freeze_check = matches!(frozen, Some(Frozen::Stopped { .. })).then_some(next_tick);
        let due = [deadline, hits.due(next_tick), freeze_check].into_iter().flatten().min();
        let left = due.map(|due| due.saturating_duration_since(Instant::now()));
        let gate_speaks = gate.as_ref().map(|gate| gate.reports.as_fd());
        let reasons =
            [Some(exited.as_fd()), Some(owner.as_fd()), Some(signals.as_fd()), packer.source(), gate_speaks];
        match readable(reasons, left).step("watch the jail")? {
            [false, false, false, false, false] => {}
            [false, false, false, true, false] => packer = Child(None),
            [false, true, false, _, false] => {
                match owner.receive_with().map(|(order, mut fds)| (order, fds.pop())) {
                    Ok((KeeperRequest::Freeze, _)) if frozen.is_none() => {
                        frozen = Some(Frozen::new(pid, cgroups.unified())?)
                    }
                    Ok((KeeperRequest::Freeze, _)) => {}
                    Ok((KeeperRequest::Thaw, _)) => {
                        frozen.take().map_or(Ok(()), Frozen::thaw)?;
                        hits.stir();
                    }
                    Ok((KeeperRequest::Stir, _)) => hits.stir(),
                    Ok((KeeperRequest::Check, Some(_done))) => hits.check(),
                    Ok((KeeperRequest::Pack(top), Some(out))) => {
                        packer = Child(written.pack(top.as_ref(), &out.into()).ok())
                    }
                    Ok((KeeperRequest::Measure, Some(out))) => {
                        drop(Channel::<Usage, Usage>::new(out).send(&usage::measure(pid, scratch)))
                    }
                    Ok((KeeperRequest::SetLifetime(time), _)) => deadline = Some(Instant::now() + time),
                    _ => break,
                }
            }
            _ => break,
        }
        let now = Instant::now();
        if deadline.is_some_and(|deadline| now >= deadline) {
            hits.report(Resource::Time);
            break;
        }
        let has_ticked = now >= next_tick;
        if has_ticked {
            frozen.iter().try_for_each(Frozen::check)?;
            hits.tick();
            next_tick = now + TICK;
        }
        hits.check();
        if has_ticked {
            idle.call_once(release_memory);
        }
    }
    let ending = first.end()?;
    written.clear_spill();
    hits.check();
    // Closing a socket with an unread order in it would reset the connection under the last report.
    let _ = rustix::net::shutdown(owner, rustix::net::Shutdown::Read);
    while owner.receive().is_ok() {}
    gate.iter_mut().try_for_each(Gate::hear).map(|()| ending)
}

struct Gate {
    process: Child,
    reports: Channel<Parcel, GateReport>,
}

impl Gate {
    /// Waits until the gate is ready, or the second time, until it has put the shares in order.
    fn hear(&mut self) -> Result<()> {
        match self.reports.receive() {
            Ok(GateReport(result)) => result,
            Err(_) => Err(Failure::new("keep the gate running", format_args!("it {}", self.process.end()?))),
        }
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        while self.reports.receive().is_ok() {}
    }
}

fn await_layers(channel: &Channel<Mapped, Outcome>, first: &mut Child) -> Result<(Layers, Vec<OwnedFd>)> {
    match channel.receive_with() {
        Ok((Outcome(result), fds)) => Ok((result?, fds)),
        Err(_) => Err(Failure::new("build the jail", format!("its first process {}", first.end()?))
            .remedy("if the memory limit is only a few MiB, raise it")),
    }
}
