//! Writes trees to a stream.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::io;
use std::io::{BufWriter, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, Dir, FileType, OFlags, SeekFrom, Stat};
use rustix::io::Errno;

use crate::{Attributes, CHUNK_BYTES, CONTENT, Fidelity, Kind, MAGIC, MAX_DEPTH, Record, at, open, split};

/// The unpacker opens such a path in one call.
const MAX_LINKED_PATH_BYTES: usize = 3500;
const MAX_LINKED_BYTES: usize = 128 << 20;

pub struct Packer<W: Write> {
    out: BufWriter<W>,
    fidelity: Fidelity,
    /// Files with several names, and the first.
    linked: HashMap<(u64, u64), PathBuf>,
    linked_bytes: usize,
    buffer: Vec<u8>,
}

impl<W: Write> Packer<W> {
    /// Writes what `fill` adds, and then its outcome, which the reader gets too.
    pub fn write(
        out: W,
        fidelity: Fidelity,
        fill: impl FnOnce(&mut Self) -> io::Result<()>,
    ) -> io::Result<()> {
        let out = BufWriter::with_capacity(2 * CHUNK_BYTES, out);
        let mut packer =
            Self { out, fidelity, linked: HashMap::new(), linked_bytes: 0, buffer: vec![0; CHUNK_BYTES] };
        packer.out.write_all(MAGIC)?;
        let outcome = fill(&mut packer);
        let last = match &outcome {
            Ok(()) => Record::End,
            Err(error) => Record::Failed(error.to_string().chars().take(1000).collect()),
        };
        outcome.and(last.write(&mut packer.out).and_then(|()| packer.out.flush()))
    }

    /// Adds `name` in `parent`, and all beneath it, under the name `label`.
    pub fn add(&mut self, parent: impl AsFd, name: &OsStr, label: &OsStr) -> io::Result<()> {
        let stat = rustix::fs::statat(&parent, name, AtFlags::SYMLINK_NOFOLLOW)?;
        self.entry(parent.as_fd(), name, label.as_ref(), &stat)
    }

    /// Adds an absolute path as `cp -r` would take it.
    pub fn add_path(
        &mut self,
        path: &Path,
        open_directory: impl Fn(&Path) -> io::Result<OwnedFd>,
    ) -> io::Result<()> {
        let (parent, name) = split(path);
        self.add(open_directory(parent)?, name, if name == "." { CONTENT.as_ref() } else { name })
    }

    fn entry(&mut self, parent: BorrowedFd<'_>, name: &OsStr, path: &Path, stat: &Stat) -> io::Result<()> {
        let Some(directory) = self.head(parent, name, path, stat).map_err(at(path))? else { return Ok(()) };
        if path.iter().count() > MAX_DEPTH {
            return Err(io::Error::other(format!("a tree is over {MAX_DEPTH} directories deep")));
        }
        for child in Dir::read_from(&directory)? {
            let child = child?;
            let name = OsStr::from_bytes(child.file_name().to_bytes());
            if name == "." || name == ".." {
                continue;
            }
            match rustix::fs::statat(&directory, name, AtFlags::SYMLINK_NOFOLLOW) {
                Err(Errno::NOENT) => {}
                stat => self.entry(directory.as_fd(), name, &path.join(name), &stat?)?,
            }
        }
        Record::Close.write(&mut self.out)
    }

    /// Writes an entry, and returns it if it is a directory, whose entries are still to come.
    fn head(
        &mut self,
        parent: BorrowedFd<'_>,
        name: &OsStr,
        path: &Path,
        stat: &Stat,
    ) -> io::Result<Option<OwnedFd>> {
        let (is_exact, size) = (self.fidelity == Fidelity::Exact, stat.st_size.unsigned_abs());
        let (kind, opened) = match FileType::from_raw_mode(stat.st_mode) {
            FileType::Directory => (Kind::Directory, Some(open(parent, name, OFlags::DIRECTORY)?)),
            FileType::RegularFile => match self.linked.get(&(stat.st_dev, stat.st_ino)) {
                Some(first) => (Kind::Link(first.into()), None),
                None => {
                    if is_exact && stat.st_nlink > 1 {
                        self.remember(stat, path)?;
                    }
                    (Kind::File { size }, Some(open(parent, name, OFlags::RDONLY)?))
                }
            },
            FileType::Symlink => {
                let target = rustix::fs::readlinkat(parent, name, Vec::new())?;
                (Kind::Symlink(OsString::from_vec(target.into_bytes())), None)
            }
            _ => (Kind::Node, None),
        };
        let attributes = Attributes {
            mode: stat.st_mode,
            uid: stat.st_uid,
            gid: stat.st_gid,
            modified: (stat.st_mtime, stat.st_mtime_nsec.try_into().unwrap_or(0)),
            extended: opened
                .as_ref()
                .filter(|_| is_exact)
                .map(|file| self.extended(file))
                .transpose()?
                .unwrap_or_default(),
        };
        let is_file = matches!(kind, Kind::File { .. });
        Record::Entry(path.file_name().unwrap_or_default().into(), kind, attributes).write(&mut self.out)?;
        match opened {
            Some(file) if is_file => self.content(&file, size).map(|()| None),
            directory => Ok(directory),
        }
    }

    fn remember(&mut self, stat: &Stat, path: &Path) -> io::Result<()> {
        self.linked_bytes += path.as_os_str().len() + 64;
        if path.as_os_str().len() > MAX_LINKED_PATH_BYTES || self.linked_bytes > MAX_LINKED_BYTES {
            return Err(io::Error::other("the files with hard links are too many, or lie too deep"));
        }
        self.linked.insert((stat.st_dev, stat.st_ino), path.into());
        Ok(())
    }

    fn extended(&mut self, file: &OwnedFd) -> io::Result<Vec<(Vec<u8>, Vec<u8>)>> {
        let length = match rustix::fs::flistxattr(file, &mut self.buffer[..]) {
            Err(Errno::NOTSUP) => 0,
            length => length?,
        };
        let names = self.buffer[..length].to_vec();
        // These tie a layer to the very inodes that it was made with.
        let is_tie = |name: &[u8]| name == b"user.overlay.origin" || name == b"user.overlay.uuid";
        let wanted =
            names.split(|byte| *byte == 0).filter(|name| name.starts_with(b"user.") && !is_tie(name));
        let read = |name: &[u8]| {
            let length = rustix::fs::fgetxattr(file, name, &mut self.buffer[..])?;
            Ok((name.into(), self.buffer[..length].into()))
        };
        wanted.map(read).collect()
    }

    fn content(&mut self, file: &OwnedFd, size: u64) -> io::Result<()> {
        let mut offset = 0;
        while offset < size {
            offset = match rustix::fs::seek(file, SeekFrom::Data(offset)) {
                Err(Errno::NXIO) => break,
                found => found.unwrap_or(offset),
            };
            let wanted = size.saturating_sub(offset).try_into().unwrap_or(CHUNK_BYTES).min(CHUNK_BYTES);
            let count @ 1.. = rustix::io::pread(file, &mut self.buffer[..wanted], offset)? else { break };
            Record::Data { offset, length: count.try_into().map_err(io::Error::other)? }
                .write(&mut self.out)?;
            self.out.write_all(&self.buffer[..count])?;
            offset += count as u64;
        }
        Record::Close.write(&mut self.out)
    }
}
