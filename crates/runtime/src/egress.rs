//! The supervisor's side of egress: it starts the proxy at the first connection, and hears its decisions.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use cofferdam_jail::{self as jail, Ending, Enforce, Entry, Filter, Jail, JailPlan, Kind, Launcher, Limit};
use cofferdam_policy::Network;
use cofferdam_proxy::{Configuration, Event};
use cofferdam_wire::{Channel, ChannelError, Failure, Result, Step};

const PATIENCE: Duration = Duration::from_secs(30);
const PROXY_MEMORY_BYTES: u64 = 512 << 20;
const PROXY_THREADS: u64 = 32;

pub(crate) enum Egress {
    Waiting { listener: OwnedFd, network: Network },
    Running { channel: Channel<Configuration, Event>, jail: Jail },
}

impl Egress {
    /// Call it when this is readable.
    pub fn advance(&mut self) -> Result<Option<Event>> {
        match self {
            Self::Waiting { listener, network } => {
                *self = start(listener.as_fd(), network)?;
                Ok(None)
            }
            Self::Running { channel, jail } => channel.receive().map(Some).map_err(|error| {
                let cause = match (error, jail.end()) {
                    (ChannelError::Closed, Some(ending)) => format!("it {ending}"),
                    (error, _) => error.to_string(),
                };
                Failure::new("keep the egress proxy running", cause)
            }),
        }
    }

    pub fn set_frozen(&self, frozen: bool) {
        if let Self::Running { jail, .. } = self {
            jail.set_frozen(frozen);
        }
    }

    /// Ends the proxy, and hears what it had still to report. Returns whether it had broken its filter.
    pub fn finish(self, hear: impl FnMut(Event)) -> bool {
        let Self::Running { channel, jail } = self else { return false };
        let ending = jail.end();
        std::iter::from_fn(|| channel.receive().ok()).for_each(hear);
        ending == Some(Ending::BROKE_FILTER)
    }
}

impl AsFd for Egress {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Waiting { listener, .. } => listener.as_fd(),
            Self::Running { channel, .. } => channel.as_fd(),
        }
    }
}

fn start(listener: BorrowedFd<'_>, network: &Network) -> Result<Egress> {
    let mut plan = JailPlan::closed(cofferdam_proxy::ROLE, Filter::Proxy);
    plan.network = jail::Network::Host;
    plan.resources.memory_bytes = Some(Limit { value: PROXY_MEMORY_BYTES, enforce: Enforce::Rlimit });
    plan.resources.pids = Some(Limit { value: PROXY_THREADS, enforce: Enforce::Rlimit });
    let read = |path| std::fs::read(path).unwrap_or_default();
    plan.entries = vec![
        Entry::new("/etc/hosts", Kind::File(read("/etc/hosts"))),
        Entry::new("/etc/resolv.conf", Kind::File(without_search_domains(&read("/etc/resolv.conf")))),
        Entry::new("/etc/nsswitch.conf", Kind::File(b"hosts: files dns\n".into())),
    ];

    let step = "start the egress proxy";
    let (channel, socket) = Channel::pair().step(step)?;
    let jail = Launcher::new(&plan.resources)?.launch(plan, &[socket.as_fd(), listener])?;
    let channel = channel.with_patience(PATIENCE);
    channel.send(&Configuration(network.clone())).step(step)?;
    Ok(Egress::Running { channel, jail })
}

/// With a search domain, looking up an allowed name could ask for, and reach, one that is not.
fn without_search_domains(settings: &[u8]) -> Vec<u8> {
    let lines = settings.split_inclusive(|byte| *byte == b'\n');
    lines
        .filter(|line| line.starts_with(b"nameserver") || line.starts_with(b"options"))
        .flatten()
        .copied()
        .collect()
}
