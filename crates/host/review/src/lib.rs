//! A sandbox's changes to a workspace that it never wrote: shown as a patch, then applied as they were shown.
//!
//! A `source` says how the sandbox differs from the host, `judge` decides what is held back, `diff` shows the
//! rest and `apply` carries it out. The `manifest` keeps what was shown, and the `ledger` what was applied.
//! Within the crate, paths are relative to the top of the workspace.

mod apply;
mod contents;
mod diff;
mod difference;
mod durable;
mod encoding;
mod hold;
mod judge;
mod ledger;
mod manifest;
mod marks;
mod paths;
mod review;
mod scope;
mod source;
mod stored;
mod text;
mod version;

pub use apply::Applied;
pub use diff::{Change, Diff, Kind};
pub use hold::Hold;
pub use review::Review;
pub use scope::Scope;
pub use source::Source;
