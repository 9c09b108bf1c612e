//! The one way out: decide, then resolve once, then dial only an address that was vetted.

use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use cofferdam_policy::{Destination, Egress, Permit, Refusal, Route, is_public};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::Event;
use crate::meter::{Meter, Upstream};

const LOOK_UP_TIMEOUT: Duration = Duration::from_secs(20);
const DIAL_TIMEOUT: Duration = Duration::from_secs(20);
/// For an address that has another behind it.
const SHORT_DIAL_TIMEOUT: Duration = Duration::from_secs(4);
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

pub(crate) enum Closed {
    Denied(Refusal),
    Unreachable(io::Error),
}

pub(crate) struct Gate<I> {
    egress: Egress,
    internet: I,
    meter: Arc<Meter>,
}

impl<I: Internet> Gate<I> {
    pub fn new(egress: Egress, internet: I, record: impl Fn(Event) + Send + Sync + 'static) -> Self {
        Self {
            egress,
            internet,
            meter: Arc::new(Meter { unreported: Default::default(), record: Box::new(record) }),
        }
    }

    pub fn record(&self, event: Event) {
        (self.meter.record)(event);
    }

    pub async fn open(&self, destination: &Destination) -> Result<(Upstream, Permit), Closed> {
        self.connect(destination).await.inspect_err(|closed| {
            let destination = destination.clone();
            self.record(match closed {
                Closed::Denied(refusal) => Event::Denied { destination, refusal: refusal.clone() },
                Closed::Unreachable(cause) => Event::Unreachable { destination, cause: cause.to_string() },
            });
        })
    }

    async fn connect(&self, destination: &Destination) -> Result<(Upstream, Permit), Closed> {
        let permit = self.egress.decide(destination).map_err(Closed::Denied)?;
        let addresses = match &permit.route {
            Route::Fixed(address) => vec![*address],
            Route::LookUp(name) => {
                self.record(Event::LookingUp(destination.host.clone()));
                self.public_addresses(name).await?
            }
        };
        let mut failure = io::Error::other("the name has no address");
        for (index, &address) in addresses.iter().enumerate() {
            self.record(Event::Allowed {
                destination: destination.clone(),
                rule: permit.rule.clone(),
                address,
            });
            let patience = if index + 1 < addresses.len() { SHORT_DIAL_TIMEOUT } else { DIAL_TIMEOUT };
            match within(patience, self.internet.dial((address, destination.port).into())).await {
                Ok(stream) => {
                    let (destination, meter) = (destination.clone(), Arc::clone(&self.meter));
                    return Ok((Upstream { stream, destination, meter }, permit));
                }
                Err(error) => failure = error,
            }
        }
        Err(Closed::Unreachable(failure))
    }

    async fn public_addresses(&self, name: &str) -> Result<Vec<IpAddr>, Closed> {
        let found =
            within(LOOK_UP_TIMEOUT, self.internet.look_up(name.into())).await.map_err(Closed::Unreachable)?;
        let public: Vec<_> =
            found.iter().copied().filter(|address| is_public(*address)).take(MAX_ADDRESSES).collect();
        match found.first() {
            Some(private) if public.is_empty() => Err(Closed::Denied(Refusal::NotPublic(*private))),
            _ => Ok(public),
        }
    }
}

pub(crate) async fn within<T>(limit: Duration, work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    timeout(limit, work).await?
}
