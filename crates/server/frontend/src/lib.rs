//! The server's front end. It ends TLS, parses HTTP and JSON, and passes streams on, all in a jail with no file,
//! no network of its own and no privilege. For anything else it must ask the broker. A fleet's gateway uses the same parts.

mod activity;
mod broker;
mod client;
pub mod frames;
pub mod gateways;
pub mod listen;
pub mod observe;
mod operations;
pub mod pace;
mod relay;
pub mod reply;
pub mod route;
mod service;
mod strangers;
pub mod tls;
pub mod traffic;

use cofferdam_wire::{Result, Step};
pub use listen::ListenSettings;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
pub use service::{ROLE, main};
pub use tls::Tls;

/// Runs `work` on a runtime of its own, with as many descriptors as this process may have.
pub fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build().step("start threads")?;
    let result = runtime.block_on(work);
    runtime.shutdown_timeout(listen::LAST_WAIT);
    result
}
