//! Renames a directory in a layer. An unprivileged overlay refuses that for one that the host has, and `git mv` then fails.

use std::ffi::OsStr;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use cofferdam_workspace::tree::Tree;
use rustix::fs::{AtFlags, Mode, RenameFlags, StatxFlags};
use rustix::io::Errno;

use crate::caller::Caller;
use crate::calls::{Answer, At};
use crate::files::{self, MAX_DEPTH, kind_of};
use crate::locate;

/// Their devices.
pub(crate) struct Layers(Vec<u64>);

impl Layers {
    pub fn find(paths: &[PathBuf]) -> io::Result<Self> {
        paths.iter().map(|path| Ok(rustix::fs::lstat(path)?.st_dev)).collect::<io::Result<_>>().map(Self)
    }

    pub fn has_directory(&self, caller: &Caller<'_>, at: &At) -> bool {
        !self.0.is_empty()
            && caller.lend_rights().is_ok()
            && locate::object(caller, at)
                .is_ok_and(|(_, stat)| kind_of(&stat).is_dir() && self.0.contains(&stat.st_dev))
    }
}

/// The gate makes it on the caller's own mount, with the caller's rights.
pub(crate) fn rename(caller: &Caller<'_>, from: &At, to: &At, flags: RenameFlags) -> io::Result<Answer> {
    let (Ok((old, old_name)), Ok((new, new_name))) =
        (locate::parent(caller, from), locate::parent(caller, to))
    else {
        return Ok(Answer::GoOn);
    };
    let look = |directory: &OwnedFd| {
        let found = rustix::fs::statx(directory, "", AtFlags::EMPTY_PATH, StatxFlags::MNT_ID)?;
        io::Result::Ok((found.stx_mnt_id, rustix::fs::fstatfs(directory)?.f_type))
    };
    const OVERLAY: i64 = 0x794c_7630;
    if look(&old)? != look(&new)? || look(&old)?.1 != OVERLAY || flags.contains(RenameFlags::WHITEOUT) {
        return Ok(Answer::GoOn);
    }
    let attempt = || rustix::fs::renameat_with(&old, old_name, &new, new_name, flags);
    match attempt() {
        Err(Errno::XDEV) => {
            copy_up(&Tree::of(PathBuf::new(), old.try_clone()?), OsStr::from_bytes(old_name).as_ref(), 0)?
        }
        done => return Ok(done.map(|()| Answer::Done)?),
    }
    Ok(attempt().map(|()| Answer::Done)?)
}

/// Moves all that the directory holds to a new one, which then takes its place. After an error it is as it was.
fn copy_up(tree: &Tree, path: &Path, depth: usize) -> io::Result<()> {
    if depth > MAX_DEPTH {
        return Err(Errno::XDEV.into());
    }
    let stat = tree.stat(path)?;
    let beside = files::above(path).join(files::temporary_name()?);
    files::make_directory(tree, &beside, stat.st_mode)?;
    let move_over = |name: &std::ffi::OsString| {
        let attempt = || files::rename((tree, &path.join(name)), (tree, &beside.join(name)));
        match attempt() {
            Err(error) if error.kind() == io::ErrorKind::CrossesDevices => {
                copy_up(tree, &path.join(name), depth + 1).and_then(|()| attempt())
            }
            moved => moved,
        }
    };
    let moved = files::names(tree, path).and_then(|names| names.iter().try_for_each(move_over));
    let replaced = moved.and_then(|()| files::rename((tree, &beside), (tree, path)));
    if replaced.is_err() {
        for name in files::names(tree, &beside)? {
            files::rename((tree, &beside.join(&name)), (tree, &path.join(&name)))?;
        }
        return files::remove(tree, &beside).and(replaced);
    }
    let (directory, name) = files::parent(tree, path)?;
    rustix::fs::chmodat(&directory, name, Mode::from_raw_mode(stat.st_mode), AtFlags::empty())?;
    files::set_time(&directory, name, &stat)
}
