//! Opens a file for a caller that may write to it, or makes one.

use std::ffi::OsStr;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use cofferdam_workspace::tree::{Tree, link_target};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use crate::caller::Caller;
use crate::calls::{Answer, At};
use crate::files::{self, kind_of};
use crate::locate::{self, Place};
use crate::share::Share;
use crate::zone::{Zone, is_repository_part};

const MAX_LINKS: usize = 40;

pub(crate) fn open(
    shares: &mut [Share],
    caller: &Caller<'_>,
    mut at: At,
    flags: OFlags,
    mode: Mode,
) -> io::Result<Answer> {
    let opened = |file| Answer::Opened { file, closes_on_exec: flags.contains(OFlags::CLOEXEC) };
    // Most are of a new, ordinary file, which takes the fewest steps.
    if flags.contains(OFlags::CREATE)
        && !flags.intersects(OFlags::PATH | OFlags::DIRECTORY)
        && !at.path.ends_with(b"/")
        && let Some(Place { share, path }) = locate::entry(shares, caller, &at)
        && let Some(made) = shares[share].create(caller, &path, flags, mode)
    {
        return made.map(|file| opened(shares[share].narrow(&path, file, flags)));
    }
    for _ in 0..MAX_LINKS {
        let (Place { share, path }, exists) = match locate::object(caller, &at) {
            _ if flags.contains(OFlags::PATH) => break,
            Ok((file, stat)) => {
                let is_ours = match flags.contains(OFlags::TMPFILE) {
                    true => kind_of(&stat).is_dir(),
                    false => kind_of(&stat).is_file() || flags.contains(OFlags::CREATE | OFlags::EXCL),
                };
                let Some(place) = is_ours.then(|| locate::find(shares, caller, file)).flatten() else {
                    break;
                };
                if flags.contains(OFlags::CREATE | OFlags::EXCL) {
                    return Err(Errno::EXIST.into());
                }
                (place, true)
            }
            Err(error)
                if error.kind() == io::ErrorKind::NotFound
                    && flags.contains(OFlags::CREATE)
                    && !at.path.ends_with(b"/") =>
            {
                // A link that leads nowhere says where the file is to be made.
                let link = at
                    .follows
                    .then(|| locate::object(caller, &At { follows: false, ..at.clone() }).ok())
                    .flatten();
                if let Some(target) = link.and_then(|(link, _)| link_target(link).ok()) {
                    let directory = Path::new(OsStr::from_bytes(locate::split(&at.path).0));
                    at.path = directory.join(target).as_os_str().as_bytes().into();
                    continue;
                }
                let Some(place) = locate::entry(shares, caller, &at) else { break };
                (place, false)
            }
            Err(_) => break,
        };
        let file = shares[share].open_file(caller, &path, exists, flags, mode)?;
        return Ok(opened(shares[share].narrow(&path, file, flags)));
    }
    Ok(Answer::GoOn)
}

/// Never waits, whatever another sandbox has put there meanwhile.
fn open_in(tree: &Tree, path: &Path, flags: OFlags, mode: Mode) -> io::Result<OwnedFd> {
    let (directory, name) = match flags.contains(OFlags::TMPFILE) {
        true => (tree.reach(path, OFlags::PATH | OFlags::DIRECTORY)?, ".".as_ref()),
        false => files::parent(tree, path)?,
    };
    if flags.contains(OFlags::CREATE | OFlags::EXCL) {
        return Ok(rustix::fs::openat(directory, name, flags | OFlags::CLOEXEC, mode)?);
    }
    let file = rustix::fs::openat(
        directory,
        name,
        flags | OFlags::NOFOLLOW | OFlags::CLOEXEC | OFlags::NONBLOCK,
        mode,
    )?;
    rustix::fs::fcntl_setfl(&file, flags)?;
    Ok(file)
}

impl Share {
    /// Makes a new, ordinary file. `None` if that is not what the call comes to.
    fn create(
        &mut self,
        caller: &Caller<'_>,
        path: &Path,
        flags: OFlags,
        mode: Mode,
    ) -> Option<io::Result<OwnedFd>> {
        let is_lock = self.is_foreign_lock(path) && self.zone(&path.with_extension("any")) == Zone::Ordinary;
        if !is_lock && (self.zone(path) != Zone::Ordinary || is_repository_part(path)) {
            return None;
        }
        let file =
            match caller.lend_umask().and_then(|()| open_in(&self.host, path, flags | OFlags::EXCL, mode)) {
                Ok(file) => file,
                Err(error) => return is_lock.then_some(Err(error)),
            };
        self.made(caller, path);
        // Git reads its config next, and writes back what it has read, so a view that the host took away must be there.
        if path.ends_with("config.lock") {
            caller.process.act_as_self();
            self.own_lock(path, &file);
            self.vet_views();
        }
        Some(Ok(file))
    }

    /// Through a descriptor on the writable mount, a file's mode and times change with no call to the gate. The journal
    /// allows for that only while the file is open for writing.
    fn narrow(&self, path: &Path, file: OwnedFd, flags: OFlags) -> OwnedFd {
        let is_for_reading = !flags.intersects(OFlags::WRONLY | OFlags::RDWR);
        let again = || {
            open_in(&self.view, path, flags - OFlags::CREATE - OFlags::EXCL - OFlags::TRUNC, Mode::empty())
                .ok()
        };
        let inode = |file: &OwnedFd| rustix::fs::fstat(file).ok().map(|stat| stat.st_ino);
        is_for_reading.then(again).flatten().filter(|again| inode(again) == inode(&file)).unwrap_or(file)
    }

    pub fn open_file(
        &mut self,
        caller: &Caller<'_>,
        path: &Path,
        exists: bool,
        flags: OFlags,
        mode: Mode,
    ) -> io::Result<OwnedFd> {
        let is_nameless = flags.contains(OFlags::TMPFILE);
        let judged = if is_nameless { path.join("any") } else { path.into() };
        if !exists || is_nameless {
            caller.lend_umask()?;
            self.adopt_repository(&judged, caller.process)?;
        }
        if self.zone(&judged) == Zone::Ordinary {
            caller.lend_rights()?;
            if !exists {
                // Only a file that is new is sure to have no other name.
                match open_in(&self.host, path, flags | OFlags::EXCL, mode) {
                    Err(error)
                        if error.kind() == io::ErrorKind::AlreadyExists && !flags.contains(OFlags::EXCL) => {}
                    opened => return opened.inspect(|_| self.made(caller, path)),
                }
            }
            if !is_nameless {
                self.keep(caller, path)?;
                self.unshare(caller, path)?;
            }
        }
        if let Some(tree) = self.site(caller, &judged)? {
            return open_in(tree, path, flags, mode);
        }
        caller.process.act_as_self();
        match self.as_git_file(path) {
            Some(git_file) => self.show_view(path, git_file)?,
            None if exists => self.hold(path, caller.process)?,
            None => drop(self.change_root(path, caller.process, |share| {
                open_in(&share.store.held, path, OFlags::CREATE, mode)
            })?),
        }
        if exists {
            caller.lend_rights()?;
        }
        let file = open_in(&self.view, path, flags - OFlags::CREATE - OFlags::EXCL, Mode::empty())?;
        // The host may have just put its own file there.
        if files::is_mount(&file) { Ok(file) } else { Err(Errno::AGAIN.into()) }
    }
}
