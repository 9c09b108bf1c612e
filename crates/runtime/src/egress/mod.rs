//! The supervisor's side of egress: it answers look-ups, starts the proxy at the first connection, and hands it
//! the connections that do not come to its own port.

mod proxy;
mod publish;
mod setup;
mod trust;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use cofferdam_policy::{Destination, Host, Refusal};
use cofferdam_proxy::{Configuration, Event, Order};
use cofferdam_wire::Result;
use cofferdam_wire::agent::Purpose;
pub(crate) use publish::Published;
pub(crate) use setup::{Inside, prepare};

use self::proxy::Proxy;

pub(crate) struct Egress {
    listener: OwnedFd,
    configuration: Configuration,
    /// Made at the first look-up.
    rules: Option<cofferdam_policy::Egress>,
    proxy: Option<Proxy>,
    is_frozen: bool,
    pub published: Published,
}

impl Egress {
    pub fn new(listener: OwnedFd, configuration: Configuration, published: Published) -> Self {
        Self { listener, configuration, rules: None, proxy: None, is_frozen: false, published }
    }

    fn running(&mut self) -> Result<&Proxy> {
        let proxy =
            self.proxy.take().map_or_else(|| proxy::start(self.listener.as_fd(), &self.configuration), Ok)?;
        Ok(self.proxy.insert(proxy))
    }

    /// Call it when this is readable.
    pub fn advance(&mut self) -> Result<Option<Event>> {
        match &self.proxy {
            Some(proxy) => proxy.channel.receive().map(Some).map_err(|error| proxy.explain(error)),
            None => self.running().map(|_| None),
        }
    }

    /// The ports on which a name may be reached. No query leaves the machine for this.
    pub fn look_up(&mut self, name: &str) -> std::result::Result<Vec<u16>, Refusal> {
        let Configuration { network, is_learning, .. } = &self.configuration;
        let rules = self.rules.get_or_insert_with(|| {
            let rules = cofferdam_policy::Egress::new(network);
            if *is_learning { rules.learning() } else { rules }
        });
        match name.parse() {
            Ok(host @ Host::Name(_)) => rules.ports(&host),
            _ => Err(Refusal::HostNotAllowed),
        }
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
                (name.parse().ok().map(|host| Order::Carry(Destination { host, port })), None)
            }
            Purpose::Inbound(ticket) => self.published.take(ticket).map(|outer| (Order::Join, outer)).unzip(),
        };
        let Some(order) = order else { return Ok(()) };
        let (proxy, fds) =
            (self.running()?, [stream.as_fd()].into_iter().chain(outer.as_ref().map(AsFd::as_fd)));
        proxy.channel.send_with(&order, &fds.collect::<Vec<_>>()).map_err(|error| proxy.explain(error))
    }

    pub fn set_frozen(&mut self, frozen: bool) {
        self.is_frozen = frozen;
        self.proxy.iter().for_each(|proxy| proxy.jail.set_frozen(frozen));
    }

    /// Ends the proxy, and hears what it had still to report. Returns whether it had broken its filter.
    pub fn finish(self, hear: impl FnMut(Event)) -> bool {
        self.proxy.is_some_and(|proxy| proxy.finish(!self.is_frozen, hear))
    }
}

impl AsFd for Egress {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.proxy.as_ref().map_or(self.listener.as_fd(), |proxy| proxy.channel.as_fd())
    }
}
