//! The audit log: JSON Lines, each record chained to the one before. `docs/audit-log.md` gives the format.

mod chain;
mod copy;
mod retention;
mod segments;
mod store;
mod writer;

pub use chain::{Verdict, escape_non_ascii, records, verify};
pub use copy::Copy;
pub use retention::Retention;
pub use segments::Reader;
pub use store::{RETIRED, Store};
pub use writer::{Log, Shortage};
