//! Follows a path one name at a time, as if the tree were the root. The kernel is never given a path with a
//! slash in it, and follows no link. `openat2` would do this, but root's jails are refused that call.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::readlinkat;
use rustix::io::Errno;

use crate::walk::{MAX_DEPTH, open_directory, too_deep};

const MAX_LINKS: usize = 40;

/// The names in a path, without the empty ones and ".".
pub(crate) fn components(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    path.split(|byte| *byte == b'/').filter(|name| !matches!(*name, b"" | b"."))
}

/// Opens the directory at `path`. `prepare` is called before each step, and may make what is missing.
pub(crate) fn descend(
    root: BorrowedFd<'_>,
    path: &[u8],
    mut prepare: impl FnMut(BorrowedFd<'_>, &[u8], usize) -> io::Result<()>,
) -> io::Result<(OwnedFd, usize)> {
    let mut ahead: Vec<Vec<u8>> = components(path).rev().map(Vec::from).collect();
    let mut behind: Vec<OwnedFd> = Vec::new();
    let mut links = 0;
    while let Some(name) = ahead.pop() {
        if name == b".." {
            behind.pop();
            continue;
        }
        let here = behind.last().map_or(root, AsFd::as_fd);
        prepare(here, &name, behind.len())?;
        match open_directory(here, &name[..]) {
            Ok(_) if behind.len() == MAX_DEPTH => return Err(too_deep()),
            Ok(next) => behind.push(next),
            Err(Errno::NOTDIR | Errno::LOOP) => {
                let target = readlinkat(here, &name[..], Vec::new()).map_err(|_| Errno::NOTDIR)?.into_bytes();
                links += 1;
                if links > MAX_LINKS {
                    return Err(Errno::LOOP.into());
                }
                if target.starts_with(b"/") {
                    behind.clear();
                }
                ahead.extend(components(&target).rev().map(Vec::from));
            }
            Err(errno) => return Err(errno.into()),
        }
    }
    let depth = behind.len();
    Ok((behind.pop().map_or_else(|| root.try_clone_to_owned(), Ok)?, depth))
}
