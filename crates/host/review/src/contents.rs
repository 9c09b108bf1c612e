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
use rustix::fs::FallocateFlags;
use rustix::io::Errno;

use crate::text::cannot;
use crate::version::{Content, open_file};

/// Copies leave this much of their disk to the sandboxes and their logs.
const SPARE_BYTES: u64 = 64 << 20;

fn room_in(directory: &Path) -> Option<u64> {
    rustix::fs::statvfs(directory).ok().map(|disk| disk.f_bavail.saturating_mul(disk.f_frsize))
}

pub struct Contents {
    blobs: PathBuf,
    pub layer: Option<Tree>,
    /// A stored stream, or what a live one had no room for among the blobs.
    pub pack: Option<File>,
    /// Where in the pack each digest's content starts.
    pub offsets: HashMap<String, u64>,
}

impl Contents {
    pub fn new(blobs: PathBuf) -> Self {
        Self { blobs, layer: None, pack: None, offsets: HashMap::new() }
    }

    /// A file for [`Self::add`], if the disk has room.
    pub fn reserve(&self, size: u64) -> Option<File> {
        room_in(&self.blobs).filter(|room| *room > size.saturating_add(SPARE_BYTES))?;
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

    /// Keeps what cannot be read again in a nameless temporary file, for as long as this lives.
    pub fn spool(&mut self, from: impl Read, size: u64) -> io::Result<Content> {
        // That directory is often in memory, and a file's holes cost its sandbox nothing.
        if room_in(&std::env::temp_dir()).is_some_and(|room| size > room / 2) {
            return Err(io::Error::other(
                "neither the state directory nor TMPDIR has room for it; set TMPDIR to a larger disk, or name other paths",
            ));
        }
        let pack = match &mut self.pack {
            Some(pack) => pack,
            none => none.insert(tempfile::tempfile()?),
        };
        let offset = pack.seek(SeekFrom::End(0))?;
        let content = Content::copy(from, pack)?;
        self.offsets.insert(content.digest.clone(), offset);
        Ok(content)
    }

    pub fn has_blob(&self, content: &Content) -> bool {
        self.blobs.join(&content.digest).exists()
    }

    /// Fails in the end unless the bytes were the `content`, which the sandbox had at `path`.
    pub fn copy(&self, path: &Path, content: &Content, to: &mut dyn Write) -> io::Result<()> {
        let packed = self.pack.as_ref().zip(self.offsets.get(&content.digest));
        match (packed, File::open(self.blobs.join(&content.digest)), &self.layer) {
            (Some((mut pack, offset)), ..) => {
                pack.seek(SeekFrom::Start(*offset))?;
                content.copy_checked(pack.take(content.size), to)
            }
            (None, Ok(blob), _) => content.copy_checked(blob, to),
            (None, Err(_), layer) => match layer.as_ref().and_then(|layer| open_file(layer, path).ok()) {
                Some((file, _)) => content.copy_checked(file, to),
                None => content.copy_checked(io::empty(), to),
            },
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
