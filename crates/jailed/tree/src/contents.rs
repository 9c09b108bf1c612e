//! Where the bytes of a sandbox's files are read from. Each read is checked against the digest that was shown.
//!
//! A running sandbox can change a file after a diff, so its files are copied to blobs, named by their digests.
//! One that has stopped cannot, and a full disk has no room, so then they are read where they are.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::{fs, io};

use cofferdam_workspace::tree::Tree;
use rustix::fs::{FallocateFlags, StatVfs};
use rustix::io::Errno;

use crate::text::cannot;
use crate::version::{Content, open_file};

/// Copies leave this much of their disk to the sandboxes and their logs.
const SPARE_BYTES: u64 = 64 << 20;

fn room(disk: rustix::io::Result<StatVfs>) -> Option<u64> {
    disk.ok().map(|disk| disk.f_bavail.saturating_mul(disk.f_frsize))
}

/// Whether a copy of `size` bytes leaves enough of the disk to others.
pub fn has_room(disk: rustix::io::Result<StatVfs>, size: u64) -> bool {
    room(disk).is_some_and(|room| room > size.saturating_add(SPARE_BYTES))
}

/// Where content lies that has no blob.
pub enum Location {
    /// In one of the packs, from this offset on.
    Packed(usize, u64),
    /// In the layer, at another path than its own.
    Moved(PathBuf),
}

pub struct Contents {
    blobs: PathBuf,
    pub layer: Option<Tree>,
    /// A stored stream, a journal's files, or the spool for what a live stream has no room for among the blobs.
    pub packs: Vec<File>,
    /// By digest.
    pub locations: HashMap<String, Location>,
}

impl Contents {
    pub fn new(blobs: PathBuf) -> Self {
        Self { blobs, layer: None, packs: Vec::new(), locations: HashMap::new() }
    }

    /// A file for [`Self::add`], if the disk has room.
    pub fn reserve(&self, size: u64) -> Option<File> {
        has_room(rustix::fs::statvfs(&self.blobs), size).then_some(())?;
        let file = File::create(self.blobs.join("incoming")).ok()?;
        let reserved = rustix::fs::fallocate(&file, FallocateFlags::KEEP_SIZE, 0, size);
        (!matches!(reserved, Err(Errno::NOSPC | Errno::DQUOT))).then_some(file)
    }

    pub fn add(&self, from: impl Read, mut reserved: File) -> io::Result<Content> {
        let content = Content::copy(from, &mut reserved)?;
        let blob = self.blobs.join(&content.digest);
        // A copy that is there may be on the disk already, which this one is not.
        if File::open(&blob).and_then(|blob| content.copy_checked(blob, &mut io::sink())).is_err() {
            fs::rename(self.blobs.join("incoming"), blob)?;
        }
        Ok(content)
    }

    /// Keeps what cannot be read again in the first pack, which is a nameless temporary file. With none, it is only digested.
    pub fn spool(&mut self, from: impl Read, size: u64) -> io::Result<Content> {
        let Some(pack) = self.packs.first_mut() else { return Content::of(from) };
        // That file is often in memory, and a file's holes cost its sandbox nothing.
        if room(rustix::fs::fstatvfs(&pack)).is_some_and(|room| size > room / 2) {
            return Err(io::Error::other(
                "neither the state directory nor TMPDIR has room for it; set TMPDIR to a larger disk, or name other paths",
            ));
        }

        let offset = pack.seek(SeekFrom::End(0))?;
        let content = Content::copy(from, pack)?;
        self.locations.insert(content.digest.clone(), Location::Packed(0, offset));
        Ok(content)
    }

    pub fn has_blob(&self, content: &Content) -> bool {
        self.blobs.join(&content.digest).exists()
    }

    /// Fails in the end unless the bytes were the `content`, which the sandbox had at `path`.
    pub fn copy(&self, path: &Path, content: &Content, to: &mut dyn Write) -> io::Result<()> {
        let path = match self.locations.get(&content.digest) {
            Some(Location::Packed(pack, offset)) => {
                let mut pack = self.packs.get(*pack).ok_or(io::ErrorKind::NotFound)?;
                pack.seek(SeekFrom::Start(*offset))?;
                return content.copy_checked(pack.take(content.size), to);
            }
            Some(Location::Moved(path)) => path,
            None => match File::open(self.blobs.join(&content.digest)) {
                Ok(blob) => return content.copy_checked(blob, to),
                Err(_) => path,
            },
        };
        match self.layer.as_ref().and_then(|layer| open_file(layer, path).ok()) {
            Some((file, _)) => content.copy_checked(file, to),
            None => content.copy_checked(io::empty(), to),
        }
    }

    pub fn sync<'a>(&self, contents: impl Iterator<Item = &'a Content>) -> io::Result<()> {
        let paths: Vec<_> =
            contents.map(|content| self.blobs.join(&content.digest)).chain([self.blobs.clone()]).collect();
        crate::durable::sync(&paths, |path| File::open(path).ok().map(Into::into))
            .map_err(cannot("write", &self.blobs))
    }

    /// Removes all other blobs. What stays by mistake goes the next time.
    pub fn retain<'a>(&self, contents: impl Iterator<Item = &'a Content>) {
        let wanted: HashSet<_> = contents.map(|content| OsStr::new(&content.digest)).collect();
        for entry in fs::read_dir(&self.blobs).into_iter().flatten().flatten() {
            if !wanted.contains(&*entry.file_name()) {
                let _ = fs::remove_file(entry.path());
            }
        }
    }
}
