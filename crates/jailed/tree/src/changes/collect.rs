//! Compares a tree with what it was, in the guest. The workload may still be writing to it.

use std::collections::{BTreeSet, HashSet};
use std::fs::{File, Metadata};
use std::io;
use std::io::{Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;
use rustix::io::Errno;

use super::{Operation, Record};
use cofferdam_workspace::tree::{Tree, is_gone, link_target, open_exactly};

pub struct Writer<W> {
    out: W,
    /// How many more bytes may be sent that take no room on the guest's disk.
    spare_bytes: u64,
    /// The files with several names that have been sent, by device and inode.
    linked: HashSet<(u64, u64)>,
}

/// What stood at a path. Holding it open keeps it the same thing, whatever happens to the path.
struct Found {
    handle: File,
    metadata: Metadata,
}

impl Found {
    fn at(path: &Path, flags: OFlags) -> io::Result<Option<Self>> {
        let handle = match open_exactly(path, flags | OFlags::NOFOLLOW) {
            // The second is a socket that took a file's place.
            Err(errno) if is_gone(errno) || errno == Errno::NXIO => return Ok(None),
            opened => File::from(opened?),
        };
        Ok(Some(Self { metadata: handle.metadata()?, handle }))
    }

    /// Pipes, sockets and devices cannot be copied back.
    fn is_special(&self) -> bool {
        !(self.metadata.is_file() || self.metadata.is_dir() || self.metadata.is_symlink())
    }
}

/// Resolves the links above `path`, which are the caller's own.
fn settled(path: &Path) -> PathBuf {
    let resolved = || Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?));
    resolved().unwrap_or_else(|| path.into())
}

impl<W: Write> Writer<W> {
    pub fn new(out: W) -> Self {
        Self { out, spare_bytes: u64::MAX, linked: HashSet::new() }
    }

    /// Bounds what holes and hard links add to the stream. The host refuses a stream that is too long whole.
    #[must_use]
    pub fn with_spare_bytes(self, spare_bytes: u64) -> Self {
        Self { spare_bytes, ..self }
    }

    /// Writes what turns `old` into `new`, as changes to `path`. `layer` is where an overlay keeps all that
    /// was touched, which spares reading the rest.
    pub fn compare(&mut self, path: &Path, old: &Path, new: &Path, layer: Option<&Path>) -> io::Result<()> {
        self.step(path, Some(&settled(old)), Some(&settled(new)), layer)
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.record(&Record::End)?;
        self.out.flush()
    }

    fn step(
        &mut self,
        path: &Path,
        old: Option<&Path>,
        new: Option<&Path>,
        layer: Option<&Path>,
    ) -> io::Result<()> {
        let look = |path: Option<&Path>| path.map_or(Ok(None), |path| Found::at(path, OFlags::PATH));
        let (before, after) = (look(old)?, look(new)?);
        let [was_directory, is_directory] =
            [&before, &after].map(|found| found.as_ref().is_some_and(|found| found.metadata.is_dir()));
        let stamp = |found: &Option<Found>| {
            found.as_ref().map(|Found { metadata: file, .. }| (file.ino(), file.ctime(), file.ctime_nsec()))
        };
        if stamp(&before) == stamp(&after) && (!is_directory || layer.is_some_and(|layer| !layer.exists())) {
            return Ok(());
        }
        // Only the metadata is kept, or a deep tree would use up the descriptors.
        let before = before.filter(|found| !found.is_special()).map(|found| found.metadata);
        if was_directory && !is_directory {
            self.children(path, old, None, None)?;
        }
        if before.is_some() && (after.as_ref().is_none_or(Found::is_special) || was_directory != is_directory)
        {
            self.change(path, Operation::Remove)?;
        }
        let Some((after, new)) = after.zip(new) else { return Ok(()) };
        let mode = after.metadata.mode();
        if is_directory {
            drop(after);
            if before.is_none_or(|before| before.mode() != mode) {
                self.change(path, Operation::Directory { mode })?;
            }
            self.children(path, old.filter(|_| was_directory), Some(new), layer)
        } else if after.is_special() {
            self.change(path, Operation::Special)
        } else if after.metadata.is_symlink() {
            self.change(path, Operation::Symlink(link_target(&after.handle)?))
        } else {
            self.file(path, new)
        }
    }

    /// A file that has just gone is left for the next comparison, and one that shrinks is padded with zeros.
    fn file(&mut self, path: &Path, new: &Path) -> io::Result<()> {
        let found = Found::at(new, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY)?;
        let Some(Found { handle, metadata }) = found.filter(|found| found.metadata.is_file()) else {
            return Ok(());
        };
        let is_repeat = metadata.nlink() > 1 && !self.linked.insert((metadata.dev(), metadata.ino()));
        let stored = if is_repeat { 0 } else { metadata.blocks() * 512 };
        match self.spare_bytes.checked_sub(metadata.len().saturating_sub(stored)) {
            Some(left) => self.spare_bytes = left,
            None => return self.change(path, Operation::TooLarge),
        }
        let modified = (metadata.mtime(), metadata.mtime_nsec().try_into().unwrap_or(0));
        self.change(path, Operation::File { mode: metadata.mode(), modified, size: metadata.len() })?;
        io::copy(&mut handle.chain(io::repeat(0)).take(metadata.len()), &mut self.out).map(drop)
    }

    fn children(
        &mut self,
        path: &Path,
        old: Option<&Path>,
        new: Option<&Path>,
        layer: Option<&Path>,
    ) -> io::Result<()> {
        let mut names = BTreeSet::new();
        for directory in old.into_iter().chain(new) {
            match Tree::open(directory).and_then(|tree| Ok(tree.list(Path::new(""))?)) {
                Err(error) if Errno::from_io_error(&error).is_some_and(is_gone) => {}
                listing => names.extend(listing?.entries.into_iter().map(|(name, _)| name)),
            }
        }
        names.iter().try_for_each(|name| {
            let [old, new, layer] = [old, new, layer].map(|parent| parent.map(|parent| parent.join(name)));
            self.step(&path.join(name), old.as_deref(), new.as_deref(), layer.as_deref())
        })
    }

    /// Writes one record. That of a file must be followed by its content.
    pub fn change(&mut self, path: &Path, operation: Operation) -> io::Result<()> {
        self.record(&Record::Change(path.into(), operation))
    }

    fn record(&mut self, record: &Record) -> io::Result<()> {
        crate::framing::write(&mut self.out, record)
    }
}
