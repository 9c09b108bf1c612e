//! Runs a microVM's end of the mirror, on the disk that has the shares.

use std::fs;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use cofferdam_link::relay::Relay;
use cofferdam_mirror::guest::{Directory, FINISH, SETTLE, serve};
use cofferdam_wire::{Result, Step};
use cofferdam_workspace::tree::Tree;
use rustix::mount::MountFlags;

use crate::{MIRRORED, MirrorSetup, Setup};

pub(crate) const DISK: &str = "/mirror";

/// Where the disk has the share at `path`, if it does.
pub(crate) fn place(setup: &Setup, path: &Path) -> Option<PathBuf> {
    let number = setup.mirror.as_ref()?.shares.iter().position(|share| share == path)?;
    Some(Path::new(DISK).join(MIRRORED).join(number.to_string()))
}

/// Returns once the shares are up to date.
pub(crate) fn start(relay: &mut Relay, setup: &Setup) -> Result<()> {
    let step = "bring the shared paths up to date";
    for (name, value) in [("max_user_watches", "4000000"), ("max_queued_events", "131072")] {
        fs::write(format!("/proc/sys/fs/inotify/{name}"), value).step(step)?;
    }
    let files =
        Directory::new(Tree::open(&Path::new(DISK).join(MIRRORED)).step(step)?, (setup.uid, setup.gid));
    let ((stream, theirs), (requests, asked)) =
        (UnixStream::pair().step(step)?, UnixStream::pair().step(step)?);
    let close = || Ok(rustix::mount::mount_remount(DISK, MountFlags::RDONLY, "")?);
    let work = move || {
        serve(files, theirs.into(), asked, close)
            .inspect_err(|error| eprintln!("the mirror has ended: {error}"))
    };
    std::thread::Builder::new().spawn(work).step(step)?;
    relay.start_mirror(stream.into(), requests, [SETTLE, FINISH]).step(step)
}

/// The disk has room to spare, so that it can be used again. This leaves the workload only what its limit allows.
pub(crate) fn limit(device: &str, MirrorSetup { room, .. }: &MirrorSetup) -> Result<()> {
    let step = "limit the shares' disk";
    let space = rustix::fs::statvfs(DISK).step(step)?;
    let spare = space.f_bfree.saturating_sub(room / space.f_frsize);
    fs::write(format!("/sys/fs/ext4/{device}/reserved_clusters"), spare.to_string()).step(step)
}
