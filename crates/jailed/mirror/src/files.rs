//! What the mirror needs of the files on each side.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use cofferdam_workspace::tree::is_gone;
use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};

use crate::stamp::Stamp;

/// In the order of their bytes, a directory comes before what it holds.
pub type Name = Vec<u8>;

pub(crate) const MAX_NAME_BYTES: usize = 4000;

pub fn as_path(name: &[u8]) -> &Path {
    OsStr::from_bytes(name).as_ref()
}

pub(crate) fn join(directory: &[u8], name: &[u8]) -> Name {
    if directory.is_empty() { name.into() } else { [directory, b"/", name].concat() }
}

/// The range of the names beneath `name`.
pub(crate) fn beneath(name: &[u8]) -> std::ops::Range<Name> {
    if name.is_empty() { vec![0]..vec![0xff] } else { [name, b"/"].concat()..[name, b"0"].concat() }
}

/// No honest guest gives any other.
pub(crate) fn is_plain(name: &[u8]) -> bool {
    name.len() <= MAX_NAME_BYTES
        && !name.contains(&0)
        && name.split(|byte| *byte == b'/').all(|part| !matches!(part, b"" | b"." | b".."))
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    Shared,
    /// Each side has its own, as with git's lock files.
    Local,
    /// The guest may neither have the host's nor change it.
    Hidden,
}

/// Why a guest's change was not made.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Refusal {
    Protected,
    /// The host changed the path too.
    Conflict,
    Failed(String),
}

/// One side's files. No method follows a link. The empty name is the directory of the shares.
pub trait Files {
    /// Opens a path to look at or to read.
    fn reach(&self, name: &[u8], flags: OFlags) -> rustix::io::Result<OwnedFd>;
    /// Where to make what is then renamed to `name`.
    fn staging(&self, name: &[u8]) -> io::Result<Name>;
    /// Opens a file to read and write.
    fn open(&mut self, name: &[u8], is_new: bool) -> io::Result<File>;
    /// Makes a directory, or gives this mode to the one that is there.
    fn directory(&mut self, name: &[u8], mode: u32) -> io::Result<()>;
    fn symlink(&mut self, name: &[u8], target: &[u8]) -> io::Result<()>;
    fn link(&mut self, existing: &[u8], name: &[u8]) -> io::Result<()>;
    fn rename(&mut self, from: &[u8], to: &[u8]) -> io::Result<()>;
    fn remove(&mut self, name: &[u8], is_directory: bool) -> io::Result<()>;
    /// A path for an open file, as `inotify_add_watch` needs.
    fn path_of(&self, file: &OwnedFd) -> String;

    fn scope(&self, _name: &[u8]) -> Scope {
        Scope::Shared
    }

    /// Whether what is put there may come out as another file, as git's configuration does once it is vetted.
    fn is_rewritten(&self, _name: &[u8]) -> bool {
        false
    }
}

/// What only the host's side has.
pub trait HostFiles: Files {
    /// Whether the name lies in a share at all.
    fn is_known(&self, name: &[u8]) -> bool;
    fn is_git_index(&self, name: &[u8]) -> bool;
    /// Whether this version of a file is to stay on the host.
    fn withholds(&self, name: &[u8], file: &File) -> bool;
    /// Whether a change there is only held, and so overwrites nothing of the host's.
    fn is_held(&self, name: &[u8]) -> bool;
    /// Lower ranks are copied first.
    fn rank(&self, name: &[u8]) -> u8;
    /// For a file that tools rewrite without meaning anything by it, a digest of what it means.
    fn gist(&self, name: &[u8]) -> Option<u64>;
    /// A new file, for the guest's version of a path. It is dropped unless [`Self::refuse`] follows.
    fn set_aside(&mut self) -> io::Result<File>;
    /// With `is_set_aside`, the last such file has the guest's version.
    fn refuse(&mut self, name: &[u8], refusal: Refusal, is_set_aside: bool) -> io::Result<()>;
    /// Called before each round and each wait. Returns when to call it again.
    fn tend(&mut self) -> Option<Duration>;
}

/// `None` if nothing is there.
pub(crate) fn stamp_of(files: &dyn Files, name: &[u8]) -> io::Result<Option<Stamp>> {
    match files.reach(name, OFlags::PATH) {
        Err(errno) if is_gone(errno) => Ok(None),
        file => Ok(Some(Stamp::read(file?, "")?)),
    }
}
