//! What stands at a path, in the sandbox or on the host.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::io::{Read, Write};
use std::path::Path;

use crate::place::{directory_mode, file_mode};
use cofferdam_workspace::tree::{Tree, is_gone, link_target};
use rustix::fs::{FileType, OFlags, Stat, fstat};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::encoding;
use crate::text::hex;

const SET_ID: u32 = 0o6000;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Content {
    /// SHA-256.
    pub digest: String,
    pub size: u64,
}

impl Content {
    /// Copies all of `from`, and says what it was.
    pub fn copy(mut from: impl Read, to: &mut dyn Write) -> io::Result<Self> {
        let (mut hash, mut size, mut buffer) = (Sha256::new(), 0, [0; 16 << 10]);
        loop {
            let bytes = match from.read(&mut buffer) {
                Ok(0) => return Ok(Self { digest: hex(&hash.finalize()), size }),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                count => &buffer[..count?],
            };
            hash.update(bytes);
            size += bytes.len() as u64;
            to.write_all(bytes)?;
        }
    }

    pub fn of(from: impl Read) -> io::Result<Self> {
        Self::copy(from, &mut io::sink())
    }

    /// Copies `from`, and fails in the end unless it was this content.
    pub fn copy_checked(&self, from: impl Read, to: &mut dyn Write) -> io::Result<()> {
        if Self::copy(from.take(self.size.saturating_add(1)), to)? == *self {
            return Ok(());
        }
        Err(io::Error::new(io::ErrorKind::InvalidData, "it is not what was recorded, so take a new diff"))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Version {
    #[default]
    Absent,
    Directory {
        mode: u32,
    },
    File {
        mode: u32,
        content: Content,
    },
    Symlink(#[serde(with = "encoding::one")] OsString),
    Special,
    Unreadable,
    /// A file that was not read, since with it the changes would pass their limit.
    TooLarge,
}

impl Version {
    /// A directory's setgid bit grants nothing, and is inherited rather than chosen.
    pub fn directory(mode: u32) -> Self {
        Self::Directory { mode: mode & 0o1777 }
    }

    pub fn file(mode: u32, content: Content) -> Self {
        Self::File { mode: file_mode(mode) | mode & SET_ID, content }
    }

    /// What the host has once this is applied.
    pub fn applied(&self) -> Self {
        match self {
            Self::Directory { mode } => Self::directory(directory_mode(*mode)),
            Self::File { mode, content } => Self::file(file_mode(*mode), content.clone()),
            other => other.clone(),
        }
    }

    /// Whether a host that has `present` needs no change to have this.
    pub fn is_met_by(&self, present: &Self) -> bool {
        *self != Self::Unreadable && (self == present || self.applied() == *present)
    }

    pub fn is_absent(&self) -> bool {
        *self == Self::Absent
    }

    pub fn is_directory(&self) -> bool {
        matches!(self, Self::Directory { .. })
    }

    pub fn is_symlink(&self) -> bool {
        matches!(self, Self::Symlink(_))
    }

    /// A file or a link: what a patch can hold.
    pub fn is_leaf(&self) -> bool {
        matches!(self, Self::File { .. } | Self::Symlink(_))
    }

    pub fn is_set_id(&self) -> bool {
        matches!(self, Self::File { mode, .. } if mode & SET_ID != 0)
    }

    pub fn content(&self) -> Option<&Content> {
        if let Self::File { content, .. } = self { Some(content) } else { None }
    }

    pub fn mode(&self) -> Option<u32> {
        if let Self::File { mode, .. } | Self::Directory { mode } = self { Some(*mode) } else { None }
    }
}

#[derive(Clone)]
pub struct Found {
    pub version: Version,
    /// From before the content was read, so that any later write shows.
    pub stat: Option<Stat>,
}

impl Found {
    pub fn at(tree: &Tree, path: &Path) -> Self {
        let unreadable = Self { version: Version::Unreadable, stat: None };
        let found = Self::read(tree, path, |file, size| Content::of(file.take(size)));
        found.ok().filter(|found| found.version != Version::TooLarge).unwrap_or(unreadable)
    }

    /// `take` is given a regular file and its size. Only its errors are errors here.
    pub fn read(
        tree: &Tree,
        path: &Path,
        take: impl FnOnce(File, u64) -> io::Result<Content>,
    ) -> io::Result<Self> {
        let failed = |errno| {
            Ok(Self {
                version: if is_gone(errno) { Version::Absent } else { Version::Unreadable },
                stat: None,
            })
        };
        let (stat, handle) = match tree.reach(path, OFlags::PATH).and_then(|at| Ok((fstat(&at)?, at))) {
            Ok(found) => found,
            Err(errno) => return failed(errno),
        };
        let (version, stat) = match FileType::from_raw_mode(stat.st_mode) {
            FileType::Directory => (Version::directory(stat.st_mode), stat),
            FileType::Symlink => (link_target(handle).map_or(Version::Unreadable, Version::Symlink), stat),
            FileType::RegularFile => match open_file(tree, path) {
                Ok((file, stat)) => {
                    (Version::file(stat.st_mode, take(file, stat.st_size.unsigned_abs())?), stat)
                }
                Err(Errno::FBIG) => (Version::TooLarge, stat),
                Err(errno) => return failed(errno),
            },
            _ => (Version::Special, stat),
        };
        Ok(Self { version, stat: Some(stat) })
    }
}

/// A file with more holes than this is never read. They cost a sandbox nothing, and may be terabytes.
const MAX_HOLE_BYTES: i64 = 32 << 30;

/// Opens a regular file. Anything that has just taken its place is stale, and a pipe does not block.
pub fn open_file(tree: &Tree, path: &Path) -> rustix::io::Result<(File, Stat)> {
    let file = match tree.reach(path, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY) {
        Err(Errno::LOOP) => return Err(Errno::STALE),
        opened => opened?,
    };
    let stat = fstat(&file)?;
    if stat.st_size - stat.st_blocks.saturating_mul(512) > MAX_HOLE_BYTES {
        return Err(Errno::FBIG);
    }
    let is_file = FileType::from_raw_mode(stat.st_mode).is_file();
    is_file.then(|| (file.into(), stat)).ok_or(Errno::STALE)
}
