//! What the server's front end, its broker and a fleet's gateways share. It opens no file and no socket.
//!
//! [`protocol`] is all that the jailed front end can ask of the broker, which is root.

mod keys;
pub mod log;
pub mod metrics;
mod network;
pub mod operation;
pub mod page;
pub mod protocol;
pub mod reply;
mod signed;
mod templates;
mod tenancy;
mod usage;

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

pub use keys::{Key, KeyOwner, Keys, hash, new_key, no_such_key};
pub use log::RepeatedError;
pub use network::NetworkRequest;
pub use operation::{Forks, Sizing};
pub use reply::{Refusal, Reply};
pub use signed::Signed;
pub use templates::{BASE, INTERPRETER_TEMPLATE, OTHER_NAMES_OF_BASE, USUAL_MEMORY_BYTES, no_template};
pub use tenancy::{Tenancy, Tenant, Terms};
pub use usage::{TALLY, Tally, Usage};

/// Where E2B's service and its code interpreter listen in a sandbox.
pub const SERVICE_PORT: u16 = 49983;
pub const INTERPRETER_PORT: u16 = 49999;

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn date(time: SystemTime) -> String {
    humantime::format_rfc3339_micros(time).to_string()
}
