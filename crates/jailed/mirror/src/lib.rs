//! Keeps a microVM's copy of the shared paths in step with the host's, over one byte stream.
//!
//! The host decides everything. Its `index` has each path as it was on both sides when they last agreed. In a *round* it
//! hears what has changed on each side, and copies that to the other. The [`guest`] only looks, reads and writes as it is told,
//! and the host takes it to be hostile. Both sides `watch` and `put` with the same code, each over its own [`Files`].
//!
//! A [`Name`] is a share's number, and then a path within that share.

mod content;
mod files;
pub mod forged;
pub mod guest;
mod host;
mod index;
mod plan;
mod protocol;
mod put;
mod stamp;
mod watch;

pub use files::{Files, HostFiles, Name, Refusal, Scope, as_path};
pub use host::{Begin, Mirror};
pub use index::FILE as INDEX;
pub use protocol::{GONE, Item};
