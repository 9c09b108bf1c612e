//! `cofferdam serve`: E2B's API over long-lived sandboxes, for several tenants.
//!
//! This is the broker, which is root. It reads nothing from the network or from a sandbox's ports: a jailed front end
//! does that, and sends typed requests. The broker checks the credential of each, and only then calls the manager.

mod access;
mod dispatch;
mod front;
pub mod selftest;
mod streams;

use std::sync::Arc;

use cofferdam_api::{lock, log};
use cofferdam_frontend::listen;
use cofferdam_manager::{Server, Settings, node};
use cofferdam_wire::{Failure, Result, Step};

use crate::dispatch::Broker;

/// Runs until SIGTERM or SIGINT. The sandboxes go on, and the next server adopts them.
pub fn serve(settings: Settings) -> Result<()> {
    settings.check()?;
    if !rustix::process::geteuid().is_root() {
        return Err(Failure::new("serve", "only root can give each sandbox a host user of its own")
            .remedy("run it as root"));
    }
    // A node that is vulnerable says so, and serves until its turn.
    if !settings.allows_unpatched_host && settings.fleet.is_none() {
        let (state, is_public) = (cofferdam_state::state_path()?, !settings.door.listen.ip().is_loopback());
        if let Some(warning) =
            cofferdam_advisory::refuse_vulnerable(&settings.upkeep.root, &state, is_public)?
        {
            log::warn("host", warning, serde_json::json!({}));
        }
    }
    let broker = Broker::open(settings)?;
    let server: &Arc<Server> = &broker.server;
    cofferdam_frontend::block_on(async {
        let reload = listen::reload_signal()?;
        // Adoption needs the tenants' terms, and gateways must not come before it.
        let joined = node::join(server).await?;
        tokio::task::block_in_place(|| server.adopt().and_then(|()| server.keep_up()))?;
        let socket = server.settings.door.bind()?;
        let address = socket.local_addr().step("listen")?;
        let (stop, configuration) = (listen::stop_signal()?, front::configure(server)?);
        let has_tls = configuration.tls.is_some();
        let first = front::Front::start(&broker, &socket, configuration)?;
        if let Some(joined) = joined {
            joined.report(address.port())?;
        }
        listen::announce(address, has_tls);
        first.keep_up(&broker, socket, reload, stop).await
    })?;
    lock(&server.store).checkpoint()
}
