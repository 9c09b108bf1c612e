//! Changes one name in a host's directory, through that directory's descriptor.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::{AtFlags, FileType, Gid, Mode, OFlags, RenameFlags, Stat, Uid};

use cofferdam_workspace::tree::{Time, Tree, changed_at};

use crate::text::cannot;

/// A file's identity and its state. Of a directory, only the identity counts.
#[derive(Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Stamp {
    inode: u64,
    file: Option<(Time, Time, i64, u32)>,
    links: u64,
}

impl Stamp {
    pub fn of(stat: &Stat) -> Self {
        // Replacing one name of a file moves the change time of its others.
        #[allow(clippy::useless_conversion, reason = "it is narrower on aarch64")]
        let links = if is_directory(stat) { 1 } else { stat.st_nlink.into() };
        let file = (changed_at(stat), (stat.st_mtime, stat.st_mtime_nsec), stat.st_size, stat.st_mode);
        Self { inode: stat.st_ino, file: (!is_directory(stat)).then_some(file), links }
    }

    pub fn matches(self, now: Self) -> bool {
        let content = |stamp: Self| stamp.file.map(|(_, modified, size, mode)| (modified, size, mode));
        self == now || self.inode == now.inode && self.links > now.links && content(self) == content(now)
    }
}

fn is_directory(stat: &Stat) -> bool {
    FileType::from_raw_mode(stat.st_mode).is_dir()
}

/// What a directory gets of `mode`. The owner keeps every right, or what the directory holds could not follow.
pub fn directory_mode(mode: u32) -> u32 {
    mode & 0o1777 | 0o700
}

/// What a file gets of `mode`.
pub fn file_mode(mode: u32) -> u32 {
    mode & 0o777
}

/// Removes what a `replace` that was cut short has left in these directories, under a name that starts with `temporary`.
pub fn clear_leftovers<'a>(
    host: &Tree,
    directories: impl Iterator<Item = &'a Path>,
    temporary: &str,
) -> io::Result<()> {
    for above in directories.collect::<BTreeSet<_>>() {
        let Ok(listing) = host.list(above) else { continue };
        for (name, _) in &listing.entries {
            if name.as_encoded_bytes().starts_with(temporary.as_bytes()) {
                let leftover = Place { parent: &listing.directory, name, old: None };
                leftover.clear().map_err(cannot("remove", &host.top.join(above).join(name)))?;
            }
        }
    }
    Ok(())
}

/// A name, and what stood there when the caller decided to change it. If something else stands there by now,
/// replacing or removing it fails with `AlreadyExists`.
pub struct Place<'a> {
    pub parent: &'a OwnedFd,
    pub name: &'a OsStr,
    pub old: Option<&'a Stat>,
}

impl Place<'_> {
    /// Makes the directory unless there is one, and sets its mode.
    pub fn set_directory(&self, mode: u32) -> io::Result<()> {
        if self.old.is_none() {
            rustix::fs::mkdirat(self.parent, self.name, Mode::RWXU)?;
            self.give_away(self.name)?;
        }
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let directory = rustix::fs::openat(self.parent, self.name, flags, Mode::empty())?;
        Ok(rustix::fs::fchmod(directory, Mode::from_raw_mode(directory_mode(mode)))?)
    }

    /// Makes a file, which gets its mode once `fill` has written it.
    pub fn create(&self, mode: u32, fill: impl FnOnce(&mut File) -> io::Result<()>) -> io::Result<File> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let mut file = rustix::fs::openat(self.parent, self.name, flags, Mode::RUSR | Mode::WUSR)?.into();
        fill(&mut file)?;
        rustix::fs::fchmod(&file, Mode::from_raw_mode(file_mode(mode)))?;
        Ok(file)
    }

    /// Has `make` fill a place beside this one and renames that, so that this one is never half written and
    /// no other link to it changes. Only a change to or from a directory leaves it empty for a moment.
    pub fn replace(&self, temporary: &OsStr, make: impl FnOnce(&Place) -> io::Result<()>) -> io::Result<()> {
        let beside = Place { parent: self.parent, name: temporary, old: None };
        let write = || {
            make(&beside)?;
            self.give_away(temporary)?;
            let makes_directory = beside.look().as_ref().is_some_and(is_directory);
            let how = match self.old {
                Some(old) if !makes_directory && !is_directory(old) => {
                    self.check().map(|()| RenameFlags::empty())?
                }
                _ => self.remove().map(|()| RenameFlags::NOREPLACE)?,
            };
            Ok(rustix::fs::renameat_with(self.parent, temporary, self.parent, self.name, how)?)
        };
        write().inspect_err(|_| drop(beside.clear()))
    }

    /// A directory must be empty.
    pub fn remove(&self) -> io::Result<()> {
        self.check()?;
        self.old.map_or(Ok(()), |old| self.unlink(old))
    }

    /// Removes whatever a `replace` that was cut short left at this, its temporary name.
    pub fn clear(&self) -> io::Result<()> {
        self.look().map_or(Ok(()), |now| self.unlink(&now))
    }

    fn look(&self) -> Option<Stat> {
        rustix::fs::statat(self.parent, self.name, AtFlags::SYMLINK_NOFOLLOW).ok()
    }

    fn check(&self) -> io::Result<()> {
        match (self.old, self.look()) {
            (None, None) => Ok(()),
            (Some(old), Some(now)) if Stamp::of(old).matches(Stamp::of(&now)) => Ok(()),
            _ => Err(io::Error::new(io::ErrorKind::AlreadyExists, "it changed on the host during the copy")),
        }
    }

    fn unlink(&self, stat: &Stat) -> io::Result<()> {
        let how = if is_directory(stat) { AtFlags::REMOVEDIR } else { AtFlags::empty() };
        Ok(rustix::fs::unlinkat(self.parent, self.name, how)?)
    }

    /// What root makes belongs to the owner of what it replaces, or of its directory.
    fn give_away(&self, name: &OsStr) -> rustix::io::Result<()> {
        if !rustix::process::geteuid().is_root() {
            return Ok(());
        }
        let like = self.old.copied().map_or_else(|| rustix::fs::fstat(self.parent), Ok)?;
        let (uid, gid) = (Uid::from_raw(like.st_uid), Gid::from_raw(like.st_gid));
        rustix::fs::chownat(self.parent, name, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW)
    }
}
