//! The proxy's process, as the supervisor sees it.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use cofferdam_jail::{
    Ending, Enforce, Entry, Filter, Jail, JailPlan, Kind, Launcher, Limit, {self as jail},
};
use cofferdam_proxy::{Configuration, Event, ProxyRequest};
use cofferdam_sys::wait::readable;
use cofferdam_wire::{Channel, ChannelError, Failure, Result, Step};

const PATIENCE: Duration = Duration::from_secs(30);
/// For the byte counts of the connections that are still open.
const LAST_WAIT: Duration = Duration::from_secs(2);
const PROXY_MEMORY_BYTES: u64 = 1 << 30;
const PROXY_THREADS: u64 = 32;

pub(super) struct Proxy {
    pub channel: Channel<ProxyRequest, Event>,
    pub jail: Jail,
}

impl Proxy {
    pub fn explain(&self, error: ChannelError) -> Failure {
        let cause = match (error, self.jail.end()) {
            (ChannelError::Closed, Some(ending)) => format!("it {ending}"),
            (error, _) => error.to_string(),
        };
        Failure::new("keep the egress proxy running", cause)
    }

    /// Ends the proxy, and hears what it had still to report. Returns whether it had broken its filter.
    pub fn finish(self, may_close: bool, is_refreshing: bool, mut hear: impl FnMut(Event)) -> bool {
        let deadline =
            Instant::now() + if is_refreshing { cofferdam_proxy::EXCHANGE_TIME } else { LAST_WAIT };
        let speaks = || {
            let left = deadline.checked_duration_since(Instant::now());
            left.is_some() && readable([Some(self.channel.as_fd())], left).is_ok_and(|[speaks]| speaks)
        };
        if may_close && self.channel.send(&ProxyRequest::Finish).is_ok() {
            std::iter::from_fn(|| speaks().then(|| self.channel.receive().ok())?).for_each(&mut hear);
        }
        let ending = self.jail.end();
        std::iter::from_fn(|| self.channel.receive().ok()).for_each(hear);
        ending == Some(Ending::BROKE_FILTER)
    }
}

pub(super) fn start(listener: BorrowedFd<'_>, configuration: &Configuration) -> Result<Proxy> {
    let mut plan = JailPlan::closed(cofferdam_proxy::ROLE, Filter::Proxy);
    plan.network = jail::Network::Host;
    plan.resources.memory_bytes = Some(Limit { value: PROXY_MEMORY_BYTES, enforce: Enforce::Rlimit });
    plan.resources.pids = Some(Limit { value: PROXY_THREADS, enforce: Enforce::Rlimit });
    plan.resources.descriptors = cofferdam_proxy::DESCRIPTORS;
    let read = |path| std::fs::read(path).unwrap_or_default();
    plan.entries = vec![
        Entry::new("/etc/hosts", Kind::File(read("/etc/hosts"))),
        Entry::new("/etc/resolv.conf", Kind::File(without_search_domains(&read("/etc/resolv.conf")))),
        Entry::new("/etc/nsswitch.conf", Kind::File(b"hosts: files dns\n".into())),
    ];

    let step = "start the egress proxy";
    let (channel, socket) = Channel::<Configuration, Event>::pair().step(step)?;
    let jail = Launcher::new(&plan.resources)?.launch(plan, &[socket.as_fd(), listener])?;
    let channel = channel.with_patience(PATIENCE);
    channel.send(configuration).step(step)?;
    Ok(Proxy { channel: channel.retype(), jail })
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
