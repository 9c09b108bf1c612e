//! All work on a tree that a sandbox wrote: showing its changes as a patch, applying or undoing them, and copying it.
//! A [`job`] does it in a process that can reach only the directories concerned.
//!
//! A `source` says how a sandbox under review differs from the host, `judge` decides what is held back, `diff` shows
//! the rest and `apply` carries it out. The `manifest` keeps what was shown, and the `ledger` what was applied. A
//! [`journal`] has what a sandbox replaced in a directory that it wrote directly, and `undo` applies that.
//! Within the crate, paths are relative to the top of the directory.

mod apply;
pub mod changes;
mod contents;
mod diff;
mod difference;
mod durable;
mod encoding;
pub mod framing;
mod hold;
mod ignore;
pub mod job;
pub mod journal;
mod judge;
mod ledger;
mod manifest;
mod marks;
mod paths;
mod place;
mod review;
mod scope;
mod source;
mod stored;
mod text;
mod undo;
mod version;

pub use apply::Applied;
pub use diff::{Change, Diff, Form, Ignored, Kind, Request};
pub use hold::Hold;
pub use ignore::staged;
pub use place::Stamp;
pub use review::Review;
pub use scope::Scope;
pub use source::Source;
pub use undo::Undo;
pub use version::Content;
