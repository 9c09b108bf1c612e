//! A guest's changes to its copy of the host's files: collected in the guest, and applied on the host.
//!
//! The stream is a series of records, each a length and that many bytes. A file's content follows its record.

mod collect;

use std::ffi::OsString;
use std::io;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Component, Path, PathBuf};

pub use collect::Writer;
use serde::{Deserialize, Serialize};

/// Each costs the host memory and perhaps an inode.
const MAX_CHANGES: u64 = 2_000_000;
const MAX_PATH_BYTES: usize = 256 << 20;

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
    Ok(match crate::framing::read(stream)?.ok_or_else(incomplete)? {
        Record::Change(path, operation) => Some((path.into(), operation)),
        Record::End => None,
    })
}

/// Goes through a stored stream from its start, without the special files. `visit` finds it at a file's content.
pub fn each_change<S: Read + Seek>(
    stream: &mut S,
    mut visit: impl FnMut(&Path, &Operation, &mut S) -> io::Result<()>,
) -> io::Result<()> {
    let end = stream.seek(SeekFrom::End(0))?;
    stream.rewind()?;
    let mut path_bytes = 0;
    for _ in 0..MAX_CHANGES {
        let Some((path, operation)) = read_change(stream)? else { return Ok(()) };
        let size = if let Operation::File { size, .. } = operation { size } else { 0 };
        let next =
            stream.stream_position()?.checked_add(size).filter(|next| *next <= end).ok_or_else(incomplete)?;
        path_bytes += path.as_os_str().len();
        if path_bytes > MAX_PATH_BYTES {
            break;
        }
        if !matches!(operation, Operation::Special) {
            visit(&path, &operation, stream)?;
        }
        let skipped = next.cast_signed() - stream.stream_position()?.cast_signed();
        stream.seek_relative(skipped)?;
    }
    Err(io::Error::other("the guest made too many changes"))
}

/// Whether a path is absolute and free of `..`, as an honest guest's are.
pub fn is_plain(path: &Path) -> bool {
    path.is_absolute() && path.components().skip(1).all(|part| matches!(part, Component::Normal(_)))
}

pub fn incomplete() -> io::Error {
    io::Error::other("the guest's changes are incomplete or malformed")
}
