//! `cofferdam serve`: E2B's API over long-lived sandboxes, for several tenants.
//!
//! Each sandbox has its own warden, so it outlives this process, and its own E2B service inside. This process
//! checks who is asking, keeps the ledger, and passes HTTP on to that service. [`fleet`] joins many of them.

mod access;
mod adopt;
mod builds;
mod ceiling;
mod create;
mod describe;
mod drain;
mod expiry;
pub mod fleet;
mod frames;
mod lifecycle;
mod listen;
mod metrics;
mod narrow;
mod own;
mod pace;
mod page;
mod quota;
mod reply;
mod route;
mod service;
mod settings;
mod signed;
mod snapshots;
mod state;
mod store;
mod tenancy;
mod tls;
mod traffic;
mod upkeep;

use std::sync::Arc;

use cofferdam_wire::{Failure, Result, Step};
pub use listen::ListenSettings;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
pub use settings::Settings;
pub use store::{Key, Keys, Store};
pub use tenancy::Tenancy;
pub use tls::Tls;
pub use upkeep::Maintenance;

use crate::state::Server;

/// Each tenant can hold only a few of these.
const MAX_BLOCKING_THREADS: usize = 4096;

/// A line for the operator.
fn tell(line: impl std::fmt::Display) {
    use std::io::Write;
    let _ = writeln!(std::io::stderr(), "cofferdam: {line}");
}

fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .max_blocking_threads(MAX_BLOCKING_THREADS)
        .enable_all()
        .build()
        .step("start threads")?;
    let result = runtime.block_on(work);
    runtime.shutdown_timeout(listen::LAST_WAIT);
    result
}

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
        cofferdam_advisory::refuse_vulnerable(&settings.upkeep.root, &state)?.into_iter().for_each(tell);
    }
    let server = Arc::new(Server::open(settings)?);
    block_on(async {
        let Settings { door, fleet, .. } = &server.settings;
        // Adoption needs the tenants' terms, and gateways must not come before it.
        let joined = fleet::join(&server).await?;
        tokio::task::block_in_place(|| server.adopt().and_then(|()| server.keep_up()))?;
        let listener = door.open(fleet.as_ref().map(|fleet| fleet.gateways.as_path())).await?;
        if let Some(joined) = joined {
            joined.report(listener.address.port())?;
        }
        listener.run(Arc::clone(&server)).await
    })?;
    state::lock(&server.store).checkpoint()
}
