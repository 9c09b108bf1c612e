//! Makes a caller's change in the place that its zone gives it.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use cofferdam_workspace::is_setting;
use cofferdam_workspace::tree::{Tree, link_target};
use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, Stat};
use rustix::io::Errno;

use crate::caller::{Caller, path_of};
use crate::calls::{Answer, At, Change, New, Operation};
use crate::files::{self, kind, kind_of};
use crate::locate::{self, Place};
use crate::share::{GitFile, Share};
use crate::zone::{Zone, leads_to};

/// Past this many, a write to one of a file's names stops showing in its others.
const MAX_LINKED: usize = 1 << 20;

pub(crate) fn perform(shares: &mut [Share], caller: &Caller<'_>, operation: Operation) -> io::Result<Answer> {
    if caller.lend_rights().is_err() {
        return Ok(Answer::GoOn);
    }
    let above = |at: &At| At { path: locate::split(&at.path).0.into(), follows: true, ..at.clone() };
    let needed = match &operation {
        Operation::Open(at, flags, _) if flags.contains(OFlags::CREATE) => [Some(above(at)), None],
        Operation::Open(at, ..) | Operation::Change(at, _) | Operation::Access(at, _) => {
            [Some(at.clone()), None]
        }
        Operation::Make(at, _) | Operation::Remove { at, .. } => [Some(above(at)), None],
        Operation::Link(from, to) => [Some(from.clone()), Some(above(to))],
        Operation::Rename(from, to, _) => [Some(above(from)), Some(above(to))],
        Operation::Enter(_) => [None, None],
    };
    match attempt(shares, caller, operation)? {
        // Another thread could make it before the kernel looks, and the kernel would then find the mount read-only.
        Answer::GoOn if needed.iter().flatten().any(|at| locate::is_missing(shares, caller, at)) => {
            Err(Errno::NOENT.into())
        }
        answer => Ok(answer),
    }
}

fn attempt(shares: &mut [Share], caller: &Caller<'_>, operation: Operation) -> io::Result<Answer> {
    let entry = |at: &At| locate::entry(shares, caller, at);
    let object = |at: &At| {
        let (file, stat) = locate::object(caller, at).ok()?;
        Some((locate::find(shares, caller, file)?, stat))
    };
    let done = match operation {
        Operation::Open(at, flags, mode) => return crate::open::open(shares, caller, at, flags, mode),
        Operation::Make(at, new) => {
            let is_named = matches!(new, New::Directory(_)) || !at.path.ends_with(b"/");
            entry(&at)
                .filter(|_| is_named)
                .map(|Place { share, path }| shares[share].make(caller, &path, &new))
        }
        Operation::Link(from, to) => match (locate::object(caller, &from), entry(&to)) {
            (Ok((file, stat)), Some(Place { share, path })) => {
                let source = locate::find(shares, caller, &file)
                    .map(|place| (place.share == share).then_some(place.path));
                source
                    .as_ref()
                    .is_none_or(Option::is_some)
                    .then(|| shares[share].link(caller, (file, stat), source.flatten(), &path))
            }
            _ => None,
        },
        Operation::Remove { at, is_directory } => entry(&at).map(|Place { share, path }| {
            let share = &mut shares[share];
            share.check_slash(&at, &path).and_then(|()| share.remove(caller, &path, is_directory))
        }),
        Operation::Rename(old, new, flags) => {
            entry(&old).zip(entry(&new)).filter(|(from, to)| from.share == to.share).map(|(from, to)| {
                let share = &mut shares[from.share];
                share.check_slash(&old, &from.path).and(share.check_slash(&new, &from.path))?;
                crate::rename::rename(share, caller, &from.path, &to.path, flags)
            })
        }
        Operation::Change(at, change) => object(&at)
            .map(|(Place { share, path }, stat)| shares[share].change(caller, &path, &stat, &change)),
        Operation::Access(at, wanted) => object(&at).map(|(Place { share, path }, _)| {
            let share = &shares[share];
            let tree = match share.zone(&path) {
                Zone::Fixed => return Err(Errno::ROFS.into()),
                _ if path.ancestors().any(|above| share.shown.contains_key(above)) => &share.view,
                _ => &share.host,
            };
            let file = tree.reach(&path, OFlags::PATH)?;
            Ok(rustix::fs::accessat(CWD, path_of(&file), wanted, AtFlags::EACCESS)?)
        }),
        Operation::Enter(at) => {
            // Any other directory has to wait for the survey.
            let is_named = |(place, stat): &(Place, Stat)| {
                kind_of(stat).is_dir() && place.path.iter().any(|name| is_setting(name) || name == "hooks")
            };
            if let Some((Place { share, path }, _)) = object(&at).filter(is_named) {
                // Reading there works without it.
                let _ = shares[share].site(caller, &path.join("any"));
            }
            None
        }
    };
    done.map_or(Ok(Answer::GoOn), |result| result.map(|()| Answer::Done))
}

fn make_in(tree: &Tree, path: &Path, new: &New, caller: &Caller<'_>) -> io::Result<()> {
    let (directory, name) = files::parent(tree, path)?;
    match new {
        New::Directory(mode) => Ok(rustix::fs::mkdirat(directory, name, *mode)?),
        New::Symlink(target) => Ok(rustix::fs::symlinkat(target.as_slice(), directory, name)?),
        New::Node(mode) => {
            match FileType::from_raw_mode(if mode >> 12 == 0 { mode | 0o100_000 } else { *mode }) {
                kind @ (FileType::RegularFile | FileType::Fifo | FileType::Socket) => {
                    Ok(rustix::fs::mknodat(directory, name, kind, Mode::from_raw_mode(*mode), 0)?)
                }
                _ => Err(Errno::PERM.into()),
            }
        }
        New::Socket(descriptor) => {
            let (socket, address) = (caller.duplicate(*descriptor)?, rustix::net::SocketAddrUnix::new(name)?);
            caller.process.standing_in(directory, || Ok(rustix::net::bind(socket, &address)?))
        }
    }
}

fn apply(tree: &Tree, path: &Path, change: &Change) -> io::Result<()> {
    let file = tree.reach(path, OFlags::PATH)?;
    let own = path_of(&file);
    Ok(match change {
        Change::Mode(mode) => rustix::fs::chmodat(CWD, own, *mode, AtFlags::empty()),
        Change::Owner(uid, gid) => rustix::fs::chownat(&file, "", *uid, *gid, AtFlags::EMPTY_PATH),
        Change::Times(times) => rustix::fs::utimensat(CWD, own, times, AtFlags::empty()),
        Change::Size(_) if kind(tree, path).is_some_and(|kind| kind.is_dir()) => Err(Errno::ISDIR),
        Change::Size(size) => rustix::fs::ftruncate(files::open(tree, path, OFlags::WRONLY)?, *size),
        // The gate's own rights would let it set others.
        Change::SetAttribute(name, ..) | Change::RemoveAttribute(name)
            if !name.starts_with(b"user.") && !name.starts_with(b"system.") =>
        {
            Err(Errno::PERM)
        }
        Change::SetAttribute(name, value, flags) => rustix::fs::setxattr(own, name.as_slice(), value, *flags),
        Change::RemoveAttribute(name) => rustix::fs::removexattr(own, name.as_slice()),
    }?)
}

impl Share {
    /// The tree in which to change an ordinary path, or one beneath a protected one. `None` for a protected path itself.
    pub fn site(&mut self, caller: &Caller<'_>, path: &Path) -> io::Result<Option<&Tree>> {
        let tree = match self.zone(path) {
            Zone::Fixed => return Err(Errno::ROFS.into()),
            Zone::Root | Zone::Git(_) => return Ok(None),
            Zone::Ordinary => &self.host,
            Zone::Within(root) => self.hold(&root, caller.process).map(|()| &self.view)?,
        };
        caller.lend_rights().map(|()| Some(tree))
    }

    fn note_bound(&mut self, path: &Path) {
        if let (Ok(socket), ..MAX_LINKED) = (self.host.stat(path), self.bound.len()) {
            self.bound.insert((socket.st_dev, socket.st_ino, (socket.st_mtime, socket.st_mtime_nsec)));
        }
    }

    /// Which of git's files `path` is, if it is one and is regular or missing.
    pub fn as_git_file(&self, path: &Path) -> Option<GitFile> {
        let Zone::Git(git_file) = self.zone(path) else { return None };
        kind(&self.view, path).is_none_or(|kind| kind.is_file()).then_some(git_file)
    }

    /// A path that ends in a slash must be a directory's.
    fn check_slash(&self, at: &At, path: &Path) -> io::Result<()> {
        let is_other = at.path.ends_with(b"/") && kind(&self.view, path).is_some_and(|kind| !kind.is_dir());
        if is_other { Err(Errno::NOTDIR.into()) } else { Ok(()) }
    }

    /// Gives `path` a file of its own if it has other names, which may lie outside the share or be protected.
    pub fn unshare(&mut self, caller: &Caller<'_>, path: &Path) -> io::Result<()> {
        let Ok(stat) = self.host.stat(path) else { return Ok(()) };
        if kind_of(&stat).is_file()
            && stat.st_nlink > 1
            && !self.linked_here.contains(&(stat.st_dev, stat.st_ino))
        {
            self.keep(caller, path)?;
            files::replace((&self.host, path), (&self.host, path))?;
            if self.unshared.len() < MAX_LINKED {
                self.unshared.insert((stat.st_dev, stat.st_ino));
            }
        }
        Ok(())
    }

    /// Refuses a symbolic link that would turn a tool on the host to something that the gate has not judged.
    pub fn check_symlink(&self, path: &Path, target: &[u8]) -> io::Result<()> {
        let store = self.plan.store.file_name().unwrap_or_default().as_bytes();
        // `git init` makes this one, to see whether it can.
        let is_in_git = self.is_in_dot_git(path) && target != b"testing";
        let redirects =
            self.zone(path) == Zone::Ordinary && (is_in_git || self.protects(|list| leads_to(list, path)));
        if redirects || target.split(|byte| *byte == b'/').any(|name| name == store) {
            Err(Errno::PERM.into())
        } else {
            Ok(())
        }
    }

    pub fn make(&mut self, caller: &Caller<'_>, path: &Path, new: &New) -> io::Result<()> {
        if kind(&self.view, path).is_some() {
            return Err(if matches!(new, New::Socket(_)) { Errno::ADDRINUSE } else { Errno::EXIST }.into());
        }
        match new {
            New::Symlink(target) => self.check_symlink(path, target)?,
            _ => caller.lend_umask()?,
        }
        self.adopt_repository(path, caller.process)?;
        let zone = self.zone(path);
        if zone == Zone::Ordinary || matches!(new, New::Directory(_)) && zone == Zone::Git(GitFile::Pointer) {
            caller.lend_rights().and_then(|()| make_in(&self.host, path, new, caller))?;
            self.made(caller, path);
            if matches!(new, New::Socket(_)) {
                self.note_bound(path);
            }
            return Ok(());
        }
        match self.site(caller, path)? {
            Some(tree) => make_in(tree, path, new, caller),
            None => {
                self.change_root(path, caller.process, |share| make_in(&share.store.held, path, new, caller))
            }
        }
    }

    /// `source` is where the file is, unless it has no name in this share.
    pub fn link(
        &mut self,
        caller: &Caller<'_>,
        (file, stat): (OwnedFd, Stat),
        source: Option<std::path::PathBuf>,
        path: &Path,
    ) -> io::Result<()> {
        if kind(&self.view, path).is_some() {
            return Err(Errno::EXIST.into());
        }
        if source.as_ref().is_some_and(|source| self.zone(source) != self.zone(path))
            || source.is_none() && stat.st_nlink > 0
        {
            return Err(Errno::XDEV.into());
        }
        if kind_of(&stat).is_symlink() {
            self.check_symlink(path, link_target(&file)?.as_bytes())?;
        }
        self.adopt_repository(path, caller.process)?;
        let is_ordinary = self.zone(path) == Zone::Ordinary;
        // The file can then be written by its new name.
        source.iter().filter(|_| is_ordinary).try_for_each(|source| self.keep(caller, source))?;
        let tree = self.site(caller, path)?.ok_or(Errno::XDEV)?;
        let file = source.map_or(Ok(file), |source| tree.reach(&source, OFlags::PATH))?;
        let (before, (directory, name)) = (rustix::fs::fstat(&file)?, files::parent(tree, path)?);
        rustix::fs::linkat(CWD, path_of(&file), directory, name, AtFlags::SYMLINK_FOLLOW)?;
        if is_ordinary {
            self.made(caller, path);
        }
        if before.st_nlink == 1 && self.linked_here.len() < MAX_LINKED {
            self.linked_here.insert((before.st_dev, before.st_ino));
        }
        Ok(())
    }

    pub fn remove(&mut self, caller: &Caller<'_>, path: &Path, is_directory: bool) -> io::Result<()> {
        let seen = self.view.stat(path)?;
        // An empty directory here may be the stand-in for what another sandbox has made.
        if kind_of(&seen).is_dir() && self.zone(path) == Zone::Root {
            caller.process.act_as_self();
            if kind(&self.store.held, path).is_some() {
                self.hold(path, caller.process)?;
            }
        }
        if self.zone(path) == Zone::Ordinary {
            self.keep(caller, path)?;
        }
        if let Some(tree) = self.site(caller, path)? {
            let (directory, name) = files::parent(tree, path)?;
            let unlink = || {
                rustix::fs::unlinkat(
                    &directory,
                    name,
                    if is_directory { AtFlags::REMOVEDIR } else { AtFlags::empty() },
                )
            };
            match unlink() {
                // The kernel has found nothing against it but the veil.
                Err(Errno::BUSY) if self.veiled().iter().any(|veiled| veiled == path) => {
                    if !files::names(&self.host, path)?.is_empty() {
                        return Err(Errno::NOTEMPTY.into());
                    }
                    self.lift_veil(path).and_then(|()| Ok(unlink()?))?;
                }
                unlinked => unlinked?,
            }
            if seen.st_nlink <= 2 {
                self.linked_here.remove(&(seen.st_dev, seen.st_ino));
            }
            // A directory takes the settings that it had with it.
            if is_directory && kind(&self.store.marks, path).is_some() {
                caller.process.act_as_self();
                self.keep_aside(path);
                self.store.forget(path)?;
            }
            return Ok(());
        }
        match (kind_of(&seen).is_dir(), is_directory) {
            (true, false) => return Err(Errno::ISDIR.into()),
            (false, true) => return Err(Errno::NOTDIR.into()),
            (true, true) if !files::names(&self.view, path)?.is_empty() => return Err(Errno::NOTEMPTY.into()),
            _ => caller.process.act_as_self(),
        }
        match self.as_git_file(path) {
            Some(git_file) => self.remove_git_file(path, git_file),
            None => self.change_root(path, caller.process, |share| {
                share.unmount(path).and_then(|()| files::remove(&share.store.held, path))
            }),
        }
    }

    pub fn change(
        &mut self,
        caller: &Caller<'_>,
        path: &Path,
        stat: &Stat,
        change: &Change,
    ) -> io::Result<()> {
        let spares_others = match change {
            Change::Times(_) => true,
            Change::Mode(mode) => *mode == Mode::from_raw_mode(stat.st_mode),
            _ => false,
        };
        if self.zone(path) == Zone::Ordinary {
            match change {
                // A new time is no loss, but the journal knows a file by its time.
                Change::Size(_) | Change::Times(_) if !kind_of(stat).is_dir() => self.keep(caller, path)?,
                // An access list sets the mode too.
                _ if !spares_others => {
                    caller.process.act_as_self();
                    self.journal.note(&self.host, path);
                    self.journal.flush();
                }
                _ => {}
            }
            if !spares_others {
                self.unshare(caller, path)?;
            }
        }
        if let Some(tree) = self.site(caller, path)? {
            apply(tree, path, change)?;
            if self.has_bound(stat) {
                self.bound.remove(&(stat.st_dev, stat.st_ino, (stat.st_mtime, stat.st_mtime_nsec)));
                self.note_bound(path);
            }
            return Ok(());
        }
        caller.process.act_as_self();
        match self.as_git_file(path) {
            Some(git_file) => self.show_view(path, git_file)?,
            None => self.hold(path, caller.process)?,
        }
        caller.lend_rights().and_then(|()| apply(&self.view, path, change))
    }
}
