//! Whole files and trees, reached through a directory's descriptor and never through a link.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::path::Path;

use cofferdam_workspace::tree::Tree;
use rustix::fs::{AtFlags, FileType, Mode, OFlags, Stat, Timespec, Timestamps};
use rustix::io::Errno;

/// Of a file that is read whole.
const MAX_BYTES: u64 = 4 << 20;
/// Of a tree that is copied.
pub(crate) const MAX_DEPTH: usize = 128;

pub(crate) fn kind_of(stat: &Stat) -> FileType {
    FileType::from_raw_mode(stat.st_mode)
}

pub(crate) fn kind(tree: &Tree, path: &Path) -> Option<FileType> {
    tree.stat(path).ok().as_ref().map(kind_of)
}

pub(crate) fn above(path: &Path) -> &Path {
    path.parent().unwrap_or(Path::new(""))
}

pub(crate) fn is_mount(place: &OwnedFd) -> bool {
    rustix::fs::statx(place, "", AtFlags::EMPTY_PATH, rustix::fs::StatxFlags::empty())
        .is_ok_and(|found| found.stx_attributes.contains(rustix::fs::StatxAttributes::MOUNT_ROOT))
}

/// The directory that holds `path`, and its name there.
pub(crate) fn parent<'a>(tree: &Tree, path: &'a Path) -> io::Result<(OwnedFd, &'a OsStr)> {
    Ok((tree.reach(above(path), OFlags::PATH | OFlags::DIRECTORY)?, path.file_name().ok_or(Errno::BUSY)?))
}

pub(crate) fn names(tree: &Tree, path: &Path) -> io::Result<Vec<OsString>> {
    Ok(tree.list(path)?.entries.into_iter().map(|(name, _)| name).collect())
}

/// Makes a directory with exactly this mode, unless there is one.
pub(crate) fn make_directory(tree: &Tree, path: &Path, mode: u32) -> io::Result<()> {
    if kind(tree, path) != Some(FileType::Directory) {
        let (directory, name) = parent(tree, path)?;
        rustix::fs::mkdirat(&directory, name, Mode::RWXU)?;
        rustix::fs::chmodat(&directory, name, Mode::from_raw_mode(mode & 0o1777 | 0o700), AtFlags::empty())?;
    }
    Ok(())
}

/// Makes the directories above `path`, with the modes that they have in `like`.
pub(crate) fn make_parents(tree: &Tree, path: &Path, like: &Tree) -> io::Result<()> {
    let missing: Vec<_> =
        path.ancestors().skip(1).take_while(|path| kind(tree, path) != Some(FileType::Directory)).collect();
    missing
        .into_iter()
        .rev()
        .try_for_each(|path| make_directory(tree, path, like.stat(path).map_or(0o755, |stat| stat.st_mode)))
}

pub(crate) fn open(tree: &Tree, path: &Path, flags: OFlags) -> io::Result<File> {
    // A named pipe would block.
    let file = File::from(tree.reach(path, flags | OFlags::NONBLOCK)?);
    if file.metadata()?.is_file() { Ok(file) } else { Err(Errno::INVAL.into()) }
}

pub(crate) fn create(tree: &Tree, path: &Path, mode: u32) -> io::Result<File> {
    let (directory, name) = parent(tree, path)?;
    let file = rustix::fs::openat(
        directory,
        name,
        OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC,
        Mode::RUSR,
    )?;
    rustix::fs::fchmod(&file, Mode::from_raw_mode(mode & 0o777))?;
    Ok(file.into())
}

pub(crate) fn read(tree: &Tree, path: &Path) -> io::Result<Vec<u8>> {
    let mut content = Vec::new();
    open(tree, path, OFlags::RDONLY)?.take(MAX_BYTES + 1).read_to_end(&mut content)?;
    if content.len() as u64 > MAX_BYTES { Err(Errno::FBIG.into()) } else { Ok(content) }
}

/// Gives a file this content, unless it has that. The file stays the same one, so a mount on it or of it stays too.
pub(crate) fn write(tree: &Tree, path: &Path, content: &[u8]) -> io::Result<()> {
    let file = match kind(tree, path) {
        None => create(tree, path, 0o644)?,
        Some(_) if read(tree, path).is_ok_and(|old| old == content) => return Ok(()),
        Some(_) => open(tree, path, OFlags::WRONLY)?,
    };
    // Until the file is cut, a reader must find nothing of the old content after the new.
    let mut padded = content.to_vec();
    padded.resize(content.len().max(file.metadata()?.len().min(MAX_BYTES) as usize), b'\n');
    file.write_all_at(&padded, 0)?;
    file.set_len(content.len() as u64)
}

fn check_depth(path: &Path) -> io::Result<()> {
    path.iter().nth(MAX_DEPTH).map_or(Ok(()), |_| Err(Errno::NAMETOOLONG.into()))
}

/// Removes what is there, if anything, with all that it holds.
pub(crate) fn remove(tree: &Tree, path: &Path) -> io::Result<()> {
    let Some(kind) = kind(tree, path) else { return Ok(()) };
    // What lies too deep is moved up first.
    while let Some(listing) =
        kind.is_dir().then(|| names(tree, path)).transpose()?.filter(|names| !names.is_empty())
    {
        listing.iter().try_for_each(|name| remove_within(tree, path, &path.join(name), 0))?;
    }
    unlink(tree, path, kind)
}

fn remove_within(tree: &Tree, top: &Path, path: &Path, depth: usize) -> io::Result<()> {
    let Some(kind) = kind(tree, path) else { return Err(Errno::NAMETOOLONG.into()) };
    if kind.is_dir() && (depth >= MAX_DEPTH || depth > 0 && path.as_os_str().len() > 3500) {
        return rename((tree, path), (tree, &top.join(temporary_name()?)));
    } else if kind.is_dir() {
        names(tree, path)?
            .iter()
            .try_for_each(|name| remove_within(tree, top, &path.join(name), depth + 1))?;
    }
    unlink(tree, path, kind)
}

pub(crate) fn temporary_name() -> io::Result<String> {
    Ok(format!(".cofferdam-{}", cofferdam_wire::random_hex(8).map_err(io::Error::other)?))
}

fn unlink(tree: &Tree, path: &Path, kind: FileType) -> io::Result<()> {
    let (directory, name) = parent(tree, path)?;
    Ok(rustix::fs::unlinkat(
        directory,
        name,
        if kind.is_dir() { AtFlags::REMOVEDIR } else { AtFlags::empty() },
    )?)
}

/// Copies files, links and directories, with their modes and times. Other things are left out.
pub(crate) fn copy((from, source): (&Tree, &Path), (to, target): (&Tree, &Path)) -> io::Result<()> {
    let (stat, (directory, name)) = (from.stat(source)?, parent(to, target)?);
    match kind_of(&stat) {
        FileType::RegularFile => {
            _ = io::copy(&mut open(from, source, OFlags::RDONLY)?, &mut create(to, target, stat.st_mode)?)?
        }
        FileType::Symlink => {
            let link = cofferdam_workspace::tree::link_target(from.reach(source, OFlags::PATH)?)?;
            rustix::fs::symlinkat(link, &directory, name)?;
        }
        FileType::Directory => {
            check_depth(source)?;
            make_directory(to, target, stat.st_mode)?;
            for name in names(from, source)? {
                copy((from, &source.join(&name)), (to, &target.join(&name)))?;
            }
        }
        _ => return Ok(()),
    }
    set_time(&directory, name, &stat)
}

pub(crate) fn set_time(directory: &OwnedFd, name: &OsStr, stat: &Stat) -> io::Result<()> {
    let time = Timespec { tv_sec: stat.st_mtime, tv_nsec: stat.st_mtime_nsec.cast_signed() };
    let times = Timestamps { last_access: time, last_modification: time };
    Ok(rustix::fs::utimensat(directory, name, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}

pub(crate) fn rename((from, source): (&Tree, &Path), (to, target): (&Tree, &Path)) -> io::Result<()> {
    let ((old, old_name), (new, new_name)) = (parent(from, source)?, parent(to, target)?);
    Ok(rustix::fs::renameat(old, old_name, new, new_name)?)
}

/// As [`copy`], but the target is never seen half made, and what was there is replaced.
pub(crate) fn replace(source: (&Tree, &Path), (to, target): (&Tree, &Path)) -> io::Result<()> {
    let beside = above(target).join(temporary_name()?);
    copy(source, (to, &beside))
        .and_then(|()| rename((to, &beside), (to, target)))
        .inspect_err(|_| drop(remove(to, &beside)))
}

/// Copies to `to` what it lacks of the tree at `path`.
pub(crate) fn fill_in(from: &Tree, to: &Tree, path: &Path) -> io::Result<()> {
    match (kind(from, path), kind(to, path)) {
        (_, None) => replace((from, path), (to, path)),
        (Some(FileType::Directory), Some(FileType::Directory)) => {
            names(from, path)?.into_iter().try_for_each(|name| fill_in(from, to, &path.join(name)))
        }
        _ => Ok(()),
    }
}
