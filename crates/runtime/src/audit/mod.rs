//! The audit log: JSON Lines, each record chained to the one before. `docs/audit-log.md` gives the format.

mod chain;
mod store;
mod writer;

pub use chain::{Verdict, escape_non_ascii, records, verify};
pub use store::Store;
pub(crate) use writer::{Copy, Log};
