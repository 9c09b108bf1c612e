//! What tells one state of a file from another, without reading it.

use std::os::fd::AsFd;

use rustix::fs::{AtFlags, FileType, StatxFlags, StatxTimestamp};
use serde::{Deserialize, Serialize};

/// Nanoseconds since 1970.
pub(crate) type Time = i128;
pub(crate) const SECOND: Time = 1_000_000_000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Stamp {
    pub mode: u32,
    /// The inode's number and birth. A number alone comes again.
    pub identity: (u64, Time),
    pub size: u64,
    pub modified: Time,
    pub changed: Time,
    pub links: u32,
    /// The file may have changed since, with no sign of that here.
    pub is_doubtful: bool,
}

impl Stamp {
    /// It matches nothing.
    pub const UNKNOWN: Self =
        Self { mode: 0, identity: (0, 0), size: 0, modified: 0, changed: 0, links: 0, is_doubtful: true };

    /// Of `file` itself, if `name` is empty.
    pub fn read(file: impl AsFd, name: impl rustix::path::Arg) -> rustix::io::Result<Self> {
        let wanted = StatxFlags::BASIC_STATS | StatxFlags::BTIME;
        let found = rustix::fs::statx(file, name, AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW, wanted)?;
        let time = |time: StatxTimestamp| Time::from(time.tv_sec) * SECOND + Time::from(time.tv_nsec);
        let born = if found.stx_mask & StatxFlags::BTIME.bits() == 0 { 0 } else { time(found.stx_btime) };
        Ok(Self {
            mode: found.stx_mode.into(),
            identity: (found.stx_ino, born),
            size: found.stx_size,
            modified: time(found.stx_mtime),
            changed: time(found.stx_ctime),
            links: found.stx_nlink,
            is_doubtful: false,
        })
    }

    pub fn kind(self) -> FileType {
        FileType::from_raw_mode(self.mode)
    }

    /// Pipes, sockets and devices stay on their own side.
    pub fn is_special(self) -> bool {
        !matches!(self.kind(), FileType::RegularFile | FileType::Directory | FileType::Symlink)
    }

    /// Whether the two are of one regular file, whatever it held.
    pub fn is_same_file(self, other: Self) -> bool {
        self.kind().is_file()
            && other.kind().is_file()
            && self.identity == other.identity
            && self.identity.1 != 0
    }

    /// As [`same`], but a rename or a new link does not count.
    pub fn is_twin(self, other: Self) -> bool {
        let facts = |stamp: Self| (stamp.mode, stamp.identity, stamp.size, stamp.modified);
        facts(self) == facts(other) && !self.is_doubtful && !other.is_doubtful
    }
}

/// Whether a path is as it was. Of a directory only the mode counts. Adding or removing one name of a file moves the
/// change time of the others.
pub(crate) fn same(one: Option<Stamp>, other: Option<Stamp>) -> bool {
    match (one, other) {
        (Some(one), Some(other)) if one.kind().is_dir() => one.mode == other.mode,
        (Some(one), Some(other)) => {
            one.is_twin(other) && (one.changed == other.changed || one.links.max(other.links) > 1)
        }
        _ => one.is_none() && other.is_none(),
    }
}

pub(crate) fn is_directory(stamp: Option<Stamp>) -> bool {
    stamp.is_some_and(|stamp| stamp.kind().is_dir())
}
