//! The three ways in which a connection names its destination: HTTP, SOCKS5, or the address that it was made to.

use std::sync::Arc;

use cofferdam_policy::Destination;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;

use crate::client::Client;
use crate::gate::{Closed, Gate, Internet, within};
use crate::tunnel::Tunnel;
use crate::{Event, PATIENCE, socks};

/// A connection to the proxy's own port.
pub(crate) async fn serve(mut client: TcpStream, gate: Arc<Gate<impl Internet>>) {
    let mut seen = Vec::with_capacity(4096);
    if within(PATIENCE, client.read_buf(&mut seen)).await.is_err() {
        return;
    }
    let opened = match seen.first() {
        None => None,
        Some(&socks::VERSION) => open_by_socks(Client::new(client, seen), &gate).await,
        Some(_) => crate::connect::serve_proxy(Client::new(client, seen), Arc::clone(&gate)).await,
    };
    if let Some((tunnel, client)) = opened {
        tunnel.run(client.stream, client.seen.into(), gate).await;
    }
}

async fn open_by_socks(
    mut client: Client<TcpStream>,
    gate: &Gate<impl Internet>,
) -> Option<(Tunnel, Client<TcpStream>)> {
    let Some(destination) = within(PATIENCE, socks::read_request(&mut client)).await.ok().flatten() else {
        gate.record(Event::Malformed);
        return socks::reply(&mut client, socks::NOT_SUPPORTED).await.ok().and(None);
    };
    let opened = Tunnel::open(destination, gate).await;
    let code = match opened {
        Ok(_) => socks::SUCCEEDED,
        Err(Closed::Denied(_)) => socks::NOT_ALLOWED,
        Err(Closed::Unreachable(_)) => socks::UNREACHABLE,
    };
    socks::reply(&mut client, code).await.ok()?;
    Some((opened.ok()?, client))
}

/// A connection that the workload believes to be direct.
pub(crate) async fn carry(client: TcpStream, destination: Destination, gate: Arc<Gate<impl Internet>>) {
    if let Ok(tunnel) = Tunnel::open(destination, &gate).await {
        tunnel.run(client, Vec::new(), gate).await;
    }
}
