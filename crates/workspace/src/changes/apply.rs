//! Applies a guest's changes on the host. The stream is hostile, so every step goes through a directory
//! descriptor that was reached without following a link.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::fd::OwnedFd;
use std::path::{Component, Path, PathBuf};

use rustix::fs::{
    AtFlags, CWD, FileType, Gid, Mode, OFlags, RenameFlags, ResolveFlags, Stat, Timespec, Timestamps, Uid,
};
use rustix::io::Errno;

use super::{MAX_RECORD_BYTES, Operation, Record};
use crate::tree::{Time, Tree, changed_at};

/// Each costs the host memory and perhaps an inode.
const MAX_CHANGES: u64 = 2_000_000;
const MAX_PATH_BYTES: usize = 256 << 20;
/// A kept file may need a directory for each part of its path.
const MAX_KEPT_PARTS: usize = 500_000;
const MAX_LISTED: usize = 1000;

/// Whether the host lets a guest change a path.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Free,
    /// A directory that must stay, though what it holds may change.
    Pinned,
    /// A file that must stay one, though its content may change.
    FileOnly,
    Protected,
    /// No honest guest changes this.
    Foreign,
}

/// Why a change was not applied.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Held {
    Protected,
    /// The host changed the path too.
    Conflict,
    Failed(String),
}

#[derive(Debug, Default)]
pub struct Report {
    /// The first of them.
    pub held: Vec<(PathBuf, Held)>,
    pub held_count: u64,
    /// Whether any was for another reason than protection.
    pub has_failures: bool,
    /// Whether any content was written beneath the directory for kept changes.
    pub kept_any: bool,
}

/// A file's identity and its state. Of a directory, only the identity counts.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Stamp {
    inode: u64,
    file: Option<(Time, Time, i64, u32)>,
    links: u64,
}

impl Stamp {
    fn of(stat: &Stat) -> Self {
        let is_directory = FileType::from_raw_mode(stat.st_mode).is_dir();
        // Replacing one name of a file moves the change time of its others.
        let links = if is_directory { 1 } else { stat.st_nlink };
        let file = (changed_at(stat), (stat.st_mtime, stat.st_mtime_nsec), stat.st_size, stat.st_mode);
        Self { inode: stat.st_ino, file: (!is_directory).then_some(file), links }
    }

    fn matches(self, now: Self) -> bool {
        let content = |stamp: Self| stamp.file.map(|(_, modified, size, mode)| (modified, size, mode));
        self == now || self.inode == now.inode && self.links > now.links && content(self) == content(now)
    }
}

/// The host's files as they were when they were copied.
#[derive(Default)]
pub struct Baseline {
    stamps: HashMap<PathBuf, Stamp>,
    /// The room that a copy needs.
    pub bytes: u64,
    pub files: u64,
}

impl Baseline {
    /// Measures a file or tree, and if `remember` records it too.
    pub fn add(&mut self, top: &Path, remember: bool) -> io::Result<()> {
        let mut add = |path: PathBuf, stat: &Stat| {
            let data =
                if FileType::from_raw_mode(stat.st_mode).is_dir() { 0 } else { stat.st_size.unsigned_abs() };
            (self.bytes, self.files) =
                (self.bytes.saturating_add(data.next_multiple_of(4096) + 4096), self.files + 1);
            self.stamps.extend(remember.then(|| (path, Stamp::of(stat))));
        };
        add(top.into(), &rustix::fs::lstat(top)?);
        if top.is_dir() {
            Tree::open(top)?.walk(Path::new(""), |parent, name, stat| add(top.join(parent).join(name), stat));
        }
        Ok(())
    }

    /// Applies what it may. The content of the other changes goes beneath `kept`, at its whole path.
    /// A stream that is incomplete or malformed, or that names a foreign path, changes nothing,
    /// and the files before the fault are kept.
    pub fn apply(
        mut self,
        mut stream: impl Read + Seek,
        judge: impl Fn(&Path) -> Verdict,
        kept: &Path,
    ) -> io::Result<Report> {
        let check = |path: &Path| {
            let is_plain = path.is_absolute()
                && path.components().skip(1).all(|part| matches!(part, Component::Normal(_)));
            (is_plain && judge(path) != Verdict::Foreign)
                .then_some(())
                .ok_or_else(|| io::Error::other("the guest named a path outside its shares"))
        };
        let mut kept = Kept { top: kept, parts: 0 };
        if let Err(fault) = each_change(&mut stream, |path, _, _| check(path)) {
            let _ = each_change(&mut stream, |path, operation, stream| {
                check(path).and_then(|()| kept.add(path, operation, stream)).map(drop)
            });
            return Err(fault);
        }
        let mut report = Report::default();
        each_change(&mut stream, |path, operation, stream| {
            let start = stream.stream_position()?;
            let is_directory = matches!(operation, Operation::Directory { .. });
            let outcome = match judge(path) {
                Verdict::Free => self.change(path, operation, stream),
                Verdict::Pinned if is_directory => self.change(path, operation, stream),
                Verdict::FileOnly if matches!(operation, Operation::File { .. }) => {
                    self.change(path, operation, stream)
                }
                _ => Err(Held::Protected),
            };
            let Err(mut held) = outcome else { return Ok(()) };
            stream.seek(SeekFrom::Start(start))?;
            match kept.add(path, operation, stream) {
                Ok(kept_content) => report.kept_any |= kept_content,
                Err(error) => held = Held::Failed(format!("it could not be kept either: {error}")),
            }
            report.held_count += 1;
            report.has_failures |= held != Held::Protected;
            if report.held.len() < MAX_LISTED {
                report.held.push((path.into(), held));
            }
            Ok(())
        })?;
        Ok(report)
    }

    fn change(&mut self, path: &Path, operation: &Operation, content: &mut impl Read) -> Result<(), Held> {
        let (above, name) = path.parent().zip(path.file_name()).ok_or(Held::Conflict)?;
        let parent = open_directory(above).map_err(|_| Held::Conflict)?;
        let owner = rustix::fs::fstat(&parent).map_err(failed)?;
        let now = rustix::fs::statat(&parent, name, AtFlags::SYMLINK_NOFOLLOW).ok();
        let (before, stamp) = (self.stamps.get(path).copied(), now.as_ref().map(Stamp::of));
        // Only a share itself has no known parent. Any other is a directory that the guest never saw.
        let parent_is_known =
            self.stamps.get(above).map_or(before.is_some(), |known| known.matches(Stamp::of(&owner)));
        let agrees = match (before, stamp, operation) {
            (Some(before), Some(now), _) => before.matches(now),
            (_, None, Operation::Remove) | (None, None, _) => true,
            _ => false,
        };
        if !parent_is_known || !agrees {
            return Err(Held::Conflict);
        }

        let is_directory = stamp.is_some_and(|stamp| stamp.file.is_none());
        match operation {
            Operation::Remove if now.is_none() => {}
            Operation::Remove => {
                let how = if is_directory { AtFlags::REMOVEDIR } else { AtFlags::empty() };
                rustix::fs::unlinkat(&parent, name, how)
                    .map_err(|errno| if errno == Errno::NOTEMPTY { Held::Conflict } else { failed(errno) })?;
            }
            Operation::Directory { mode } => {
                set_directory(&parent, name, *mode, now.as_ref(), &owner).map_err(failed)?
            }
            _ => replace(&parent, name, operation, content, now.as_ref(), &owner).map_err(failed)?,
        }
        match rustix::fs::statat(&parent, name, AtFlags::SYMLINK_NOFOLLOW) {
            Ok(stat) => self.stamps.insert(path.into(), Stamp::of(&stat)),
            Err(_) => self.stamps.remove(path),
        };
        Ok(())
    }
}

fn failed(error: impl ToString) -> Held {
    Held::Failed(error.to_string())
}

fn each_change<S: Read + Seek>(
    stream: &mut S,
    mut visit: impl FnMut(&Path, &Operation, &mut S) -> io::Result<()>,
) -> io::Result<()> {
    let end = stream.seek(SeekFrom::End(0))?;
    let mut position = stream.seek(SeekFrom::Start(0))?;
    let incomplete = || io::Error::other("the guest's changes are incomplete or malformed");
    let mut path_bytes = 0;
    for _ in 0..MAX_CHANGES {
        let mut length = [0; 4];
        stream.read_exact(&mut length).map_err(|_| incomplete())?;
        let mut bytes = vec![0; (u32::from_le_bytes(length) as usize).min(MAX_RECORD_BYTES)];
        stream.read_exact(&mut bytes).map_err(|_| incomplete())?;
        let Record::Change(path, operation) = postcard::from_bytes(&bytes).map_err(|_| incomplete())? else {
            return Ok(());
        };
        let size = if let Operation::File { size, .. } = operation { size } else { 0 };
        position = (position + 4 + bytes.len() as u64)
            .checked_add(size)
            .filter(|next| *next <= end)
            .ok_or_else(incomplete)?;
        path_bytes += path.len();
        if path_bytes > MAX_PATH_BYTES {
            break;
        }
        visit(Path::new(&path), &operation, stream)?;
        stream.seek(SeekFrom::Start(position))?;
    }
    Err(io::Error::other("the guest made too many changes"))
}

fn open_directory(path: &Path) -> rustix::io::Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    rustix::fs::openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)
}

/// What root makes belongs to the owner of what it replaces, or of its directory.
fn give_away(parent: &OwnedFd, name: &OsStr, like: &Stat) -> rustix::io::Result<()> {
    if !rustix::process::geteuid().is_root() {
        return Ok(());
    }
    let (uid, gid) = (Uid::from_raw(like.st_uid), Gid::from_raw(like.st_gid));
    rustix::fs::chownat(parent, name, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW)
}

/// The owner keeps every right, or what the directory holds could not follow.
fn set_directory(
    parent: &OwnedFd,
    name: &OsStr,
    mode: u32,
    old: Option<&Stat>,
    above: &Stat,
) -> rustix::io::Result<()> {
    if old.is_none() {
        rustix::fs::mkdirat(parent, name, Mode::RWXU)?;
        give_away(parent, name, above)?;
    }
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    rustix::fs::fchmod(
        rustix::fs::openat(parent, name, flags, Mode::empty())?,
        Mode::from_raw_mode(mode & 0o1777 | 0o700),
    )
}

/// Writes beside the path and renames, so that it is never half written and no other link to it changes.
fn replace(
    parent: &OwnedFd,
    name: &OsStr,
    operation: &Operation,
    content: &mut impl Read,
    old: Option<&Stat>,
    above: &Stat,
) -> io::Result<()> {
    let temporary = std::ffi::OsString::from(format!(".cofferdam-{}", std::process::id()));
    let mut write = || -> io::Result<()> {
        match operation {
            Operation::File { mode, modified, size } => {
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let mut file =
                    File::from(rustix::fs::openat(parent, &temporary, flags, Mode::RUSR | Mode::WUSR)?);
                io::copy(&mut content.take(*size), &mut file)?;
                rustix::fs::fchmod(&file, Mode::from_raw_mode(mode & 0o777))?;
                let time = Timespec { tv_sec: modified.0, tv_nsec: (modified.1 % 1_000_000_000).into() };
                rustix::fs::futimens(&file, &Timestamps { last_access: time, last_modification: time })?;
            }
            Operation::Symlink(target) => rustix::fs::symlinkat(target, parent, &temporary)?,
            Operation::Directory { .. } | Operation::Remove => return Err(io::ErrorKind::InvalidInput.into()),
        }
        give_away(parent, &temporary, old.unwrap_or(above))?;
        let now = rustix::fs::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW).ok();
        if now.as_ref().map(Stamp::of) != old.map(Stamp::of) {
            return Err(io::Error::other("it changed on the host during the copy"));
        }
        let how = if old.is_some() { RenameFlags::empty() } else { RenameFlags::NOREPLACE };
        Ok(rustix::fs::renameat_with(parent, &temporary, parent, name, how)?)
    };
    write().inspect_err(|_| {
        let _ = rustix::fs::unlinkat(parent, &temporary, AtFlags::empty());
    })
}

/// Only plain, unexecutable files are made here, so no path beneath `top` can lead out of it.
struct Kept<'a> {
    top: &'a Path,
    parts: usize,
}

impl Kept<'_> {
    /// Returns whether the change had content to keep.
    fn add(&mut self, path: &Path, operation: &Operation, content: &mut impl Read) -> io::Result<bool> {
        let Operation::File { size, .. } = operation else { return Ok(false) };
        self.parts += path.components().count();
        if self.parts > MAX_KEPT_PARTS {
            return Err(io::Error::other("too many were held back"));
        }
        let place = self.top.join(path.strip_prefix("/").unwrap_or(path));
        std::fs::create_dir_all(place.parent().unwrap_or(self.top))?;
        io::copy(&mut content.take(*size), &mut File::create(place)?)?;
        Ok(true)
    }
}
