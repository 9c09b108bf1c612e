//! A guest's changes to its copy of the host's files: collected in the guest, and applied on the host.
//!
//! The stream is a series of records, each a length and that many bytes. A file's content follows its record.

mod apply;
mod collect;
#[cfg(test)]
mod tests;

use std::ffi::OsString;
use std::io;
use std::io::Read;
use std::path::{Component, Path, PathBuf};

pub use apply::{Baseline, Held, Report, Verdict, check_whole};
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
pub enum Operation {
    Directory {
        mode: u32,
    },
    File {
        mode: u32,
        modified: (i64, u32),
        size: u64,
    },
    Symlink(OsString),
    Remove,
    /// A pipe, socket or device, which is only ever reported.
    Special,
    /// A file that is left out, since its holes or its further names would make the stream too long.
    TooLarge,
}

/// The next change, or nothing at the end mark. The caller takes a file's content from the stream.
pub fn read_change(stream: &mut impl Read) -> io::Result<Option<(PathBuf, Operation)>> {
    let mut fill = |bytes: &mut [u8]| match stream.read_exact(bytes) {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Err(incomplete()),
        outcome => outcome,
    };
    let mut length = [0; 4];
    fill(&mut length)?;
    let mut bytes = vec![0; (u32::from_le_bytes(length) as usize).min(MAX_RECORD_BYTES)];
    fill(&mut bytes)?;
    Ok(match postcard::from_bytes(&bytes).map_err(|_| incomplete())? {
        Record::Change(path, operation) => Some((path.into(), operation)),
        Record::End => None,
    })
}

/// Whether a path is absolute and free of `..`, as an honest guest's are.
pub fn is_plain(path: &Path) -> bool {
    path.is_absolute() && path.components().skip(1).all(|part| matches!(part, Component::Normal(_)))
}

pub fn incomplete() -> io::Error {
    io::Error::other("the guest's changes are incomplete or malformed")
}
