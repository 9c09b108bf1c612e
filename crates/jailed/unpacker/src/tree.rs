//! Applies the entries of layers to a directory.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::File;
use std::io;
use std::io::{ErrorKind, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use cofferdam_wire::Owner;
use rustix::fs::{
    AtFlags, FileType, Mode, OFlags, Stat, Timespec, Timestamps, fchmod, fstat, futimens, linkat, mkdirat,
    openat, statat, symlinkat, unlinkat, utimensat,
};
use rustix::io::Errno;

use crate::archive::{Entry, Kind};
use crate::cursor::{components, descend};
use crate::walk::{MAX_DEPTH, names, open_directory, too_deep, walk};
use crate::{invalid, shown};

const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";
/// All but setuid and setgid.
const KEPT_BITS: u32 = 0o1777;
/// How long a chain of hard links may be, when each comes before its target.
const LINK_ROUNDS: usize = 8;

/// A path's directory and last name. The name is empty for the root.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Place {
    parent: Vec<u8>,
    name: Vec<u8>,
}

impl Place {
    fn new(path: &[u8]) -> io::Result<Self> {
        let mut names: Vec<_> = components(path).collect();
        if names.contains(&&b".."[..]) {
            return Err(invalid("a path holds `..`"));
        }
        let name = names.pop().unwrap_or_default().into();
        Ok(Self { parent: names.join(&b'/'), name })
    }
}

pub(crate) struct Tree {
    root: OwnedFd,
    ledger: Ledger,
    /// This layer's hard links whose targets have not come yet.
    waiting: BTreeMap<Place, Place>,
    /// This layer's devices and FIFOs. A hard link to one is dropped with it.
    dropped: HashSet<Place>,
}

struct Ledger {
    files_left: u64,
    /// The names that this layer has, by their directory's inode. Whiteouts hide only those of lower layers.
    fresh: HashSet<(u64, Vec<u8>)>,
    /// Each directory's time, by inode. It is set last, since every change within would undo it.
    times: HashMap<u64, Timespec>,
    /// What the layers say of each file, by inode and with no path.
    owners: HashMap<u64, Owner>,
}

impl Tree {
    pub fn new(root: OwnedFd, files: u64) -> io::Result<Self> {
        fchmod(&root, Mode::from_raw_mode(0o755))?;
        let ledger = Ledger {
            files_left: files,
            fresh: HashSet::new(),
            times: HashMap::new(),
            owners: HashMap::new(),
        };
        Ok(Self { root, ledger, waiting: BTreeMap::new(), dropped: HashSet::new() })
    }

    pub(crate) fn add(&mut self, entry: &Entry, content: &mut dyn Read) -> io::Result<()> {
        self.ledger.count()?;
        let place = Place::new(&entry.path)?;
        if place.name.starts_with(WHITEOUT) {
            return self.white_out(&place);
        }
        self.waiting.remove(&place);
        self.dropped.remove(&place);
        let name = place.name.as_slice();
        match &entry.kind {
            Kind::Directory if name.is_empty() => {
                self.ledger.own(&fstat(&self.root)?, entry);
                self.ledger.describe(self.root.as_fd(), entry.mode, entry.modified)
            }
            _ if name.is_empty() => Err(invalid("the root is not a directory")),
            Kind::Directory => {
                let (parent, depth) = self.make_parent(&place)?;
                if !look(parent.as_fd(), name)?.as_ref().is_some_and(is_directory) {
                    remove(parent.as_fd(), name)?;
                    self.ledger.make_directory(parent.as_fd(), name, depth)?;
                }
                let directory = open_directory(&parent, name)?;
                self.ledger.own(&fstat(&directory)?, entry);
                self.ledger.describe(directory.as_fd(), entry.mode, entry.modified)
            }
            Kind::File => {
                let how = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let mut file = File::from(openat(self.vacate(&place)?, name, how, Mode::RUSR)?);
                self.ledger.own(&fstat(&file)?, entry);
                io::copy(content, &mut file)?;
                fchmod(&file, Mode::from_raw_mode(entry.mode & KEPT_BITS) | Mode::RUSR)?;
                Ok(futimens(&file, &stamps(entry.modified))?)
            }
            Kind::Symlink(target) => {
                let parent = self.vacate(&place)?;
                symlinkat(&target[..], &parent, name)?;
                self.ledger.own(&statat(&parent, name, AtFlags::SYMLINK_NOFOLLOW)?, entry);
                Ok(utimensat(&parent, name, &stamps(entry.modified), AtFlags::SYMLINK_NOFOLLOW)?)
            }
            Kind::HardLink(target) => self.link(place, Place::new(target)?),
            Kind::Special => {
                self.vacate(&place)?;
                self.dropped.insert(place);
                Ok(())
            }
        }
    }

    pub fn end_layer(&mut self) -> io::Result<()> {
        for _ in 0..LINK_ROUNDS {
            for (place, target) in std::mem::take(&mut self.waiting) {
                self.link(place, target)?;
            }
        }
        if let Some(Place { parent, name }) = self.waiting.keys().next() {
            return Err(invalid(format!("a hard link has no target, at {}/{}", shown(parent), shown(name))));
        }
        self.ledger.fresh.clear();
        self.dropped.clear();
        Ok(())
    }

    /// `report` gets each file that is not simply root's, with the mode that it has here.
    pub fn finish(self, mut report: impl FnMut(Owner) -> io::Result<()>) -> io::Result<()> {
        // A tree that an ordinary user has packed is all that user's, who stands for root.
        let (owners, inode) = (&self.ledger.owners, fstat(&self.root)?.st_ino);
        let is_one_users = owners.values().all(|owner| owner.uid != 0);
        let top = owners.get(&inode).filter(|_| is_one_users).cloned().unwrap_or_default();
        walk(self.root.as_fd(), |path, stat, _| {
            let Some(mut owner) = self.ledger.owners.get(&stat.st_ino).cloned() else { return Ok(()) };
            owner.uid = if owner.uid == top.uid || stat.st_ino == inode { 0 } else { owner.uid };
            owner.gid = if owner.gid == top.gid || stat.st_ino == inode { 0 } else { owner.gid };
            let is_shared = owner.mode & 0o022 != 0 && !owner.kind().is_symlink();
            if (is_shared || owner != Owner { mode: stat.st_mode, ..Owner::default() }) && path.len() <= 4000
            {
                report(Owner { path: std::os::unix::ffi::OsStringExt::from_vec(path.into()), ..owner })?;
            }
            Ok(())
        })?;
        self.ledger.set_times(self.root.as_fd())
    }

    /// The directory that holds `place`, made if need be, and its depth.
    fn make_parent(&mut self, place: &Place) -> io::Result<(OwnedFd, usize)> {
        let ledger = &mut self.ledger;
        let (parent, depth) = descend(self.root.as_fd(), &place.parent, |here, name, depth| {
            match look(here, name)? {
                Some(stat) if !is_directory(&stat) => return Ok(()),
                Some(_) => {}
                None => {
                    ledger.count()?;
                    ledger.make_directory(here, name, depth)?;
                }
            }
            ledger.mark(here, name)
        })?;
        ledger.mark(parent.as_fd(), &place.name)?;
        Ok((parent, depth))
    }

    fn find_parent(&self, place: &Place) -> io::Result<Option<OwnedFd>> {
        match descend(self.root.as_fd(), &place.parent, |_, _, _| Ok(())) {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(None),
            found => Ok(Some(found?.0)),
        }
    }

    /// Removes what is at `place`, so that nothing is ever written through an old link, and returns its parent.
    fn vacate(&mut self, place: &Place) -> io::Result<OwnedFd> {
        let (parent, _) = self.make_parent(place)?;
        remove(parent.as_fd(), &place.name)?;
        Ok(parent)
    }

    /// A link's own mode and time are ignored: they are its target's.
    fn link(&mut self, place: Place, target: Place) -> io::Result<()> {
        if self.dropped.contains(&target) {
            return self.vacate(&place).map(drop);
        }
        if let Some(from) = self.find_parent(&target)?
            && let Some(original) = look(from.as_fd(), &target.name)?
        {
            let (parent, _) = self.make_parent(&place)?;
            if look(parent.as_fd(), &place.name)?.is_none_or(|old| old.st_ino != original.st_ino) {
                remove(parent.as_fd(), &place.name)?;
                linkat(from, &target.name[..], parent, &place.name[..], AtFlags::empty())?;
            }
        } else {
            self.waiting.insert(place, target);
        }
        Ok(())
    }

    fn white_out(&self, place: &Place) -> io::Result<()> {
        let hidden = &place.name[WHITEOUT.len()..];
        if matches!(hidden, b"" | b"." | b"..") {
            return Err(invalid("a whiteout names no file"));
        }
        match self.find_parent(place)? {
            Some(parent) if place.name == OPAQUE => self.ledger.hide_all(parent.as_fd()),
            Some(parent) => self.ledger.hide(parent.as_fd(), hidden),
            None => Ok(()),
        }
    }
}

impl Ledger {
    fn count(&mut self) -> io::Result<()> {
        let over = || invalid("the image is over the limit on files; raise it with --max-files");
        self.files_left = self.files_left.checked_sub(1).ok_or_else(over)?;
        Ok(())
    }

    fn own(&mut self, made: &Stat, Entry { uid, gid, mode, capability, kind, .. }: &Entry) {
        let mode = if matches!(kind, Kind::Symlink(_)) {
            made.st_mode
        } else {
            made.st_mode & !0o7777 | mode & 0o7777
        };
        let capability = if matches!(kind, Kind::File) { capability.clone() } else { Vec::new() };
        self.owners.insert(made.st_ino, Owner { uid: *uid, gid: *gid, mode, capability, ..Owner::default() });
    }

    fn mark(&mut self, parent: BorrowedFd<'_>, name: &[u8]) -> io::Result<()> {
        self.fresh.insert((fstat(parent)?.st_ino, name.into()));
        Ok(())
    }

    fn make_directory(&mut self, parent: BorrowedFd<'_>, name: &[u8], parent_depth: usize) -> io::Result<()> {
        if parent_depth >= MAX_DEPTH {
            return Err(too_deep());
        }
        mkdirat(parent, name, Mode::RWXU)?;
        let directory = open_directory(parent, name)?;
        // Its inode may have been another file's.
        self.owners.remove(&fstat(&directory)?.st_ino);
        self.describe(directory.as_fd(), 0o755, Timespec::default())
    }

    fn describe(&mut self, directory: BorrowedFd<'_>, mode: u32, modified: Timespec) -> io::Result<()> {
        self.times.insert(fstat(directory)?.st_ino, modified);
        Ok(fchmod(directory, Mode::from_raw_mode(mode & KEPT_BITS) | Mode::RWXU)?)
    }

    /// Removes what lower layers have at and beneath `name`.
    fn hide(&self, parent: BorrowedFd<'_>, name: &[u8]) -> io::Result<()> {
        if !self.fresh.contains(&(fstat(parent)?.st_ino, name.into())) {
            remove(parent, name)
        } else if look(parent, name)?.as_ref().is_some_and(is_directory) {
            self.hide_all(open_directory(parent, name)?.as_fd())
        } else {
            Ok(())
        }
    }

    fn hide_all(&self, directory: BorrowedFd<'_>) -> io::Result<()> {
        names(directory)?.iter().try_for_each(|name| self.hide(directory, name))
    }

    fn set_times(&self, directory: BorrowedFd<'_>) -> io::Result<()> {
        for name in names(directory)? {
            match open_directory(directory, &name[..]) {
                Err(Errno::NOTDIR | Errno::LOOP) => {}
                child => self.set_times(child?.as_fd())?,
            }
        }
        let modified = self.times.get(&fstat(directory)?.st_ino).copied().unwrap_or_default();
        Ok(futimens(directory, &stamps(modified))?)
    }
}

fn look(parent: BorrowedFd<'_>, name: &[u8]) -> io::Result<Option<Stat>> {
    match statat(parent, name, AtFlags::SYMLINK_NOFOLLOW) {
        Err(Errno::NOENT) => Ok(None),
        stat => Ok(Some(stat?)),
    }
}

fn is_directory(stat: &Stat) -> bool {
    FileType::from_raw_mode(stat.st_mode).is_dir()
}

fn remove(parent: BorrowedFd<'_>, name: &[u8]) -> io::Result<()> {
    match unlinkat(parent, name, AtFlags::empty()) {
        Err(Errno::NOENT) => Ok(()),
        Err(Errno::ISDIR) => {
            let directory = open_directory(parent, name)?;
            names(&directory)?.iter().try_for_each(|child| remove(directory.as_fd(), child))?;
            Ok(unlinkat(parent, name, AtFlags::REMOVEDIR)?)
        }
        result => Ok(result?),
    }
}

fn stamps(time: Timespec) -> Timestamps {
    Timestamps { last_access: time, last_modification: time }
}
