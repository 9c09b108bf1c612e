//! The service inside a sandbox that speaks E2B's "envd" protocol: commands, terminals, files and watches.
//!
//! It is part of the workload, has no more privilege than the sandbox's root, and authenticates nobody.

mod accounts;
pub mod act;
mod body;
mod children;
mod connect;
mod error;
pub mod fields;
mod files;
pub mod login;
mod options;
mod process;
mod server;
mod service;
mod sudo;

use std::io::Write;
use std::os::fd::OwnedFd;
use std::sync::{Mutex, MutexGuard, PoisonError};

use tokio::io::unix::AsyncFd;

/// Where the service listens, on 127.0.0.1.
pub const PORT: u16 = 49983;
/// The first argument that starts the service.
pub const ARGUMENT: &str = "__envd";

/// Runs the service, its `sudo` or [`act`] if the first argument asks for one, and returns the exit status.
///
/// Call it before any thread starts.
pub fn play_role() -> Option<u8> {
    let mut arguments = std::env::args_os().skip(1);
    let (name, outcome) = match arguments.next()?.to_str()? {
        ARGUMENT => ("envd", options::Options::parse(arguments).and_then(server::run).map(|()| 0)),
        act::ARGUMENT => ("cofferdam", act::run(arguments)),
        sudo::ARGUMENT => ("sudo", sudo::run(arguments)),
        _ => return None,
    };
    Some(outcome.unwrap_or_else(|error| {
        let _ = writeln!(std::io::stderr(), "{name}: {}", error.message);
        1
    }))
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Puts a non-blocking descriptor on the event loop.
#[expect(
    deprecated,
    reason = "the successor is unsafe only because the descriptor must stay open, as an owned one does"
)]
fn register(descriptor: OwnedFd) -> std::io::Result<AsyncFd<OwnedFd>> {
    AsyncFd::new(descriptor)
}

/// Runs `work` off the event loop.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> error::Result<T> + Send + 'static,
) -> error::Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(|error| error::Code::Internal.because(error))?
}
