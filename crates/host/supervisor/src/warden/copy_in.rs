//! `cp` into a gated share on the container tier. The gate cannot read init's calls, so the warden writes the caller's
//! files itself, as the caller could.

use std::ffi::OsStr;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::{Component, Path, PathBuf};

use cofferdam_archive::{Fidelity, Packer, Unpacker, destination};
use cofferdam_wire::{Result, Step};
use rustix::fs::{CWD, Gid, Mode, OFlags, ResolveFlags, Uid};

use crate::launch::Launch;

/// The gated share that `path` lies in.
pub(super) fn share_of(launch: &Launch, path: &Path) -> Option<PathBuf> {
    let (view, is_plain) =
        (&launch.blueprint.view, path.components().all(|part| part != Component::ParentDir));
    let is_ours = is_plain
        && !launch.blueprint.tier.has_own_kernel
        && !launch.guards.has_layers()
        && view.is_writable(path)
        && !view.hides(path);
    launch.guards.gated().map(|held| held.top.clone()).find(|top| is_ours && path.starts_with(top))
}

/// The sandbox may have planted any link.
fn open_directory(path: &Path) -> io::Result<OwnedFd> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    Ok(rustix::fs::openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?)
}

/// Returns the client's end of the stream.
pub(super) fn start(share: &Path, path: PathBuf) -> Result<OwnedFd> {
    let step = "copy into the sandbox";
    let ((ours, theirs), owner) = (UnixStream::pair().step(step)?, rustix::fs::stat(share).step(step)?);
    let unpack = move |stream: &UnixStream| {
        // What root copies in belongs to the share's owner, as what its sandbox makes does. Only this thread changes.
        if rustix::process::geteuid().is_root() {
            let (uid, gid) = (Uid::from_raw(owner.st_uid), Gid::from_raw(owner.st_gid));
            rustix::thread::set_thread_res_gid(Gid::ROOT, gid, Gid::ROOT)?;
            rustix::thread::set_thread_res_uid(Uid::ROOT, uid, Uid::ROOT)?;
        }
        let place = |label: &OsStr| destination(&path, label, open_directory);
        Unpacker::new(stream, Fidelity::Content, u64::MAX).run(place).map(drop)
    };
    let work = move || Packer::write(&ours, Fidelity::Content, |_| unpack(&ours));
    std::thread::Builder::new().spawn(work).step(step).map(|_| theirs.into())
}
