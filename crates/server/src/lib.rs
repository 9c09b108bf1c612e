//! `cofferdam serve`: E2B's API over long-lived sandboxes, for several tenants.
//!
//! Each sandbox has its own warden, so it outlives this process, and its own E2B service inside. This process
//! checks who is asking, keeps the books, and passes HTTP on to that service.

mod builds;
mod ceiling;
mod create;
mod describe;
mod fleet;
mod frames;
mod lifecycle;
mod listen;
mod narrow;
mod own;
mod quota;
mod reply;
mod route;
mod service;
mod settings;
mod snapshots;
mod store;
mod traffic;

use std::sync::Arc;

use cofferdam_runtime::{Failure, Result, Step};
pub use settings::{Settings, Tenancy, Tls};
pub use store::{Key, Store};

use crate::fleet::Fleet;

/// Runs until SIGTERM or SIGINT. The sandboxes go on, and the next server adopts them. `tell` gets lines for the operator.
pub fn serve(settings: Settings, tell: fn(String)) -> Result<()> {
    settings.check()?;
    if !rustix::process::geteuid().is_root() {
        return Err(Failure::new("serve", "only root can give each sandbox a host user of its own")
            .remedy("run it as root"));
    }
    if !settings.allows_unpatched_host {
        cofferdam_advisory::refuse_vulnerable(&cofferdam_runtime::state_path()?)?.into_iter().for_each(tell);
    }
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    let _ = rustix::process::setrlimit(
        rustix::process::Resource::Nofile,
        rustix::process::Rlimit { current: limit.maximum, ..limit },
    );
    let fleet = Arc::new(Fleet::open(settings, tell)?);
    let runtime =
        tokio::runtime::Builder::new_multi_thread().enable_all().build().step("start the server")?;
    let served = runtime.block_on(listen::run(fleet));
    runtime.shutdown_timeout(listen::LAST_WAIT);
    served
}
