//! The guest's end: it says what has changed, and reads and writes as the host asks.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Instant;

use cofferdam_workspace::tree::Tree;
use rustix::fs::{AtFlags, Gid, Mode, OFlags, Uid};
use rustix::io::Errno;

use crate::content::Offer;
use crate::files::{Files, Name, as_path};
use crate::protocol::{Extent, FromGuest, Line, Seen, ToGuest, Urge};
use crate::put::{Terms, put, timestamps};
use crate::stamp::{SECOND, Time};
use crate::watch::Watcher;

/// A request to [`serve`], which answers each with a byte once the two sides agree.
pub const SETTLE: u8 = 0;
/// As [`SETTLE`], once the workload is gone.
pub const FINISH: u8 = 1;

/// Beside the shares, so that the workload sees a file only once it is whole.
const STAGING: &[u8] = b".staging";

/// The clock that files get their times from.
fn now() -> Time {
    let now = rustix::time::clock_gettime(rustix::time::ClockId::RealtimeCoarse);
    Time::from(now.tv_sec) * SECOND + Time::from(now.tv_nsec)
}

/// A directory that holds the shares.
pub struct Directory {
    tree: Tree,
    /// Of what is made here.
    owner: (Uid, Gid),
}

impl Directory {
    pub fn new(tree: Tree, (uid, gid): (u32, u32)) -> Self {
        Self { tree, owner: (Uid::from_raw(uid), Gid::from_raw(gid)) }
    }

    fn parent<'a>(&self, name: &'a [u8]) -> io::Result<(OwnedFd, &'a std::ffi::OsStr)> {
        let (above, own) = as_path(name).parent().zip(as_path(name).file_name()).ok_or(Errno::INVAL)?;
        Ok((self.tree.reach(above, OFlags::PATH | OFlags::DIRECTORY)?, own))
    }

    fn give_away(&self, parent: &OwnedFd, name: &std::ffi::OsStr) -> io::Result<()> {
        Ok(rustix::fs::chownat(
            parent,
            name,
            Some(self.owner.0),
            Some(self.owner.1),
            AtFlags::SYMLINK_NOFOLLOW,
        )?)
    }
}

impl Files for Directory {
    fn reach(&self, name: &[u8], flags: OFlags) -> rustix::io::Result<OwnedFd> {
        self.tree.reach(as_path(name), flags)
    }

    fn staging(&self, _: &[u8]) -> io::Result<Name> {
        Ok(STAGING.into())
    }

    fn open(&mut self, name: &[u8], is_new: bool) -> io::Result<File> {
        if !is_new {
            return Ok(self.reach(name, OFlags::RDWR | OFlags::NONBLOCK)?.into());
        }
        let ((parent, own), flags) =
            (self.parent(name)?, OFlags::RDWR | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC);
        let file = rustix::fs::openat(&parent, own, flags, Mode::RUSR)?;
        self.give_away(&parent, own).map(|()| file.into())
    }

    fn directory(&mut self, name: &[u8], mode: u32) -> io::Result<()> {
        let ((parent, own), mode) = (self.parent(name)?, Mode::from_raw_mode(mode & 0o3777));
        match rustix::fs::mkdirat(&parent, own, mode) {
            Err(Errno::EXIST) => {}
            made => made.map_err(Into::into).and_then(|()| self.give_away(&parent, own))?,
        }
        Ok(rustix::fs::fchmod(self.reach(name, OFlags::RDONLY | OFlags::DIRECTORY)?, mode)?)
    }

    fn symlink(&mut self, name: &[u8], target: &[u8]) -> io::Result<()> {
        let (parent, own) = self.parent(name)?;
        rustix::fs::symlinkat(target, &parent, own)?;
        self.give_away(&parent, own)
    }

    fn link(&mut self, existing: &[u8], name: &[u8]) -> io::Result<()> {
        let ((from, old), (to, new)) = (self.parent(existing)?, self.parent(name)?);
        Ok(rustix::fs::linkat(from, old, to, new, AtFlags::empty())?)
    }

    fn rename(&mut self, from: &[u8], to: &[u8]) -> io::Result<()> {
        let ((from, old), (to, new)) = (self.parent(from)?, self.parent(to)?);
        Ok(rustix::fs::renameat(from, old, to, new)?)
    }

    fn remove(&mut self, name: &[u8], is_directory: bool) -> io::Result<()> {
        let (parent, own) = self.parent(name)?;
        Ok(rustix::fs::unlinkat(
            parent,
            own,
            if is_directory { AtFlags::REMOVEDIR } else { AtFlags::empty() },
        )?)
    }

    fn path_of(&self, file: &OwnedFd) -> String {
        format!("/proc/self/fd/{}", file.as_raw_fd())
    }

    fn scope(&self, name: &[u8]) -> crate::Scope {
        if name == STAGING { crate::Scope::Local } else { crate::Scope::Shared }
    }
}

struct Server {
    files: Directory,
    line: Line,
    watcher: Watcher,
    requests: UnixStream,
    /// How many requests have come since the last rest, and how many of those had come by the first look after it.
    asked: usize,
    covered: Option<usize>,
    is_last: bool,
    /// The most pressing reason that the host has been told of since then.
    rung: Option<Urge>,
}

/// Serves the host until that has all of the changes. `close` then puts the disk in order. `requests` brings [`SETTLE`] and [`FINISH`].
pub fn serve(
    files: Directory,
    socket: OwnedFd,
    requests: UnixStream,
    close: impl FnOnce() -> io::Result<()>,
) -> io::Result<()> {
    let (line, watcher) = (Line::new(socket)?, Watcher::new());
    let mut server =
        Server { files, line, watcher, requests, asked: 0, covered: None, is_last: false, rung: None };
    server.run()?;
    if close().is_ok() {
        server.line.send(&FromGuest::Left)?;
    }
    server.line.output.flush()?;
    server.requests.write_all(&vec![0; server.asked])
}

impl Server {
    fn run(&mut self) -> io::Result<()> {
        let mut terms = Terms { room: u64::MAX, may_be_cut: false };
        loop {
            if self.covered.is_none() {
                self.await_host()?;
            }
            match self.line.receive()? {
                ToGuest::Doubt(name) => self.watcher.doubt(name),
                ToGuest::Date(name, modified) => {
                    if let Ok((parent, own)) = self.files.parent(&name) {
                        let _ = rustix::fs::utimensat(
                            parent,
                            own,
                            &timestamps(modified),
                            AtFlags::SYMLINK_NOFOLLOW,
                        );
                    }
                }
                ToGuest::Look(extent) => self.look(extent)?,
                ToGuest::Get(name) => {
                    let offer = Offer::open(&self.files, &name).ok().flatten();
                    self.line.send(&FromGuest::Offer(
                        offer.as_ref().map(|offer| (offer.stamp, offer.item.clone())),
                        now(),
                    ))?;
                    offer.map_or(Ok(()), |offer| offer.send_content(&mut self.line))?;
                }
                ToGuest::Put(order) => {
                    let outcome = put(&mut self.files, &order, &mut self.line, &mut terms)?;
                    self.line.send(&FromGuest::Outcome(outcome, now()))?;
                }
                ToGuest::Rest => {
                    let covered = self.covered.take().unwrap_or(0);
                    (self.asked, self.rung) = (self.asked - covered, None);
                    self.requests.write_all(&vec![0; covered])?;
                }
                ToGuest::Leave => return Ok(()),
            }
        }
    }

    fn urge(&self) -> Urge {
        match (self.is_last, self.asked) {
            (true, _) => Urge::Last,
            (_, 1..) => Urge::Waiting,
            _ => Urge::None,
        }
    }

    /// Rings for each new reason to, until the host speaks.
    fn await_host(&mut self) -> io::Result<()> {
        while !self.line.has_input() {
            let reason = (self.asked > 0 || self.rung.is_some() || self.watcher.hear()).then(|| self.urge());
            if let Some(urge) = reason.filter(|_| reason > self.rung) {
                self.line.send(&FromGuest::Bell(urge))?;
                self.line.output.flush()?;
                self.rung = reason;
            }
            let (events, poll) = match self.rung {
                Some(_) => (None, None),
                None => (self.watcher.source(), self.watcher.next_poll()),
            };
            let left = poll.map(|poll| poll.saturating_duration_since(Instant::now()));
            let sources = [Some(self.line.source()), Some(self.requests.as_fd()), events];
            let [spoke, is_asked, _] = cofferdam_sys::wait::readable(sources, left)?;
            if is_asked {
                let mut request = [0];
                self.requests.read_exact(&mut request)?;
                (self.asked, self.is_last) = (self.asked + 1, self.is_last || request == [FINISH]);
            }
            if spoke {
                break;
            }
        }
        Ok(())
    }

    fn look(&mut self, extent: Extent) -> io::Result<()> {
        let (urge, mut newest) = (self.urge(), 0);
        if self.covered.is_none() && urge != Urge::None {
            self.watcher.poll_now();
        }
        self.covered.get_or_insert(self.asked);
        let (Self { watcher, files, line, .. }, start) = (self, now());
        match extent {
            Extent::News => {}
            Extent::Everything => watcher.doubt_everything(),
            Extent::Watch => watcher.walk(files, Name::new(), None)?,
        }
        let latest = start + SECOND;
        watcher.look(files, &mut |seen| {
            if let Seen::At(_, Some(stamp)) = &seen
                && stamp.changed <= latest
            {
                newest = newest.max(stamp.changed);
            }
            line.send(&FromGuest::Seen(seen))
        })?;
        line.send(&FromGuest::Looked { urge, now: now(), newest })
    }
}
