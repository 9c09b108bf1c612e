//! Makes trees from a stream, in or over what is there.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::io::{BufReader, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};

use rustix::fs::{AtFlags, FileType, Gid, Mode, OFlags, ResolveFlags, Timespec, Timestamps, Uid, XattrFlags};
use rustix::io::Errno;

use crate::{
    Attributes, CHUNK_BYTES, CONTENT, Fidelity, Kind, MAX_DEPTH, Record, at, fill, malformed, open,
    read_magic, split,
};

const MAX_SKIPPED: usize = 100;
/// What an entry counts for against the limit, besides its content.
const ENTRY_BYTES: u64 = 4096;

/// The directory and the name that an archive's top-level entry is to have.
pub type Place = (OwnedFd, OsString);

/// Where `cp -r` would put what has this label, given the absolute `path`.
pub fn destination(
    path: &Path,
    label: &OsStr,
    open_directory: impl Fn(&Path) -> io::Result<OwnedFd>,
) -> io::Result<Place> {
    match open_directory(path) {
        Ok(directory) => Ok((directory, if label == CONTENT { ".".into() } else { label.into() })),
        Err(error) if path.as_os_str().as_encoded_bytes().ends_with(b"/") => Err(error),
        Err(_) => Ok((open_directory(split(path).0)?, split(path).1.into())),
    }
}

pub struct Unpacker<R> {
    input: BufReader<R>,
    fidelity: Fidelity,
    room: u64,
    keeps_links_within: bool,
    /// By label.
    places: Vec<(OsString, Place)>,
    skipped: Vec<PathBuf>,
    /// Whether this has made the directory that it is filling.
    is_in_new_directory: bool,
}

impl<R: Read> Unpacker<R> {
    pub fn new(input: R, fidelity: Fidelity, max_bytes: u64) -> Self {
        let input = BufReader::with_capacity(2 * CHUNK_BYTES, input);
        Self {
            input,
            fidelity,
            room: max_bytes,
            keeps_links_within: false,
            places: Vec::new(),
            skipped: Vec::new(),
            is_in_new_directory: false,
        }
    }

    /// Skips the symbolic links that could lead out of what is unpacked.
    #[must_use]
    pub fn keeping_links_within(self) -> Self {
        Self { keeps_links_within: true, ..self }
    }

    /// `place` is given each top-level label. Returns the first of the entries that were skipped.
    pub fn run(mut self, mut place: impl FnMut(&OsStr) -> io::Result<Place>) -> io::Result<Vec<PathBuf>> {
        read_magic(&mut self.input)?;
        loop {
            match Record::read(&mut self.input)? {
                Record::End => return Ok(self.skipped),
                Record::Entry(label, kind, attributes) if is_name(&label) => {
                    let (parent, name) = place(&label)?;
                    self.places.push((label.clone(), (parent.try_clone()?, name.clone())));
                    self.entry(parent.as_fd(), &name, label.as_ref(), &kind, &attributes)?;
                }
                _ => return Err(malformed()),
            }
        }
    }

    fn spend(&mut self, bytes: u64) -> io::Result<()> {
        self.room =
            self.room.checked_sub(bytes).ok_or_else(|| io::Error::other("it is over the disk limit"))?;
        Ok(())
    }

    fn entry(
        &mut self,
        parent: BorrowedFd<'_>,
        name: &OsStr,
        path: &Path,
        kind: &Kind,
        attributes: &Attributes,
    ) -> io::Result<()> {
        self.spend(ENTRY_BYTES)?;
        let (is_exact, depth) = (self.fidelity == Fidelity::Exact, path.iter().count());
        match kind {
            Kind::Directory if depth <= MAX_DEPTH => {
                let is_new = match rustix::fs::mkdirat(parent, name, Mode::RWXU) {
                    Err(Errno::EXIST) => false,
                    made => made.map(|()| true).map_err(|errno| at(path)(errno.into()))?,
                };
                let directory = open(parent, name, OFlags::DIRECTORY).map_err(at(path))?;
                let outer = std::mem::replace(&mut self.is_in_new_directory, is_new);
                let filled = self.entries(&directory, path);
                self.is_in_new_directory = outer;
                // Also after an error, since a salvage keeps what came before it.
                if is_new || is_exact {
                    filled.and(self.finish(&directory, attributes).map_err(at(path)))
                } else {
                    filled
                }
            }
            Kind::Directory => Err(malformed()),
            Kind::Symlink(target) if !self.keeps_links_within || stays_within(target.as_ref(), depth - 1) => {
                let make = |name: &OsStr| {
                    rustix::fs::symlinkat(target, parent, name)?;
                    self.finish_node(parent, name, attributes)
                };
                replace(parent, name, make).map_err(at(path))
            }
            // Nothing can be there, and nobody uses an exact copy until all of it is made.
            Kind::File { size } if is_exact && self.is_in_new_directory => {
                let remove = |_: &io::Error| _ = rustix::fs::unlinkat(parent, name, AtFlags::empty());
                self.file(parent, name, *size, attributes).inspect_err(remove).map_err(at(path))
            }
            Kind::File { size } => {
                replace(parent, name, |name| self.file(parent, name, *size, attributes)).map_err(at(path))
            }
            Kind::Link(first) if is_exact => self.link(first.as_ref(), parent, name).map_err(at(path)),
            Kind::Node if is_exact => {
                let (kind, mode) =
                    (FileType::from_raw_mode(attributes.mode), Mode::from_raw_mode(attributes.mode));
                rustix::fs::mknodat(parent, name, kind, mode, 0).map_err(|errno| at(path)(errno.into()))?;
                self.finish_node(parent, name, attributes)
            }
            _ => {
                self.skipped.extend((self.skipped.len() < MAX_SKIPPED).then(|| path.into()));
                Ok(())
            }
        }
    }

    fn entries(&mut self, directory: &OwnedFd, path: &Path) -> io::Result<()> {
        loop {
            match Record::read(&mut self.input)? {
                Record::Close => return Ok(()),
                Record::Entry(name, kind, attributes) if is_name(&name) => {
                    self.entry(directory.as_fd(), &name, &path.join(&name), &kind, &attributes)?;
                }
                _ => return Err(malformed()),
            }
        }
    }

    fn file(
        &mut self,
        parent: BorrowedFd<'_>,
        name: &OsStr,
        size: u64,
        attributes: &Attributes,
    ) -> io::Result<()> {
        let file = File::from(open(parent, name, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)?);
        let (mut buffer, mut end) = (Vec::new(), 0);
        loop {
            match Record::read(&mut self.input)? {
                Record::Close => break,
                Record::Data { offset, length } if length as usize <= CHUNK_BYTES && offset < size => {
                    self.spend(u64::from(length).max(ENTRY_BYTES))?;
                    buffer.resize(length as usize, 0);
                    fill(&mut self.input, &mut buffer)?;
                    file.write_all_at(&buffer, offset)?;
                    end = if length > 0 { end.max(offset + u64::from(length)) } else { end };
                }
                _ => return Err(malformed()),
            }
        }
        if end != size {
            file.set_len(size)?;
        }
        self.finish(&file.into(), attributes)
    }

    fn link(&self, first: &Path, parent: BorrowedFd<'_>, name: &OsStr) -> io::Result<()> {
        let found =
            self.places.iter().find_map(|(label, place)| Some((first.strip_prefix(label).ok()?, place)));
        let (rest, (top, top_name)) = found.ok_or_else(malformed)?;
        let path = Path::new(top_name).join(rest);
        let (above, old) = path.parent().zip(path.file_name()).ok_or_else(malformed)?;
        let (flags, resolve) =
            (OFlags::PATH | OFlags::CLOEXEC, ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS);
        let above = rustix::fs::openat2(top, Path::new(".").join(above), flags, Mode::empty(), resolve)?;
        Ok(rustix::fs::linkat(above, old, parent, name, AtFlags::empty())?)
    }

    fn finish(&self, file: &OwnedFd, attributes: &Attributes) -> io::Result<()> {
        let mut mode = attributes.mode & 0o777;
        if self.fidelity == Fidelity::Exact {
            for (name, value) in &attributes.extended {
                rustix::fs::fsetxattr(file, name.as_slice(), value, XattrFlags::empty())?;
            }
            let (uid, gid) = attributes.owner();
            rustix::fs::fchown(file, uid, gid)?;
            mode = attributes.mode & 0o7777;
        }
        rustix::fs::fchmod(file, Mode::from_raw_mode(mode))?;
        Ok(rustix::fs::futimens(file, &attributes.times())?)
    }

    fn finish_node(&self, parent: BorrowedFd<'_>, name: &OsStr, attributes: &Attributes) -> io::Result<()> {
        if self.fidelity == Fidelity::Exact {
            let (uid, gid) = attributes.owner();
            rustix::fs::chownat(parent, name, uid, gid, AtFlags::SYMLINK_NOFOLLOW)?;
            rustix::fs::utimensat(parent, name, &attributes.times(), AtFlags::SYMLINK_NOFOLLOW)?;
        }
        Ok(())
    }
}

impl Attributes {
    fn owner(&self) -> (Option<Uid>, Option<Gid>) {
        (
            (self.uid != u32::MAX).then(|| Uid::from_raw(self.uid)),
            (self.gid != u32::MAX).then(|| Gid::from_raw(self.gid)),
        )
    }

    fn times(&self) -> Timestamps {
        let time = Timespec { tv_sec: self.modified.0, tv_nsec: (self.modified.1 % 1_000_000_000).into() };
        Timestamps { last_access: time, last_modification: time }
    }
}

fn is_name(name: &OsStr) -> bool {
    Path::new(name).file_name() == Some(name)
}

/// After a name, which may be a link itself, `..` could lead anywhere.
fn stays_within(target: &Path, depth: usize) -> bool {
    let ups = target
        .components()
        .filter(|part| *part != Component::CurDir)
        .take_while(|part| *part == Component::ParentDir)
        .count();
    target.is_relative()
        && ups < depth
        && target.components().filter(|part| *part == Component::ParentDir).count() == ups
}

/// Makes the entry beside its place and renames it, so that a failure leaves what was there.
fn replace(
    parent: BorrowedFd<'_>,
    name: &OsStr,
    make: impl FnOnce(&OsStr) -> io::Result<()>,
) -> io::Result<()> {
    let mut random = [0; 8];
    rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty())?;
    let temporary = OsString::from(format!(".cofferdam-{:x}", u64::from_le_bytes(random)));
    let made = make(&temporary).and_then(|()| Ok(rustix::fs::renameat(parent, &temporary, parent, name)?));
    made.inspect_err(|_| {
        let _ = rustix::fs::unlinkat(parent, &temporary, AtFlags::empty());
    })
}
