//! Walking a tree by directory descriptor, in a fixed order, without following links.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags, Stat, fstat, openat, readlinkat, statat};

use crate::{invalid, shown};

/// How deep directories may nest. It bounds every recursion, and the descriptors that one holds.
pub const MAX_DEPTH: usize = 128;

pub fn open_directory(parent: impl AsFd, name: impl rustix::path::Arg) -> rustix::io::Result<OwnedFd> {
    openat(
        parent,
        name,
        OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC,
        Mode::empty(),
    )
}

pub fn names(directory: impl AsFd) -> io::Result<Vec<Vec<u8>>> {
    let names = Dir::read_from(directory)?.map(|entry| Ok(entry?.file_name().to_bytes().to_vec()));
    let mut names = names.collect::<io::Result<Vec<_>>>()?;
    names.retain(|name| name != b"." && name != b"..");
    names.sort();
    Ok(names)
}

pub enum Found<'a> {
    Directory,
    File(File),
    Symlink(&'a [u8]),
    /// Another name of what was found earlier at this path.
    HardLink(&'a [u8]),
    /// A device, FIFO or socket.
    Special,
}

/// Visits `top` as ".", and then all beneath it, parents first. It does not enter other filesystems.
pub fn walk(
    top: BorrowedFd<'_>,
    visit: impl FnMut(&[u8], &Stat, Found<'_>) -> io::Result<()>,
) -> io::Result<()> {
    let mut walk = Walk { visit, device: fstat(top)?.st_dev, linked: HashMap::new(), path: b".".to_vec() };
    let result = walk.entry(top, b".", 0);
    result.map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", shown(&walk.path))))
}

struct Walk<V> {
    visit: V,
    device: u64,
    linked: HashMap<(u64, u64), Vec<u8>>,
    /// After a failure, where it happened.
    path: Vec<u8>,
}

impl<V: FnMut(&[u8], &Stat, Found<'_>) -> io::Result<()>> Walk<V> {
    fn entry(&mut self, parent: BorrowedFd<'_>, name: &[u8], depth: usize) -> io::Result<()> {
        let stat = statat(parent, name, AtFlags::SYMLINK_NOFOLLOW)?;
        let kind = FileType::from_raw_mode(stat.st_mode);
        if (kind.is_file() || kind.is_symlink()) && stat.st_nlink > 1 {
            if let Some(first) = self.linked.get(&(stat.st_dev, stat.st_ino)) {
                return (self.visit)(&self.path, &stat, Found::HardLink(first));
            }
            self.linked.insert((stat.st_dev, stat.st_ino), self.path.clone());
        }
        match kind {
            FileType::Directory => {
                (self.visit)(&self.path, &stat, Found::Directory)?;
                if stat.st_dev == self.device {
                    self.children(open_directory(parent, name)?, depth)
                } else {
                    Ok(())
                }
            }
            FileType::RegularFile => {
                // If a FIFO has taken its place meanwhile, the open must not wait.
                let how =
                    OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
                (self.visit)(&self.path, &stat, Found::File(openat(parent, name, how, Mode::empty())?.into()))
            }
            FileType::Symlink => (self.visit)(
                &self.path,
                &stat,
                Found::Symlink(readlinkat(parent, name, Vec::new())?.as_bytes()),
            ),
            _ => (self.visit)(&self.path, &stat, Found::Special),
        }
    }

    fn children(&mut self, directory: OwnedFd, depth: usize) -> io::Result<()> {
        if depth > MAX_DEPTH {
            return Err(too_deep());
        }
        let length = self.path.len();
        for name in names(&directory)? {
            self.path.push(b'/');
            self.path.extend(&name);
            self.entry(directory.as_fd(), &name, depth + 1)?;
            self.path.truncate(length);
        }
        Ok(())
    }
}

pub fn too_deep() -> io::Error {
    invalid(format!("directories nest more than {MAX_DEPTH} deep"))
}
