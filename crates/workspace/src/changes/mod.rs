//! A guest's changes to its copy of the host's files: collected in the guest, and applied on the host.
//!
//! The stream is a series of records, each a length and that many bytes. A file's content follows its record.

mod apply;
mod collect;
#[cfg(test)]
mod tests;

use std::ffi::OsString;

pub use apply::{Baseline, Held, Report, Verdict};
pub use collect::Writer;
use serde::{Deserialize, Serialize};

const MAX_RECORD_BYTES: usize = 16 << 10;

#[derive(Serialize, Deserialize)]
enum Record {
    /// The path is the host's. A directory comes before what it holds, and is removed after it.
    Change(OsString, Operation),
    End,
}

#[derive(Serialize, Deserialize)]
enum Operation {
    Directory { mode: u32 },
    File { mode: u32, modified: (i64, u32), size: u64 },
    Symlink(OsString),
    Remove,
}
