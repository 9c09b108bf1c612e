//! Renames, which can carry a file or a whole tree from one zone into another.
//!
//! A file that crosses is copied, so that no open descriptor follows it. A directory that would need judging is moved
//! one entry at a time.

use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use cofferdam_workspace::names::{in_packages, is_dot_git, is_setting};
use cofferdam_workspace::tree::link_target;
use rustix::fs::{FileType, Mode, OFlags, RenameFlags};
use rustix::io::Errno;

use crate::caller::Caller;
use crate::calls::{Change, New};
use crate::files::{self, kind, kind_of};
use crate::share::Share;
use crate::zone::{Zone, is_among, leads_to, strategy_file};

pub(crate) fn rename(
    share: &mut Share,
    caller: &Caller<'_>,
    from: &Path,
    to: &Path,
    flags: RenameFlags,
) -> io::Result<()> {
    let is_directory = kind(&share.view, from).is_some_and(|kind| kind.is_dir());
    match rename_whole(share, caller, from, to, flags) {
        Err(error)
            if error.kind() == io::ErrorKind::CrossesDevices
                && is_directory
                && !flags.contains(RenameFlags::EXCHANGE) =>
        {
            rename_in_parts(share, caller, from, to)
        }
        renamed => renamed,
    }
}

/// After an error, what has been moved is moved back.
fn rename_in_parts(share: &mut Share, caller: &Caller<'_>, from: &Path, to: &Path) -> io::Result<()> {
    let (stat, replaced) = (share.view.stat(from)?, kind(&share.view, to));
    match replaced {
        _ if to.starts_with(from) => return Err(Errno::INVAL.into()),
        _ if from.iter().nth(files::MAX_DEPTH).is_some() => return Err(Errno::XDEV.into()),
        Some(kind) if !kind.is_dir() => return Err(Errno::NOTDIR.into()),
        Some(_) if !files::names(&share.view, to)?.is_empty() => return Err(Errno::NOTEMPTY.into()),
        Some(_) => {}
        None => share.make(caller, to, &New::Directory(Mode::from_raw_mode(stat.st_mode) | Mode::RWXU))?,
    }
    let move_all = |share: &mut Share, from: &Path, to: &Path| {
        let names = files::names(&share.view, from)?;
        names.iter().try_for_each(|name| {
            rename(share, caller, &from.join(name), &to.join(name), RenameFlags::NOREPLACE)
        })
    };
    let moved = move_all(share, from, to).and_then(|()| share.remove(caller, from, true));
    if moved.is_err() && move_all(share, to, from).is_ok() && replaced.is_none() {
        let _ = share.remove(caller, to, true);
    }
    moved.and_then(|()| {
        share.change(caller, to, &share.view.stat(to)?, &Change::Mode(Mode::from_raw_mode(stat.st_mode)))
    })
}

fn rename_whole(
    share: &mut Share,
    caller: &Caller<'_>,
    from: &Path,
    to: &Path,
    flags: RenameFlags,
) -> io::Result<()> {
    let (moved, replaced) = (kind_of(&share.view.stat(from)?), kind(&share.view, to));
    let swaps = flags.contains(RenameFlags::EXCHANGE);
    match (share.zone(from), share.zone(to)) {
        _ if flags.contains(RenameFlags::WHITEOUT) => Err(Errno::PERM.into()),
        _ if flags.contains(RenameFlags::NOREPLACE) && replaced.is_some() => Err(Errno::EXIST.into()),
        _ if from == to => Ok(()),
        _ if [from, to].iter().any(|path| leads_to(&share.plan.fixed, path)) => Err(Errno::BUSY.into()),
        // The next sandbox looks for a repository's credentials only where they are now.
        _ if moved.is_dir() && [from, to].iter().any(|path| leads_to(&share.plan.masked, path)) => {
            Err(Errno::BUSY.into())
        }
        (Zone::Fixed, _) | (_, Zone::Fixed) => Err(Errno::ROFS.into()),
        (Zone::Ordinary, Zone::Ordinary) => {
            check_arrival(share, caller, (from, to), moved)?;
            if swaps {
                check_arrival(share, caller, (to, from), replaced.ok_or(Errno::NOENT)?)?;
                if [from, to].iter().any(|path| kind(&share.store.marks, path).is_some()) {
                    return Err(Errno::XDEV.into());
                }
            }
            caller.process.act_as_self();
            if swaps {
                share.note_move(to, from);
            } else {
                share.racy.watch(&share.host, to);
                share.journal.keep(&share.host, to);
            }
            share.note_move(from, to);
            rename_in_place(share, caller, (from, to), flags)?;
            if moved.is_dir() && !swaps { follow(share, caller, from, to) } else { Ok(()) }
        }
        (Zone::Within(old), Zone::Within(new)) if old == new => {
            if moved.is_symlink() {
                check_arrival(share, caller, (from, to), moved)?;
            }
            rename_in_place(share, caller, (from, to), flags)
        }
        _ if swaps || !moved.is_file() && !moved.is_symlink() => Err(Errno::XDEV.into()),
        _ if replaced.is_some_and(|kind| kind.is_dir()) => Err(Errno::ISDIR.into()),
        _ => {
            check_arrival(share, caller, (from, to), moved)?;
            copy_across(share, caller, (from, to), moved)?;
            share.remove(caller, from, false)
        }
    }
}

fn rename_in_place(
    share: &mut Share,
    caller: &Caller<'_>,
    (from, to): (&Path, &Path),
    flags: RenameFlags,
) -> io::Result<()> {
    let tree = share.site(caller, from)?.ok_or(Errno::XDEV)?;
    let ((old, old_name), (new, new_name)) = (files::parent(tree, from)?, files::parent(tree, to)?);
    Ok(rustix::fs::renameat_with(old, old_name, new, new_name, flags)?)
}

/// Refuses what would mean more at its new place than it did at its old one.
fn check_arrival(
    share: &mut Share,
    caller: &Caller<'_>,
    (from, to): (&Path, &Path),
    moved: FileType,
) -> io::Result<()> {
    if moved.is_symlink() {
        share.check_symlink(to, link_target(share.view.reach(from, OFlags::PATH)?)?.as_bytes())?;
    }
    if moved.is_dir() {
        let inside = |path: &Path| path.join("any");
        let was_exempt = in_packages(from) && !in_packages(to)
            || is_among(&share.plan.released, from)
            || leads_to(&share.plan.released, from);
        let has_settings = || {
            let mut found = false;
            let is_whole = share.host.walk(from, |_, name, _| found |= is_setting(name) || is_dot_git(name));
            found || !is_whole
        };
        if share.protects(|list| leads_to(list, to))
            || share.is_in_dot_git(&inside(to)) && !share.is_in_dot_git(&inside(from))
            || to.file_name().is_some_and(is_dot_git) && !share.is_git_directory(from)
            || strategy_file(to).is_some_and(|name| kind(&share.host, &from.join(name)).is_some())
            || was_exempt && has_settings()
        {
            return Err(Errno::XDEV.into());
        }
    }
    share.adopt_repository(to, caller.process)
}

/// What is mounted beneath a directory has moved with it, and so must what the store knows.
fn follow(share: &mut Share, caller: &Caller<'_>, from: &Path, to: &Path) -> io::Result<()> {
    let moved: Vec<_> = share.shown.extract_if(.., |path, _| path.starts_with(from)).collect();
    if moved.is_empty() && [from, to].iter().all(|path| kind(&share.store.marks, path).is_none()) {
        return Ok(());
    }
    for (path, git_file) in moved {
        let now = to.join(path.strip_prefix(from).unwrap_or(&path));
        if let Some(content) = share.vetted.remove(&path) {
            share.vetted.insert(now.clone(), content);
        }
        share.shown.insert(now, git_file);
    }
    caller.process.act_as_self();
    share.store.forget(to)?;
    for tree in
        [&share.store.marks, &share.store.held, &share.store.aside, &share.scratch(crate::vet::VIEWS)?]
    {
        if kind(tree, from).is_some() {
            files::make_parents(tree, to, &share.host)?;
            files::remove(tree, to)?;
            files::rename((tree, from), (tree, to))?;
        }
    }
    Ok(())
}

fn copy_across(
    share: &mut Share,
    caller: &Caller<'_>,
    (from, to): (&Path, &Path),
    moved: FileType,
) -> io::Result<()> {
    let is_ordinary = share.zone(to) == Zone::Ordinary;
    caller.process.act_as_self();
    let masked = share.masked_view(from)?;
    if is_ordinary {
        share.keep(caller, to)?;
    }
    if share.site(caller, to)?.is_some() {
        return files::replace(
            (masked.as_ref().unwrap_or(&share.view), from),
            (if is_ordinary { &share.host } else { &share.view }, to),
        );
    }
    caller.process.act_as_self();
    match share.as_git_file(to) {
        Some(git_file) if moved.is_file() => {
            return share.vet(
                to,
                git_file,
                &files::read(masked.as_ref().unwrap_or(&share.view), from)?,
                false,
            );
        }
        Some(git_file) if kind(&share.view, to).is_some() => share.remove_git_file(to, git_file)?,
        _ => {}
    }
    share.change_root(to, caller.process, |share| {
        files::replace((masked.as_ref().unwrap_or(&share.view), from), (&share.store.held, to))?;
        share.unmount(to)
    })
}
