//! A tree of files as one stream: for `cp`, and for the files of a snapshot.
//!
//! Either end may be hostile. A record names one entry of the directory that is open, and both ends work by
//! descriptor without following a link, so neither a tree nor a stream can lead out of its place.

mod pack;
#[cfg(test)]
mod tests;
mod unpack;

use std::ffi::{OsStr, OsString};
use std::io;
use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

pub use pack::Packer;
use rustix::fs::{Mode, OFlags};
use serde::{Deserialize, Serialize};
pub use unpack::{Unpacker, destination};

/// With the format's version. Snapshots store this format, so variants and fields are only ever appended.
const MAGIC: &[u8; 20] = b"cofferdam archive 1\n";
const MAX_RECORD_BYTES: usize = 256 << 10;
/// Each level holds a descriptor.
const MAX_DEPTH: usize = 400;
const CHUNK_BYTES: usize = 64 << 10;
/// The label of a directory whose content is meant, and not the directory itself.
pub const CONTENT: &str = "\0";

/// How much of a tree is carried.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fidelity {
    /// Files, directories and links, with their plain modes and times.
    Content,
    /// Also owners, set-id bits, hard links, pipes, sockets, and an overlay's whiteouts and attributes.
    Exact,
}

#[derive(Serialize, Deserialize)]
enum Record {
    /// A directory is followed by its entries and a `Close`, and a file by its `Data` and a `Close`.
    Entry(OsString, Kind, Attributes),
    /// This many bytes follow. What no record covers is a hole.
    Data {
        offset: u64,
        length: u32,
    },
    Close,
    End,
    /// The sender gave up.
    Failed(String),
}

#[derive(Serialize, Deserialize)]
enum Kind {
    Directory,
    File {
        size: u64,
    },
    Symlink(OsString),
    /// Another name for the file at this path in the archive.
    Link(OsString),
    /// A pipe, a socket or a whiteout, as its mode says.
    Node,
}

#[derive(Serialize, Deserialize)]
struct Attributes {
    mode: u32,
    uid: u32,
    gid: u32,
    modified: (i64, u32),
    extended: Vec<(Vec<u8>, Vec<u8>)>,
}

impl Record {
    fn write(&self, out: &mut impl Write) -> io::Result<()> {
        let bytes = postcard::to_stdvec(self).map_err(io::Error::other)?;
        let length = u32::try_from(bytes.len()).ok().filter(|_| bytes.len() <= MAX_RECORD_BYTES);
        out.write_all(&length.ok_or_else(|| io::Error::other("its attributes are too long"))?.to_le_bytes())?;
        out.write_all(&bytes)
    }

    fn read(input: &mut impl Read) -> io::Result<Self> {
        let mut length = [0; 4];
        fill(input, &mut length)?;
        let mut bytes = vec![0; (u32::from_le_bytes(length) as usize).min(MAX_RECORD_BYTES)];
        fill(input, &mut bytes)?;
        match postcard::from_bytes(&bytes).map_err(|_| malformed())? {
            Self::Failed(cause) => Err(io::Error::other(cause)),
            record => Ok(record),
        }
    }
}

/// Reads an archive to its end, for the outcome that its sender gave.
pub fn hear_outcome(mut input: impl Read) -> io::Result<()> {
    read_magic(&mut input)?;
    loop {
        match Record::read(&mut input)? {
            Record::End => return Ok(()),
            Record::Data { length, .. } => {
                io::copy(&mut input.by_ref().take(length.into()), &mut io::sink())?;
            }
            _ => {}
        }
    }
}

/// How much of a damaged archive can be read.
#[derive(Default)]
pub struct Readable {
    /// Whole entries, other than directories.
    pub files: u64,
    pub has_end: bool,
}

pub fn measure_readable(mut input: impl Read) -> Readable {
    let (mut files, mut is_in_file) = (0, false);
    let mut read = || {
        read_magic(&mut input)?;
        loop {
            match Record::read(&mut input)? {
                Record::End => return io::Result::Ok(()),
                Record::Entry(_, Kind::Directory, _) | Record::Failed(_) => {}
                Record::Entry(_, Kind::File { .. }, _) => is_in_file = true,
                Record::Entry(..) => files += 1,
                Record::Close => files += u64::from(std::mem::take(&mut is_in_file)),
                Record::Data { length, .. } => {
                    io::copy(&mut input.by_ref().take(length.into()), &mut io::sink())?;
                }
            }
        }
    };
    let has_end = read().is_ok();
    Readable { files, has_end }
}

fn read_magic(input: &mut impl Read) -> io::Result<()> {
    let mut magic = [0; MAGIC.len()];
    fill(input, &mut magic)?;
    (magic == *MAGIC).then_some(()).ok_or_else(malformed)
}

fn fill(input: &mut impl Read, bytes: &mut [u8]) -> io::Result<()> {
    input.read_exact(bytes).map_err(|error| match error.kind() {
        io::ErrorKind::UnexpectedEof => malformed(),
        _ => error,
    })
}

fn malformed() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the stream of files is incomplete or malformed")
}

/// The directory that holds `path`, and its name there. A path that ends in `/.` is its own `.`.
fn split(path: &Path) -> (&Path, &OsStr) {
    let whole =
        path.parent().zip(path.file_name()).filter(|_| !path.as_os_str().as_encoded_bytes().ends_with(b"/."));
    whole.unwrap_or((path, ".".as_ref()))
}

fn at(path: &Path) -> impl FnOnce(io::Error) -> io::Error {
    move |error| {
        io::Error::new(
            error.kind(),
            format!("{}: {error}", path.strip_prefix(CONTENT).unwrap_or(path).display()),
        )
    }
}

fn open(parent: impl AsFd, name: &OsStr, flags: OFlags) -> io::Result<OwnedFd> {
    let always = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    Ok(rustix::fs::openat(parent, name, flags | always, Mode::RUSR | Mode::WUSR)?)
}
