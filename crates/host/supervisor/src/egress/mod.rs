//! The supervisor's side of egress: it answers look-ups, starts the proxy at the first connection, and hands it
//! the connections that do not come to its own port.

mod logins;
mod proxy;
mod publish;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use cofferdam_policy::{Destination, Host, Network, Refusal};
use cofferdam_proxy::{Configuration, Event, ProxyRequest};
use cofferdam_wire::Result;
use cofferdam_wire::init::{Purpose, is_local_name};
pub(crate) use publish::{OWNERS_TICKETS, Published};

pub(crate) use self::logins::{Logins, Stored};
use self::proxy::Proxy;

pub(crate) struct Egress {
    listener: OwnedFd,
    configuration: Configuration,
    /// Made at the first look-up.
    rules: Option<cofferdam_policy::Egress>,
    proxy: Option<Proxy>,
    is_frozen: bool,
    /// The proxy runs on until a refresh has ended, since the login's old tokens are spent.
    freezes_later: bool,
    /// No proxy is started, and each connection is closed at once.
    pub is_stopped: bool,
    /// Those that the proxy has yet to confirm.
    updates: u32,
    /// By the reports of closed connections, and by the running totals. Either may lag.
    uploaded: (u64, u64),
    pub published: Published,
    pub logins: Logins,
    /// There is someone to ask about what no rule allows.
    pub can_ask: bool,
}

impl Egress {
    pub fn new(
        listener: OwnedFd,
        configuration: Configuration,
        published: Published,
        logins: Logins,
    ) -> Self {
        Self {
            listener,
            configuration,
            rules: None,
            proxy: None,
            is_frozen: false,
            freezes_later: false,
            is_stopped: false,
            updates: 0,
            uploaded: (0, 0),
            published,
            logins,
            can_ask: false,
        }
    }

    /// Starts the proxy ahead of the first connection.
    pub fn prepare(&mut self) -> Result<()> {
        self.running().map(drop)
    }

    fn running(&mut self) -> Result<&Proxy> {
        let proxy =
            self.proxy.take().map_or_else(|| proxy::start(self.listener.as_fd(), &self.configuration), Ok)?;
        Ok(self.proxy.insert(proxy))
    }

    /// Call it when this is readable.
    pub fn advance(&mut self) -> Result<Option<Event>> {
        match &self.proxy {
            Some(proxy) => {
                let event = proxy.channel.receive().map_err(|error| proxy.explain(error))?;
                self.updates = self.updates.saturating_sub((event == Event::Updated).into());
                count_upload(&mut self.uploaded, &event);
                self.logins.hear(&event, &mut self.configuration);
                let turn = self.logins.take_turn(self.is_frozen);
                self.tell(turn).map(|()| Some(event))
            }
            None if self.is_stopped => {
                // The listener is the sandbox's own, so this must not wait if it has taken the connection back.
                let _ = rustix::io::ioctl_fionbio(&self.listener, true)
                    .and_then(|()| rustix::net::accept(&self.listener));
                Ok(None)
            }
            None => self.running().map(|_| None),
        }
    }

    /// For news that a proxy which starts later has in its configuration.
    pub fn tell(&self, news: impl IntoIterator<Item = ProxyRequest>) -> Result<()> {
        let Some(proxy) = &self.proxy else { return Ok(()) };
        news.into_iter().try_for_each(|news| proxy.channel.send(&news).map_err(|error| proxy.explain(error)))
    }

    pub fn tick(&mut self) -> Result<()> {
        let turn = self.logins.take_turn(self.is_frozen);
        if self.freezes_later {
            self.set_frozen(true);
        }
        let news = if self.is_frozen { Vec::new() } else { self.logins.follow(&mut self.configuration) };
        self.tell(news.into_iter().chain(turn))
    }

    pub fn rules(&mut self) -> &cofferdam_policy::Egress {
        let Configuration { network, allows_public_hosts, .. } = &self.configuration;
        self.rules.get_or_insert_with(|| {
            cofferdam_policy::Egress::new(network).open_to_public_hosts(*allows_public_hosts)
        })
    }

    /// The ports on which a name may be reached, or asked about. No query leaves the machine for this.
    pub fn look_up(&mut self, name: &str) -> std::result::Result<Vec<u16>, Refusal> {
        let Ok(host @ Host::Name(_)) = name.parse() else { return Err(Refusal::HostNotAllowed) };
        let (can_ask, rules) = (self.can_ask && !is_local_name(name), self.rules());
        rules.ports(&host).or_else(|refusal| {
            Some(rules.ports_to_ask_about(&host)).filter(|ports| can_ask && !ports.is_empty()).ok_or(refusal)
        })
    }

    /// The placeholders and decoys that are in a name.
    pub fn marks_in(&self, name: &str) -> Vec<String> {
        let found = self.configuration.marks.iter().filter(|mark| name.contains(&mark.text));
        found.map(|mark| mark.name.clone()).collect()
    }

    /// A stream that fits nothing is closed.
    pub fn carry(&mut self, purpose: Purpose, stream: OwnedFd) -> Result<()> {
        let (order, outer) = match purpose {
            Purpose::Outbound { name, port } => {
                (name.parse().ok().map(|host| ProxyRequest::Carry(Destination { host, port })), None)
            }
            Purpose::Transfer(_) => (None, None),
            Purpose::SshAgent => {
                let agent = (!self.configuration.ssh_hosts.is_empty()).then(ssh_agent).flatten();
                agent.map(|agent| (ProxyRequest::Ssh, agent.into())).unzip()
            }
            Purpose::Inbound(ticket) => {
                self.published.take(ticket).map(|outer| (ProxyRequest::Join, outer)).unzip()
            }
        };
        let Some(order) = order.filter(|_| !self.is_stopped) else { return Ok(()) };
        let (proxy, fds) =
            (self.running()?, [stream.as_fd()].into_iter().chain(outer.as_ref().map(AsFd::as_fd)));
        proxy.channel.send_with(&order, &fds.collect::<Vec<_>>()).map_err(|error| proxy.explain(error))
    }

    pub fn set_frozen(&mut self, frozen: bool) {
        (self.is_frozen, self.freezes_later) = (frozen, frozen && self.logins.is_refreshing());
        self.proxy.iter().filter(|_| !self.freezes_later).for_each(|proxy| proxy.jail.set_frozen(frozen));
    }

    /// Returns once new connections follow these `allow` and `deny` lists, and those that they do not allow are cut.
    /// A frozen proxy follows them as it wakes.
    pub fn allow(&mut self, Network { allow, deny, .. }: Network, mut hear: impl FnMut(Event)) -> Result<()> {
        (self.configuration.network.allow, self.configuration.network.deny, self.rules) = (allow, deny, None);
        let Some(proxy) = &self.proxy else { return Ok(()) };
        let order = ProxyRequest::Update(Box::new(self.configuration.network.clone()));
        proxy.channel.send(&order).map_err(|error| proxy.explain(error))?;
        self.updates += 1;
        while !self.is_frozen && self.updates > 0 {
            self.advance()?.into_iter().for_each(&mut hear);
        }
        Ok(())
    }

    pub fn holds_secret(&self, text: &[u8]) -> bool {
        let mut values = self.configuration.substitutions.iter().map(|secret| &secret.value);
        values.any(|value| !value.is_empty() && text.windows(value.len()).any(|part| part == value))
    }

    /// Ends the proxy, and hears what it had still to report. Returns whether it had broken its filter.
    /// A later connection starts another, which has only what is left of the cap on uploads.
    pub fn stop_proxy(&mut self, mut hear: impl FnMut(Event)) -> bool {
        let is_refreshing = self.logins.is_refreshing();
        let hear = |event| {
            self.logins.hear(&event, &mut self.configuration);
            count_upload(&mut self.uploaded, &event);
            hear(event);
        };
        let has_escaped = self
            .proxy
            .take()
            .is_some_and(|proxy| proxy.finish(!self.is_frozen || is_refreshing, is_refreshing, hear));
        self.logins.abandon();
        (self.configuration.uploaded, self.updates) = (self.uploaded.0.max(self.uploaded.1), 0);
        has_escaped
    }

    /// For a sandbox that has been replaced. Stop the proxy first.
    pub fn move_to(&mut self, listener: OwnedFd) {
        (self.listener, self.is_frozen, self.freezes_later) = (listener, false, false);
        self.published.hang_up();
    }
}

/// It does not wait for an agent that is busy.
fn ssh_agent() -> Option<OwnedFd> {
    use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None).ok()?;
    rustix::net::connect(&socket, &SocketAddrUnix::new(std::env::var_os("SSH_AUTH_SOCK")?).ok()?)
        .ok()
        .map(|()| socket)
}

fn count_upload((closed, running): &mut (u64, u64), event: &Event) {
    match event {
        Event::Closed { sent, .. } => *closed = closed.saturating_add(*sent),
        Event::Uploaded { bytes, .. } => *running = running.saturating_add(*bytes),
        _ => {}
    }
}

impl AsFd for Egress {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.proxy.as_ref().map_or(self.listener.as_fd(), |proxy| proxy.channel.as_fd())
    }
}
