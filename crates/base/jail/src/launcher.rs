//! The owner's side: starting a keeper, and listening to it.

use std::cell::Cell;
use std::io;
use std::io::Read;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use cofferdam_wire::{Channel, ChannelError, Failure, Result, Step};

use crate::cgroup;
use crate::keeper::KEEPER_ARGUMENT;
use crate::plan::{JailPlan, Resources};
use crate::report::{Ending, KeeperRequest, Layers, Report, Resource};
use crate::seccomp::{Listener, Profile};
use crate::usage::Usage;

const PATIENCE: Duration = Duration::from_mins(1);
const PACKING: &str = "pack the sandbox's files";

/// A keeper process. Dropping it ends its jail, and waits until that is gone.
struct Keeper {
    process: Child,
    channel: Channel<KeeperRequest, Report>,
}

impl Keeper {
    fn spawn(mut command: Command) -> Result<Self> {
        let step = "start the jail's keeper";
        let (channel, socket) = Channel::pair().step(step)?;
        // A group of its own keeps it alive to clean up when the owner's whole group is killed.
        command.arg(KEEPER_ARGUMENT).process_group(0);
        let process = command.stdin(socket).stdout(Stdio::null()).stderr(Stdio::piped()).spawn();
        let process = process
            .step(step)
            .map_err(|error| error.remedy("check that /proc is mounted, and `ulimit -u`"))?;
        Ok(Self { process, channel: channel.with_patience(PATIENCE) })
    }

    fn spawn_directly() -> Result<Self> {
        let mut command = Command::new("/proc/self/exe");
        command.arg0("cofferdam").env_clear();
        Self::spawn(command)
    }

    fn start(
        &self,
        order: &KeeperRequest,
        fds: &[BorrowedFd<'_>],
    ) -> std::result::Result<(Report, Vec<OwnedFd>), ChannelError> {
        self.channel.send_with(order, fds)?;
        self.channel.receive_with()
    }

    /// What a keeper that did not answer wrote to standard error.
    fn last_words(&mut self, error: &ChannelError) -> String {
        let _ = self.process.kill();
        let mut text = String::new();
        if let Some(stderr) = self.process.stderr.take() {
            let _ = rustix::io::ioctl_fionbio(&stderr, true);
            let _ = stderr.take(1024).read_to_string(&mut text);
        }
        if text.trim().is_empty() { error.to_string() } else { text.trim().into() }
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        let _ = rustix::net::shutdown(&self.channel, rustix::net::Shutdown::Write);
        let _ = self.process.wait();
    }
}

/// A keeper that waits for its plan. Making it early lets its start overlap the planning.
pub struct Launcher {
    keeper: Keeper,
    in_scope: bool,
}

impl Launcher {
    /// `resources` only decides whether the keeper needs a scope from systemd.
    pub fn new(resources: &Resources) -> Result<Self> {
        match resources.wants_cgroup().then(cgroup::scope_command).flatten() {
            Some(mut command) => {
                command.arg(format!("/proc/{}/exe", std::process::id()));
                Ok(Self { keeper: Keeper::spawn(command)?, in_scope: true })
            }
            None => Ok(Self { keeper: Keeper::spawn_directly()?, in_scope: false }),
        }
    }

    /// Builds the jail. On success every layer is in force, and the role is running with `fds`.
    pub fn launch(self, plan: JailPlan, fds: &[BorrowedFd<'_>]) -> Result<Jail> {
        let Self { mut keeper, in_scope } = self;
        let (profile, has_gate, gate_listens) = (plan.profile(false), plan.has_gate(), plan.gate_listens());
        let order = KeeperRequest::Start(Box::new(plan));
        let mut answer = keeper.start(&order, fds);
        if in_scope && answer.is_err() {
            // systemd gave no scope. The keeper then decides, as on a host without it, what can be enforced.
            let _ = keeper.process.kill();
            keeper = Keeper::spawn_directly()?;
            answer = keeper.start(&order, fds);
        }
        match answer {
            Ok((Report::Started(layers), fds)) => {
                let (mut fds, profile) =
                    (fds.into_iter(), Profile { refuse_set_id: layers.set_id_refused, ..profile });
                let gate = has_gate.then(|| fds.next()).flatten();
                let calls =
                    layers.reports_calls.then(|| fds.next()).flatten().map(|fd| {
                        Listener::new(fd, profile).behind(gate_listens.then(|| fds.next()).flatten())
                    });
                Ok(Jail {
                    keeper,
                    gate,
                    layers,
                    started: Instant::now(),
                    ending: Cell::new(None),
                    sensors: Sensors { calls, decoys: fds.collect() },
                })
            }
            Ok((Report::Failed(error), _)) => Err(error),
            Ok(_) => Err(Failure::new("start the jail", "its keeper answered out of turn")),
            Err(error) => Err(Failure::new("start the jail", keeper.last_words(&error))),
        }
    }
}

/// Something that happened to a running jail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notice {
    /// Reported once for each resource.
    LimitHit(Resource),
    /// The last notice: every process of the jail is gone.
    Ended(Ending),
}

/// What a plan asked for to watch its jail with, as far as the host gives it.
#[derive(Default)]
pub struct Sensors {
    pub calls: Option<Listener>,
    /// Leased, in the plan's order.
    pub decoys: Vec<OwnedFd>,
}

/// A running jail. It is readable when [`Jail::next_notice`] has something. Dropping it ends it.
pub struct Jail {
    keeper: Keeper,
    layers: Layers,
    started: Instant,
    ending: Cell<Option<Ending>>,
    pub sensors: Sensors,
    /// The owner's socket to the gate, if there is one.
    pub gate: Option<OwnedFd>,
}

impl Jail {
    pub fn layers(&self) -> &Layers {
        &self.layers
    }

    /// Kills every process in the jail. [`Notice::Ended`] follows.
    pub fn stop(&self) {
        // This fails only when the keeper has gone, which `next_notice` reports.
        let _ = self.keeper.channel.send(&KeeperRequest::Stop);
    }

    /// Holds every process still, or lets them go on. A jail that cannot be held is killed.
    pub fn set_frozen(&self, frozen: bool) {
        let _ = self.keeper.channel.send(if frozen { &KeeperRequest::Freeze } else { &KeeperRequest::Thaw });
    }

    /// Has the keeper end the jail this long from now, in place of the plan's lifetime.
    pub fn set_lifetime(&self, time: Duration) {
        let _ = self.keeper.channel.send(&KeeperRequest::SetLifetime(time));
    }

    /// Tells the keeper that an idle jail may be about to work, so that a limit which it hits is reported at once.
    pub fn stir(&self) {
        let _ = self.keeper.channel.send(&KeeperRequest::Stir);
    }

    /// When its lifetime began.
    pub fn started(&self) -> Instant {
        self.started
    }

    pub fn packer(&self) -> Result<Packer> {
        let socket = self.keeper.channel.as_fd().try_clone_to_owned().step(PACKING)?;
        Ok(Packer(Channel::new(socket).with_patience(PATIENCE)))
    }

    /// Returns once each limit that has been hit so far has its [`Notice`], or the keeper has gone or hangs.
    pub fn check_limits(&self) {
        let Ok((done, checking)) = io::pipe() else { return };
        if self.keeper.channel.send_with(&KeeperRequest::Check, &[{ checking }.as_fd()]).is_ok() {
            let _ = cofferdam_sys::wait::readable([Some(done.as_fd())], Some(PATIENCE));
        }
    }

    /// By its answer, every earlier order has been carried out.
    pub fn measure(&self) -> Result<Usage> {
        let step = "hear from the jail's keeper";
        let (channel, socket) = Channel::<Usage, Usage>::pair().step(step)?;
        self.keeper.channel.send_with(&KeeperRequest::Measure, &[{ socket }.as_fd()]).step(step)?;
        channel.with_patience(PATIENCE).receive().step(step)
    }

    /// Kills the jail if it still runs, and says how its first process ended, unless the keeper failed.
    pub fn end(&self) -> Option<Ending> {
        self.stop();
        while self.ending.get().is_none() && self.next_notice().is_ok() {}
        self.ending.get()
    }

    pub fn next_notice(&self) -> Result<Notice> {
        let step = "hear from the jail's keeper";
        match self.keeper.channel.receive().step(step)? {
            Report::LimitHit(resource) => Ok(Notice::LimitHit(resource)),
            Report::Ended(ending) => {
                self.ending.set(Some(ending));
                Ok(Notice::Ended(ending))
            }
            Report::Failed(error) => Err(error),
            Report::Started(_) => Err(io::Error::from(io::ErrorKind::InvalidData)).step(step),
        }
    }
}

/// Asks a jail's keeper for archives, from any thread.
pub struct Packer(Channel<KeeperRequest, Report>);

impl Packer {
    /// An archive of what the jail has written at or beneath `top`. Hold the jail still until that has been read.
    pub fn pack(&self, top: &str) -> Result<io::PipeReader> {
        let (reader, writer) = io::pipe().step(PACKING)?;
        self.0.send_with(&KeeperRequest::Pack(top.into()), &[writer.as_fd()]).step(PACKING)?;
        Ok(reader)
    }
}

impl AsFd for Jail {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.keeper.channel.as_fd()
    }
}
