//! The egress proxy: HTTP and CONNECT, for one sandbox, to the hosts that its policy allows.
//!
//! It runs in a jail of its own, and reports each decision to the supervisor before acting on it.

mod gate;
mod hello;
mod http;
mod meter;
#[cfg(test)]
mod tests;
mod tunnel;

use std::io;
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use cofferdam_policy::{Destination, Egress, Host, Network, Refusal, Rule};
use cofferdam_wire::{Channel, Message};
use serde::{Deserialize, Serialize};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

use crate::gate::{Gate, Internet, SystemInternet};

/// The name of this role.
pub const ROLE: &str = "proxy";

/// Further connections wait in the listener's backlog. This bounds the proxy's memory and descriptors.
const MAX_CONNECTIONS: usize = 480;
const MAX_LOOK_UPS: usize = 16;

/// The one message that the proxy receives.
#[derive(Serialize, Deserialize)]
pub struct Configuration(pub Network);

impl Message for Configuration {
    const MAX_BYTES: usize = 8 << 20;
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Event {
    /// The proxy is about to look up this allowed name.
    LookingUp(Host),
    /// The proxy is about to dial this address.
    Allowed {
        destination: Destination,
        rule: Rule,
        address: IpAddr,
    },
    Denied {
        destination: Destination,
        refusal: Refusal,
    },
    /// The destination is allowed, but its name did not resolve or nothing answered.
    Unreachable {
        destination: Destination,
        cause: String,
    },
    /// A request named no valid destination.
    Malformed,
    /// The sandbox has sent this much more to the destination.
    Uploaded {
        destination: Destination,
        bytes: u64,
    },
}

impl Message for Event {
    const MAX_BYTES: usize = 4 << 10;
}

/// The role's entry point. Its descriptors are the channel to the supervisor and the sandbox's listener.
pub fn main(fds: Vec<OwnedFd>) -> i32 {
    i32::from(run(fds).is_err())
}

fn run(fds: Vec<OwnedFd>) -> io::Result<()> {
    let [channel, listener] = fds.try_into().map_err(|_| io::ErrorKind::InvalidInput)?;
    let supervisor = Channel::<Event, Configuration>::new(channel);
    let Configuration(network) = supervisor.receive().map_err(io::Error::other)?;
    // Sending blocks the whole proxy, so nothing leaves faster than the supervisor can record it.
    let record = move |event: Event| {
        if supervisor.send(&event).is_err() {
            std::process::exit(1);
        }
    };
    let gate = Gate::new(Egress::new(&network), SystemInternet, record);
    let listener = std::net::TcpListener::from(listener);
    listener.set_nonblocking(true)?;
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(MAX_LOOK_UPS)
        .build()?;
    runtime.block_on(async { serve(TcpListener::from_std(listener)?, gate).await })
}

async fn serve(listener: TcpListener, gate: Gate<impl Internet>) -> io::Result<()> {
    let (gate, slots) = (Arc::new(gate), Arc::new(Semaphore::new(MAX_CONNECTIONS)));
    loop {
        let slot = Arc::clone(&slots).acquire_owned().await.map_err(io::Error::other)?;
        // An error is a client that has gone, or a passing shortage of descriptors.
        let Ok((client, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(10)).await;
            continue;
        };
        let _ = client.set_nodelay(true);
        let gate = Arc::clone(&gate);
        tokio::spawn(async move {
            http::serve(client, &gate).await;
            drop(slot);
        });
    }
}
