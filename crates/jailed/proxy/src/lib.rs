//! The egress proxy, for one sandbox, to the hosts that its policy allows.
//!
//! It runs in a jail of its own, and reports each decision to the supervisor before acting on it.

mod body;
mod client;
mod connect;
mod forward;
mod front;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod gate;
mod hello;
mod http;
mod logins;
mod messages;
mod meter;
mod relay;
mod reply;
mod secrets;
mod socks;
mod ssh;
#[cfg(test)]
mod tests;
mod tls;
mod tokens;
mod tunnel;
mod via;

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use cofferdam_policy::{Egress, Refusal};
use cofferdam_wire::Channel;
pub use messages::{Configuration, Event, LoginPlaceholders, Mark, ProxyRequest, Substitution, Tokens};
use rustix::process::{Resource, getrlimit};
pub use tls::Authority;
pub use tokens::{EXCHANGE_TIME, unsigned};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, oneshot};
pub use via::Via;

use crate::gate::{Gate, Internet, SystemInternet};

/// The name of this role.
pub const ROLE: &str = "proxy";

/// Of clients, and again of servers. This bounds the proxy's memory and descriptors.
const MAX_CONNECTIONS: usize = 480;
/// How many more may wait for their turn, as they do in the backlog of the proxy's own port.
const MAX_WAITING: usize = 4096;
/// What the proxy needs with all those open.
pub const DESCRIPTORS: u64 = 2 * (MAX_CONNECTIONS + MAX_WAITING) as u64 + 256;
const MAX_LOOK_UPS: usize = 16;
/// How long a client may take over a greeting, a handshake or a request's head, or pause in a request's body.
const PATIENCE: Duration = Duration::from_secs(if cfg!(test) { 3 } else { 30 });

/// The role's entry point. Its descriptors are the channel to the supervisor and the sandbox's listener.
pub fn main(fds: Vec<OwnedFd>) -> i32 {
    i32::from(run(fds).is_err())
}

fn run(fds: Vec<OwnedFd>) -> io::Result<()> {
    let [channel, listener] = fds.try_into().map_err(|_| io::ErrorKind::InvalidInput)?;
    let supervisor = Channel::<Event, Configuration>::new(channel);
    let configuration: Configuration = supervisor.receive().map_err(io::Error::other)?;
    let allows_public_hosts = configuration.allows_public_hosts;
    let orders = Arc::new(supervisor.retype::<Event, ProxyRequest>());
    let supervisor = Arc::clone(&orders);
    // Sending blocks the whole proxy, so nothing leaves faster than the supervisor can record it.
    let record = move |event: Event| {
        if supervisor.send(&event).is_err() {
            std::process::exit(1);
        }
    };
    let gate = Arc::new(Gate::new(configuration, SystemInternet, record)?);
    let slots = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    // A descriptor that the kernel could not deliver would end the proxy.
    let descriptors =
        usize::try_from(getrlimit(Resource::Nofile).current.unwrap_or(DESCRIPTORS)).unwrap_or(0);
    let max_waiting = (descriptors.saturating_sub(2 * MAX_CONNECTIONS + 48) / 2).clamp(8, MAX_WAITING);
    let listener = std::net::TcpListener::from(listener);
    listener.set_nonblocking(true)?;
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(MAX_LOOK_UPS)
        .build()?;

    // A thread of its own, so that the supervisor's orders never wait behind the proxy's reports.
    let ((running, finished), shared) =
        (oneshot::channel::<()>(), (runtime.handle().clone(), gate.clone(), slots.clone()));
    std::thread::Builder::new().spawn(move || {
        let (_running, (runtime, gate, slots)) = (running, shared);
        let places = Arc::new(Semaphore::new(max_waiting));
        while let Ok((order, fds)) = orders.receive_with() {
            let order = match order {
                ProxyRequest::Finish => break,
                order @ (ProxyRequest::Carry(_) | ProxyRequest::Join | ProxyRequest::Ssh) => order,
                news => {
                    hear(news, &gate, &runtime, allows_public_hosts);
                    continue;
                }
            };
            let (gate, slots, place) =
                (Arc::clone(&gate), Arc::clone(&slots), Arc::clone(&places).try_acquire_owned());
            // Reports come from the runtime's thread alone.
            runtime.spawn(async move {
                if place.is_ok() {
                    let _slot = slots.acquire().await;
                    drop(place);
                    let _ = obey(order, fds, gate).await;
                } else if let ProxyRequest::Carry(destination) = order {
                    gate.close(&destination, Refusal::Capped("limit of connections".into()));
                }
            });
        }
    })?;
    runtime.block_on(async {
        tokio::select! {
            ended = serve(TcpListener::from_std(listener)?, Arc::clone(&gate), slots) => ended?,
            _ = finished => {}
        }
        // The server may have retired the old tokens by now, so the new ones must not be lost.
        let _ = gate.logins.refresh_tokens.try_send(None);
        drop(gate.logins.turn.lock().await);
        io::Result::Ok(())
    })?;
    // Each open connection reports its byte counts as it is dropped.
    runtime.shutdown_background();
    Ok(())
}

fn hear(
    news: ProxyRequest,
    gate: &Arc<Gate<impl Internet>>,
    runtime: &tokio::runtime::Handle,
    allows_public_hosts: bool,
) {
    match news {
        ProxyRequest::Update(network) => {
            gate.rules
                .send_replace(Arc::new(Egress::new(&network).open_to_public_hosts(allows_public_hosts)));
            let gate = Arc::clone(gate);
            runtime.spawn(async move { gate.record(Event::Updated) });
        }
        ProxyRequest::Answered(destination) => {
            _ = gate.answers.as_ref().map(|answers| answers.send(destination))
        }
        ProxyRequest::Renewed(name, value) => gate.secrets.renew(&name, &value),
        ProxyRequest::RefreshToken(token) => _ = gate.logins.refresh_tokens.try_send(token),
        _ => {}
    }
}

async fn obey(order: ProxyRequest, fds: Vec<OwnedFd>, gate: Arc<Gate<impl Internet>>) -> io::Result<()> {
    // From a guest these are Unix sockets, which read, write and shut down alike.
    let mut streams = fds.into_iter().map(std::net::TcpStream::from);
    let mut next = || {
        let stream = streams.next().ok_or(io::ErrorKind::InvalidInput)?;
        stream.set_nonblocking(true)?;
        let _ = stream.set_nodelay(true);
        TcpStream::from_std(stream)
    };
    match order {
        ProxyRequest::Carry(destination) => front::carry(next()?, destination, gate).await,
        ProxyRequest::Ssh => ssh::serve(next()?, next()?, &gate).await?,
        _ => drop(tokio::io::copy_bidirectional(&mut next()?, &mut next()?).await),
    }
    Ok(())
}

/// Past the slots, connections wait in the listener's backlog.
async fn serve(
    listener: TcpListener,
    gate: Arc<Gate<impl Internet>>,
    slots: Arc<Semaphore>,
) -> io::Result<()> {
    loop {
        // An error is a client that has gone, or a passing shortage of descriptors.
        let Ok((client, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(10)).await;
            continue;
        };
        let slot = Arc::clone(&slots).acquire_owned().await.map_err(io::Error::other)?;
        let _ = client.set_nodelay(true);
        let gate = Arc::clone(&gate);
        tokio::spawn(async move {
            front::serve(client, gate).await;
            drop(slot);
        });
    }
}
