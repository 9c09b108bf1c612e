//! `cofferdam serve`: E2B's API over long-lived sandboxes, for several tenants.
//!
//! This is the broker, which is root. It has the database, the quotas and the ceiling policy, and it reads nothing from
//! the network or from a sandbox's ports: a jailed front end does that, and sends the typed requests that `dispatch.rs`
//! checks. Each sandbox has its own warden, so it outlives both.

mod access;
mod adopt;
mod builds;
mod ceiling;
mod create;
mod describe;
mod dispatch;
mod drain;
mod expiry;
mod front;
mod lifecycle;
mod member;
mod node;
mod own;
mod quota;
pub mod selftest;
mod service;
mod settings;
mod snapshots;
mod state;
mod store;
mod streams;
mod upkeep;

use std::sync::Arc;

use cofferdam_api::{lock, tell};
use cofferdam_wire::{Failure, Result, Step};
pub use member::Membership;
pub use settings::Settings;
pub use store::Store;
pub use upkeep::Maintenance;

use crate::state::Server;

/// Runs until SIGTERM or SIGINT. The sandboxes go on, and the next server adopts them.
pub fn serve(settings: Settings) -> Result<()> {
    settings.check()?;
    if !rustix::process::geteuid().is_root() {
        return Err(Failure::new("serve", "only root can give each sandbox a host user of its own")
            .remedy("run it as root"));
    }
    // A node that is vulnerable says so, and serves until its turn.
    if !settings.allows_unpatched_host && settings.fleet.is_none() {
        let state = cofferdam_state::state_path()?;
        if let Some(warning) = cofferdam_advisory::refuse_vulnerable(&settings.upkeep.root, &state)? {
            tell(warning);
        }
    }
    let server = Arc::new(Server::open(settings)?);
    cofferdam_frontend::block_on(async {
        // Adoption needs the tenants' terms, and gateways must not come before it.
        let joined = node::join(&server).await?;
        tokio::task::block_in_place(|| server.adopt().and_then(|()| server.keep_up()))?;
        let socket = server.settings.door.bind()?;
        let address = socket.local_addr().step("listen")?;
        let (stop, first) =
            (cofferdam_frontend::listen::stop_signal()?, front::Front::start(&server, &socket)?);
        if let Some(joined) = joined {
            joined.report(address.port())?;
        }
        server.settings.door.announce(address);
        first.keep_up(&server, socket, stop).await
    })?;
    lock(&server.store).checkpoint()
}
