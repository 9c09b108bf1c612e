//! Applies a guest's changes on the host. The stream is hostile, so every step goes through a directory
//! descriptor that was reached without following a link.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, FileType, OFlags, Stat, Timespec, Timestamps};

use super::{Operation, incomplete, is_plain, read_change};
use crate::place::{Place, Stamp};
use crate::tree::{Tree, open_exactly};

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
    /// It is dealt with elsewhere.
    Skipped,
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
            (is_plain(path) && judge(path) != Verdict::Foreign)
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
                Verdict::Skipped => Ok(()),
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
        let parent = open_exactly(above, OFlags::PATH | OFlags::DIRECTORY).map_err(|_| Held::Conflict)?;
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

        let place = Place { parent: &parent, name, old: now.as_ref() };
        perform(&place, operation, content).map_err(|error| match error.kind() {
            io::ErrorKind::DirectoryNotEmpty => Held::Conflict,
            _ => failed(error),
        })?;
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

pub fn check_whole(stream: &mut (impl Read + Seek)) -> io::Result<()> {
    each_change(stream, |_, _, _| Ok(()))
}

fn each_change<S: Read + Seek>(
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
        stream.seek(SeekFrom::Start(next))?;
    }
    Err(io::Error::other("the guest made too many changes"))
}

fn perform(place: &Place, operation: &Operation, content: &mut impl Read) -> io::Result<()> {
    let temporary = OsString::from(format!(".cofferdam-{}", std::process::id()));
    match operation {
        Operation::Special => Ok(()),
        Operation::TooLarge => Err(io::Error::other("with its holes or hard links it is larger than --disk")),
        Operation::Remove => place.remove(),
        Operation::Directory { mode } => place.set_directory(*mode),
        Operation::Symlink(target) => {
            place.replace(&temporary, |new| Ok(rustix::fs::symlinkat(target, new.parent, new.name)?))
        }
        Operation::File { mode, modified, size } => place.replace(&temporary, |new| {
            let file = new.create(*mode, |file| io::copy(&mut content.take(*size), file).map(drop))?;
            let time = Timespec { tv_sec: modified.0, tv_nsec: (modified.1 % 1_000_000_000).into() };
            Ok(rustix::fs::futimens(&file, &Timestamps { last_access: time, last_modification: time })?)
        }),
    }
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
