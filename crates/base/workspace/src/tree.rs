//! Reads a tree through one directory descriptor, never leaving it and never following a link.

use std::ffi::{OsStr, OsString};
use std::io;
use std::io::Read;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, RawDir, ResolveFlags, Stat, fstat, openat2, statat};
use rustix::io::Errno;

/// A change time, as seconds and nanoseconds. No unprivileged process can set one.
pub type Time = (i64, u64);

pub fn changed_at(stat: &Stat) -> Time {
    (stat.st_ctime, stat.st_ctime_nsec)
}

/// When a file, or anything in a directory, last changed.
pub fn last_change(path: &Path) -> Option<Time> {
    let mut newest = changed_at(&rustix::fs::lstat(path).ok()?);
    if let Ok(tree) = Tree::open(path) {
        tree.walk(Path::new(""), |_, _, stat| newest = newest.max(changed_at(stat)));
    }
    Some(newest)
}

/// A moment no later than the change time of anything that changes from now on, even on a filesystem that
/// keeps only whole seconds.
pub(crate) fn a_moment_ago() -> Time {
    (rustix::time::clock_gettime(rustix::time::ClockId::RealtimeCoarse).tv_sec - 1, 0)
}

/// Whether the error means that nothing is at a path, unless a link is followed.
pub fn is_gone(errno: Errno) -> bool {
    matches!(errno, Errno::NOENT | Errno::NOTDIR | Errno::LOOP)
}

/// The target of a symbolic link that was opened with `O_PATH`.
pub fn link_target(link: impl AsFd) -> rustix::io::Result<OsString> {
    Ok(OsString::from_vec(rustix::fs::readlinkat(link, "", Vec::new())?.into_bytes()))
}

pub fn open_exactly(path: &Path, flags: OFlags) -> rustix::io::Result<OwnedFd> {
    openat2(CWD, path, flags | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::NO_SYMLINKS)
}

pub struct Listing {
    pub directory: OwnedFd,
    pub stat: Stat,
    pub entries: Vec<(OsString, FileType)>,
}

pub fn list(directory: OwnedFd) -> rustix::io::Result<Listing> {
    let stat = fstat(&directory)?;
    let mut buffer = [MaybeUninit::uninit(); 16 << 10];
    let mut reader = RawDir::new(&directory, &mut buffer);
    let mut entries = Vec::new();
    while let Some(entry) = reader.next().transpose()? {
        let name = OsStr::from_bytes(entry.file_name().to_bytes());
        let kind = match entry.file_type() {
            _ if name == "." || name == ".." => continue,
            FileType::Unknown => {
                FileType::from_raw_mode(statat(&directory, name, AtFlags::SYMLINK_NOFOLLOW)?.st_mode)
            }
            kind => kind,
        };
        entries.push((name.to_owned(), kind));
    }
    Ok(Listing { directory, stat, entries })
}

/// Paths given to its methods are relative to the top, which is the empty path.
pub struct Tree {
    pub top: PathBuf,
    directory: OwnedFd,
    /// Directories that are reached by these descriptors, beneath whatever has been mounted on them since.
    pub uncovered: Vec<(PathBuf, OwnedFd)>,
}

impl Tree {
    pub fn open(top: &Path) -> io::Result<Self> {
        Ok(Self::of(top.into(), open_exactly(top, OFlags::PATH | OFlags::DIRECTORY)?))
    }

    /// `top` is only for messages.
    pub fn of(top: PathBuf, directory: OwnedFd) -> Self {
        Self { top, directory, uncovered: Vec::new() }
    }

    pub fn reach(&self, path: &Path, flags: OFlags) -> rustix::io::Result<OwnedFd> {
        let starts =
            self.uncovered.iter().filter_map(|(top, start)| Some((start, path.strip_prefix(top).ok()?)));
        let (start, path) =
            starts.min_by_key(|(_, rest)| rest.as_os_str().len()).unwrap_or((&self.directory, path));
        let path = if path.as_os_str().is_empty() { Path::new(".") } else { path };
        let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
        openat2(start, path, flags | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty(), resolve)
    }

    pub fn stat(&self, path: &Path) -> rustix::io::Result<Stat> {
        fstat(self.reach(path, OFlags::PATH)?)
    }

    pub fn list(&self, path: &Path) -> rustix::io::Result<Listing> {
        list(self.reach(path, OFlags::RDONLY | OFlags::DIRECTORY)?)
    }

    /// Calls `visit` with each thing beneath the directory `path`. Returns whether all of it could be read.
    pub fn walk(&self, path: &Path, mut visit: impl FnMut(&Path, &OsStr, &Stat)) -> bool {
        let mut complete = true;
        let mut pending = vec![path.to_owned()];
        while let Some(path) = pending.pop() {
            let Ok(listing) = self.list(&path) else {
                complete = false;
                continue;
            };
            for (name, kind) in &listing.entries {
                match statat(&listing.directory, name, AtFlags::SYMLINK_NOFOLLOW) {
                    Ok(stat) => visit(&path, name, &stat),
                    Err(_) => complete = false,
                }
                if kind.is_dir() {
                    pending.push(path.join(name));
                }
            }
        }
        complete
    }
}

/// The start of a regular file. Anything else, such as a pipe that would block, gives nothing.
pub fn read_small(path: &Path) -> Option<Vec<u8>> {
    const LIMIT: u64 = 1 << 20;
    std::fs::metadata(path).ok().filter(std::fs::Metadata::is_file)?;
    let file =
        rustix::fs::open(path, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty()).ok()?;
    let mut content = Vec::new();
    std::fs::File::from(file).take(LIMIT).read_to_end(&mut content).ok()?;
    Some(content)
}
