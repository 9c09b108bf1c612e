//! Finds what a call's path leads to, as the kernel would for its caller.
//!
//! Nothing rests on this being right. It only yields a path within a share, and the change is then judged and made by
//! that path, with no link followed.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags, Stat};

use crate::caller::{Caller, path_of};
use crate::calls::At;
use crate::share::Share;

/// How many directories a nested namespace may have put above the sandbox's root.
const MAX_NESTING: usize = 3;

/// What the kernel puts after the path of a file that has lost that name.
const DELETED: &[u8] = b" (deleted)";

/// A share, by its index, and a path relative to it.
pub(crate) struct Place {
    pub share: usize,
    pub path: PathBuf,
}

/// The sandbox's `/proc/self` does not lead to the caller from here, so these names become descriptors.
fn by_descriptor(path: &[u8]) -> Option<(i32, &[u8])> {
    let (start, rest) = ["/proc/self/fd/", "/proc/thread-self/fd/", "/dev/fd/", "/proc/self/cwd"]
        .into_iter()
        .find_map(|start| Some((start, path.strip_prefix(start.as_bytes())?)))?;
    let (number, rest) = rest.split_at(rest.iter().position(|byte| *byte == b'/').unwrap_or(rest.len()));
    let descriptor = match start.ends_with('/') {
        true => str::from_utf8(number).ok()?.parse().ok()?,
        false => number.is_empty().then(|| rustix::fs::CWD.as_raw_fd())?,
    };
    Some((descriptor, rest.strip_prefix(b"/").unwrap_or(rest)))
}

fn open(caller: &Caller<'_>, at: &At, path: &[u8], flags: OFlags) -> io::Result<OwnedFd> {
    let (descriptor, path) = by_descriptor(path).unwrap_or((at.descriptor, path));
    let from = |start: &OwnedFd| {
        rustix::fs::openat2(start, path, flags | OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), at.resolve)
    };
    match path {
        [] => caller.reach(descriptor),
        [b'/', ..] if at.resolve.is_empty() => Ok(from(&caller.process.root)?),
        _ => Ok(from(&caller.reach(descriptor)?)?),
    }
}

/// Opens what is at the path.
pub(crate) fn object(caller: &Caller<'_>, at: &At) -> io::Result<(OwnedFd, Stat)> {
    let file = open(caller, at, &at.path, if at.follows { OFlags::empty() } else { OFlags::NOFOLLOW })?;
    let stat = rustix::fs::fstat(&file)?;
    Ok((file, stat))
}

/// Where the path's last name is, which need not exist. That name is not followed.
pub(crate) fn entry(shares: &[Share], caller: &Caller<'_>, at: &At) -> Option<Place> {
    let (directory, name) = parent(caller, at).ok()?;
    let Place { share, path } = find(shares, caller, &directory)?;
    Some(Place { share, path: path.join(OsStr::from_bytes(name)) })
}

/// Opens the directory that holds the path's last name, and returns that name.
pub(crate) fn parent<'a>(caller: &Caller<'_>, at: &'a At) -> io::Result<(OwnedFd, &'a [u8])> {
    let (above, name) = split(&at.path);
    if [&b""[..], b".", b".."].contains(&name) {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    Ok((open(caller, at, above, OFlags::DIRECTORY)?, name))
}

/// Whether the path leads into a share, and there to a name that does not exist.
pub(crate) fn is_missing(shares: &[Share], caller: &Caller<'_>, at: &At) -> bool {
    let mut path = at.path.as_slice();
    while !path.is_empty() {
        // A link may lead where only the caller can follow, and a last slash would have it followed.
        let (above, name) = split(path);
        let found = open(caller, at, &path[..above.len() + name.len()], OFlags::NOFOLLOW);
        if name.is_empty() || !found.is_err_and(|error| error.kind() == io::ErrorKind::NotFound) {
            return false;
        }
        path = above;
        if let Ok(directory) = open(caller, at, path, OFlags::DIRECTORY) {
            return find(shares, caller, directory).is_some();
        }
    }
    false
}

/// The directory, with its last slash, and the last name.
pub(crate) fn split(path: &[u8]) -> (&[u8], &[u8]) {
    let path = &path[..path.iter().rposition(|byte| *byte != b'/').map_or(0, |last| last + 1)];
    path.split_at(path.iter().rposition(|byte| *byte == b'/').map_or(0, |slash| slash + 1))
}

/// Where an open file is, if it is in a share and has not been removed.
pub(crate) fn find(shares: &[Share], caller: &Caller<'_>, file: impl AsFd) -> Option<Place> {
    let link = rustix::fs::readlink(path_of(&file), Vec::new()).ok()?;
    let was_unshared = || {
        rustix::fs::fstat(&file)
            .is_ok_and(|stat| shares.iter().any(|share| share.unshared.contains(&(stat.st_dev, stat.st_ino))))
    };
    let former = link.as_bytes().strip_suffix(DELETED).filter(|_| was_unshared());
    let path = Path::new(OsStr::from_bytes(former.unwrap_or(link.as_bytes())));
    let within = |path: &Path, top: fn(&Share) -> &Path| {
        let places = shares
            .iter()
            .enumerate()
            .filter_map(|(share, its)| Some(Place { share, path: path.strip_prefix(top(its)).ok()?.into() }));
        places.min_by_key(|place| place.path.as_os_str().len())
    };
    let is_same = |place: &Place| {
        if former.is_some() {
            return shares[place.share].view.stat(&place.path).is_ok();
        }
        rustix::fs::fstat(&file).is_ok_and(|stat| shares[place.share].has(&place.path, &stat))
    };
    if !caller.process.nests {
        return within(path, |share| &share.path)
            .filter(|place| !link.as_bytes().ends_with(DELETED) || is_same(place));
    }
    let beneath = |depth| Path::new("/").join(path.iter().skip(1 + depth).collect::<PathBuf>());
    (0..=MAX_NESTING).find_map(|depth| within(&beneath(depth), |share| &share.plan.source).filter(is_same))
}
