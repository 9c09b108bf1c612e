//! What one sandbox replaced in a directory that it wrote directly. This is a stored format.
//!
//! | File in `TIME-ID/` | Holds |
//! |---|---|
//! | `log` | The records below. The writer has it locked. |
//! | `kept` | The content of files, one after another |
//! | `ignored` | The same for files in directories that git ignores, which are dropped first |
//! | `shortfall` | What could not be kept, if anything. If it is empty, the log ends early. |
//! | `restored` | For each file that an undo has put back, its stamp before the sandbox and its stamp now |
//!
//! Content is copied only when it is about to be lost. A file that was merely moved is found again by its stamp.

mod reader;
mod retention;
mod writer;

use std::ffi::OsString;
use std::io;
use std::path::Path;

use cofferdam_workspace::tree::{Time, Tree};
pub(crate) use reader::Journal;
pub use retention::{list, prune};
use rustix::fs::{FileType, OFlags, Stat};
use serde::{Deserialize, Serialize};
pub use writer::Writer;

/// The directory of a store in which its journals are.
pub const DIRECTORY: &str = "undo";
const VERSION: u32 = 1;
const LOG: &str = "log";
const PACKS: [&str; 2] = ["kept", "ignored"];
const RESTORED: &str = "restored";
/// Of paths in one journal. A gate has them all in memory.
const MAX_PATHS: usize = 500_000;
const MAX_LOG_BYTES: u64 = 256 << 20;

/// The first record, after the format's version.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Header {
    pub id: String,
    pub name: Option<String>,
    /// Where the directory was.
    pub top: OsString,
    /// An undo wrote it, and not a sandbox.
    pub is_undo: bool,
}

/// What tells one state of a file from another. A change time would not do, since a new name moves it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Stamp {
    pub inode: u64,
    pub modified: Time,
    pub size: u64,
    pub mode: u32,
}

impl Stamp {
    pub fn of(stat: &Stat) -> Self {
        let (inode, modified, size) =
            (stat.st_ino, (stat.st_mtime, stat.st_mtime_nsec), stat.st_size.unsigned_abs());
        match FileType::from_raw_mode(stat.st_mode) {
            FileType::Directory => Self { mode: stat.st_mode, ..Self::default() },
            _ => Self { inode, modified, size, mode: stat.st_mode },
        }
    }

    pub fn at(tree: &Tree, path: &Path) -> Option<Self> {
        tree.stat(path).ok().as_ref().map(Self::of)
    }

    pub fn kind(self) -> FileType {
        FileType::from_raw_mode(self.mode)
    }

    /// The part that says which content a file has.
    pub fn content(self) -> Self {
        Self { mode: 0, ..self }
    }
}

/// Variants and fields are only ever appended.
#[derive(Serialize, Deserialize)]
enum Record {
    /// What the host had at a path that is about to change, and a link's target. It replaces an earlier record of that path.
    Was(OsString, Option<Stamp>, Option<OsString>),
    /// The pack and the offset at which the content of this stamp lies.
    Kept(Stamp, u8, u64),
    /// The path is about to change again.
    Touched(OsString),
    /// What the sandbox left at a path, once nothing had it open for writing.
    Left(OsString, Option<Stamp>),
    /// The path was protected already, so what it had is the host's own word.
    Vouched(OsString),
    /// Every change is recorded.
    End,
}

fn open_log(journals: &Tree, name: &Path) -> io::Result<(Header, io::BufReader<std::fs::File>)> {
    let mut log = io::BufReader::new(crate::version::open_file(journals, &name.join(LOG))?.0);
    if let Some(version) = crate::framing::read::<u32>(&mut log)?.filter(|version| *version != VERSION) {
        return Err(io::Error::other(format!(
            "it has version {version}, not {VERSION}; use the Cofferdam that wrote it"
        )));
    }
    Ok((crate::framing::read(&mut log)?.ok_or(io::ErrorKind::UnexpectedEof)?, log))
}

pub fn header(journals: &Tree, name: &Path) -> io::Result<Header> {
    open_log(journals, name).map(|(header, _)| header)
}

/// What a journal could not keep. If it names nothing, that is every change from some point on.
#[derive(Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shortfall {
    /// Of the files outside ignored directories.
    pub count: usize,
    pub first: Option<OsString>,
    /// The first ignored directory that had any.
    pub ignored: Option<OsString>,
}

pub fn shortfall(journals: &Tree, name: &Path) -> Option<Shortfall> {
    let (file, _) = crate::version::open_file(journals, &name.join(writer::SHORTFALL)).ok()?;
    crate::framing::read(&mut &file).ok().map(Option::unwrap_or_default)
}

fn append_to(journals: &Tree, name: &Path, file: &str) -> io::Result<std::fs::File> {
    let directory = journals.reach(name, OFlags::PATH | OFlags::DIRECTORY)?;
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let mut file = std::fs::File::from(rustix::fs::openat(
        directory,
        file,
        flags,
        rustix::fs::Mode::RUSR | rustix::fs::Mode::WUSR,
    )?);
    // The umask may be a workload's.
    rustix::fs::fchmod(&file, rustix::fs::Mode::RUSR | rustix::fs::Mode::WUSR)?;
    // With `O_APPEND` the kernel would refuse to copy into it.
    io::Seek::seek(&mut file, io::SeekFrom::End(0)).map(|_| file)
}
