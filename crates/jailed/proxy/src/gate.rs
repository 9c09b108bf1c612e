//! The one way out: decide, then resolve once, then dial only an address that was vetted.

use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use cofferdam_policy::{Destination, Egress, Host, OnDeny, Refusal, Route, is_public};
use tokio::net::TcpStream;
use tokio::sync::{broadcast, watch};
use tokio::time::timeout;

use crate::logins::Logins;
use crate::meter::{Meter, Upstream};
use futures_util::stream::{FuturesUnordered, StreamExt};

use crate::secrets::Secrets;
use crate::tls::Tls;
use crate::{Configuration, Event, Via};

const LOOK_UP_TIMEOUT: Duration = Duration::from_secs(20);
const SHORT_LOOK_UP_TIMEOUT: Duration = Duration::from_secs(2);
const DIAL_TIMEOUT: Duration = Duration::from_secs(20);
/// How long an address has to itself before the next is dialled too, as in RFC 8305.
const HEAD_START: Duration = Duration::from_millis(250);
/// The supervisor gives up on a question before this.
const ASK_TIMEOUT: Duration = Duration::from_mins(3);
const MAX_ADDRESSES: usize = 8;

/// The outside world, which tests replace so that no real address is ever dialled.
pub(crate) trait Internet: Send + Sync + 'static {
    fn look_up(&self, name: String) -> impl Future<Output = io::Result<Vec<IpAddr>>> + Send;
    fn dial(&self, address: SocketAddr) -> impl Future<Output = io::Result<TcpStream>> + Send;
}

pub(crate) struct SystemInternet;

impl Internet for SystemInternet {
    async fn look_up(&self, name: String) -> io::Result<Vec<IpAddr>> {
        let look_up = move || Ok((name, 0).to_socket_addrs()?.map(|address| address.ip()).collect());
        tokio::task::spawn_blocking(look_up).await?
    }

    async fn dial(&self, address: SocketAddr) -> io::Result<TcpStream> {
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        Ok(stream)
    }
}

/// The first few, with IPv6 and IPv4 taking turns, so that a host with one of them broken soon tries the other.
fn in_turns(addresses: Vec<IpAddr>) -> Vec<IpAddr> {
    let preferred = addresses.first().is_some_and(IpAddr::is_ipv6);
    let (first, second): (Vec<_>, Vec<_>) =
        addresses.into_iter().partition(|address| address.is_ipv6() == preferred);
    let pairs = (0..MAX_ADDRESSES).flat_map(|index| [first.get(index), second.get(index)]);
    pairs.flatten().copied().take(MAX_ADDRESSES).collect()
}

pub(crate) enum Closed {
    Denied(Refusal),
    Unreachable(io::Error),
}

impl From<Refusal> for Closed {
    fn from(refusal: Refusal) -> Self {
        Self::Denied(refusal)
    }
}

impl From<io::Error> for Closed {
    fn from(cause: io::Error) -> Self {
        Self::Unreachable(cause)
    }
}

/// What a connection to a server is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Use {
    Stream,
    /// Requests without TLS, which an upstream proxy takes without a tunnel.
    PlainHttp,
}

pub(crate) struct Gate<I> {
    pub rules: watch::Sender<Arc<Egress>>,
    pub secrets: Secrets,
    pub tls: Option<Tls>,
    pub via: Option<Via>,
    pub meter: Arc<Meter>,
    pub logins: Logins,
    pub ssh_hosts: Vec<(Host, Vec<u8>)>,
    pub sandbox: Option<String>,
    /// The destinations whose questions are settled, if there are to be any.
    pub answers: Option<broadcast::Sender<Destination>>,
    internet: I,
}

impl<I: Internet> Gate<I> {
    pub fn new(
        configuration: Configuration,
        internet: I,
        record: impl Fn(Event) + Send + Sync + 'static,
    ) -> io::Result<Self> {
        let Configuration {
            network,
            allows_public_hosts,
            substitutions,
            marks,
            authority,
            roots,
            via,
            logins,
            ssh_hosts,
            sandbox,
            uploaded,
        } = configuration;
        let (egress, meter) = (Egress::new(&network), Arc::new(Meter::new(&network, uploaded, record)));
        Ok(Self {
            rules: watch::Sender::new(Arc::new(egress.open_to_public_hosts(allows_public_hosts))),
            secrets: Secrets::new(substitutions, marks, Arc::clone(&meter)),
            tls: authority.map(|authority| Tls::new(&authority, roots)).transpose()?,
            via,
            meter,
            logins: Logins::new(logins),
            ssh_hosts,
            sandbox,
            answers: (network.on_deny == OnDeny::Ask).then(|| broadcast::Sender::new(1024)),
            internet,
        })
    }

    pub fn egress(&self) -> Arc<Egress> {
        Arc::clone(&self.rules.borrow())
    }

    pub fn record(&self, event: Event) {
        (self.meter.record)(event);
    }

    /// Where only a rule is missing, waits while the user decides. The rules then hold the answer.
    pub async fn ask(&self, destination: &Destination) {
        let Some(answers) = self.answers.as_ref().filter(|_| self.egress().may_ask(destination)) else {
            return;
        };
        let mut answers = answers.subscribe();
        self.record(Event::Asking(destination.clone()));
        let _ = timeout(ASK_TIMEOUT, async {
            while answers.recv().await.is_ok_and(|settled| settled != *destination) {}
        })
        .await;
    }

    /// Records why a destination is closed, and passes that on.
    pub fn close(&self, destination: &Destination, closed: impl Into<Closed>) -> Closed {
        let (destination, closed) = (destination.clone(), closed.into());
        self.record(match &closed {
            Closed::Denied(refusal) => Event::Denied { destination, refusal: refusal.clone() },
            Closed::Unreachable(cause) => {
                Event::Unreachable { destination, cause: cause.to_string().chars().take(400).collect() }
            }
        });
        closed
    }

    pub async fn open(&self, destination: &Destination, purpose: Use) -> Result<Upstream, Closed> {
        self.connect(destination, purpose).await.map_err(|closed| self.close(destination, closed))
    }

    async fn connect(&self, destination: &Destination, purpose: Use) -> Result<Upstream, Closed> {
        let (permit, slot) = (self.egress().decide(destination)?, self.meter.take_slot()?);
        let allowed = |address| {
            self.record(Event::Allowed {
                destination: destination.clone(),
                rule: permit.rule.clone(),
                address,
            });
        };
        let via = self.via.as_ref().filter(|via| via.covers(&destination.host));
        let stream = match (&permit.route, via) {
            (Route::LookUp(name), Some(via)) => {
                // The upstream proxy looks the name up for itself. Here it may well not resolve.
                if let Err(refusal @ Closed::Denied(_)) = self.vetted_addresses(name, destination, true).await
                {
                    return Err(refusal);
                }
                allowed(None);
                let stream = self.dial_proxy(via, (purpose == Use::Stream).then_some(destination)).await?;
                let mut upstream = Upstream::new(stream, slot, self.rules.subscribe(), destination, &permit);
                upstream.is_proxy = purpose == Use::PlainHttp;
                return Ok(upstream);
            }
            (Route::Fixed(address), Some(via)) if is_public(*address) => {
                allowed(Some(*address));
                self.dial_proxy(
                    via,
                    Some(&Destination { host: Host::Address(*address), port: destination.port }),
                )
                .await?
            }
            (Route::Fixed(address), _) => {
                self.dial_any(&[*address], destination.port, |address| allowed(Some(address))).await?
            }
            (Route::LookUp(name), None) => {
                let addresses = self.vetted_addresses(name, destination, false).await?;
                self.dial_any(&addresses, destination.port, |address| allowed(Some(address))).await?
            }
        };
        Ok(Upstream::new(stream, slot, self.rules.subscribe(), destination, &permit))
    }

    async fn dial_any(
        &self,
        addresses: &[IpAddr],
        port: u16,
        announce: impl Fn(IpAddr),
    ) -> io::Result<TcpStream> {
        let mut failure = io::Error::other("the name has no address");
        let (mut waiting, mut dialling) = (addresses.iter().copied(), FuturesUnordered::new());
        loop {
            if let Some(address) = waiting.next() {
                announce(address);
                dialling.push(within(DIAL_TIMEOUT, self.internet.dial((address, port).into())));
            }
            let patience = if waiting.len() > 0 { HEAD_START } else { DIAL_TIMEOUT };
            match tokio::time::timeout(patience, dialling.next()).await {
                Ok(Some(Ok(stream))) => return Ok(stream),
                Ok(Some(Err(error))) => failure = error,
                Ok(None) => return Err(failure),
                Err(_) => {}
            }
        }
    }

    /// The policy names this server, so its address may be a private one.
    async fn dial_proxy(&self, via: &Via, tunnel_to: Option<&Destination>) -> io::Result<TcpStream> {
        let dial = async {
            let addresses = match &via.server.host {
                Host::Address(address) => vec![*address],
                Host::Name(name) => within(LOOK_UP_TIMEOUT, self.internet.look_up(name.clone())).await?,
            };
            let mut stream = self.dial_any(&in_turns(addresses), via.server.port, drop).await?;
            if let Some(destination) = tunnel_to {
                within(DIAL_TIMEOUT, via.open_tunnel(&mut stream, destination)).await?;
            }
            io::Result::Ok(stream)
        };
        dial.await.map_err(|cause| io::Error::other(format!("the upstream proxy {}: {cause}", via.server)))
    }

    async fn vetted_addresses(
        &self,
        name: &str,
        destination: &Destination,
        is_for_proxy: bool,
    ) -> Result<Vec<IpAddr>, Closed> {
        let patience = if is_for_proxy { SHORT_LOOK_UP_TIMEOUT } else { LOOK_UP_TIMEOUT };
        self.record(Event::LookingUp(destination.host.clone()));
        let found = within(patience, self.internet.look_up(name.into())).await?;
        let vet = |address: &IpAddr| match self.egress().may_resolve(&destination.host, *address) {
            true => self
                .egress()
                .check_denied(&Destination { host: Host::Address(*address), port: destination.port }),
            false => Err(Refusal::NotPublic(*address)),
        };
        let vetted = in_turns(found.iter().copied().filter(|address| vet(address).is_ok()).collect());
        // Another proxy may pick any of them.
        found.iter().filter(|_| is_for_proxy || vetted.is_empty()).try_for_each(vet)?;
        Ok(vetted)
    }
}

pub(crate) async fn within<T>(limit: Duration, work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    timeout(limit, work).await?
}
