//! The server's sandboxes, snapshots, builds, quotas and database. It runs as root in the broker's process, and acts only
//! for an [`Account`] whose key the broker has checked. Each sandbox has its own warden, so it outlives the server.

mod adopt;
mod archive;
mod builds;
mod ceiling;
mod create;
mod describe;
mod drain;
mod expiry;
mod job;
mod keys;
mod ledger;
mod lifecycle;
mod maintenance;
mod member;
pub mod node;
pub mod own;
mod quota;
mod records;
mod service;
mod settings;
mod snapshots;
mod state;
mod store;
mod upkeep;

pub use keys::is_same;
pub use maintenance::Maintenance;
pub use member::Membership;
pub use quota::Account;
pub use records::{State, Tokens};
pub use settings::Settings;
pub use state::{Sandbox, Server};
pub use store::Store;
