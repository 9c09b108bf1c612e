//! `cofferdam serve`: E2B's API over long-lived sandboxes, for several tenants.
//!
//! Each sandbox has its own warden, so it outlives this process, and its own E2B service inside. This process
//! checks who is asking, keeps the books, and passes HTTP on to that service.

mod adopt;
mod builds;
mod ceiling;
mod create;
mod describe;
mod frames;
mod lifecycle;
mod listen;
mod narrow;
mod own;
mod pace;
mod quota;
mod reply;
mod route;
mod service;
mod settings;
mod snapshots;
mod state;
mod store;
mod traffic;

use std::sync::Arc;

use cofferdam_runtime::{Failure, Result, Step};
pub use settings::{Settings, Tenancy, Tls};
pub use store::{Key, Store};

use crate::state::Server;

/// Each tenant can hold only a few of these.
const MAX_BLOCKING_THREADS: usize = 4096;

/// A line for the operator.
fn tell(line: impl std::fmt::Display) {
    use std::io::Write;
    let _ = writeln!(std::io::stderr(), "cofferdam: {line}");
}

/// Runs until SIGTERM or SIGINT. The sandboxes go on, and the next server adopts them.
pub fn serve(settings: Settings) -> Result<()> {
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
    let server = Arc::new(Server::open(settings)?);
    server.adopt()?;
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .max_blocking_threads(MAX_BLOCKING_THREADS)
        .enable_all()
        .build()
        .step("start the server")?;
    let served = runtime.block_on(listen::run(server));
    runtime.shutdown_timeout(listen::LAST_WAIT);
    served
}
