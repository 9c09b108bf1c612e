//! Copies files in and out, with no more rights than the workload has.

use std::ffi::OsStr;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;

use cofferdam_archive::{Fidelity, Packer, Unpacker, destination};
use cofferdam_wire::job::Transfer;
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};

/// Returns the host's end. If no thread can be had, that only reads as closed.
pub(crate) fn start(transfer: Transfer) -> io::Result<UnixStream> {
    let (ours, theirs) = UnixStream::pair()?;
    let _ = std::thread::Builder::new().spawn(move || {
        Packer::write(&ours, Fidelity::Content, |packer| match &transfer {
            Transfer::Pack(path) => packer.add_path(path.as_ref(), open_directory),
            Transfer::Unpack(path) => {
                let place = |label: &OsStr| destination(path.as_ref(), label, open_directory);
                Unpacker::new(&ours, Fidelity::Content, u64::MAX).run(place).map(drop)
            }
            Transfer::Changes => Err(io::ErrorKind::Unsupported.into()),
        })
    });
    Ok(theirs)
}

/// The links in /proc would lead to init's own descriptors. gVisor has no `openat2`, and no such link that helps.
fn open_directory(path: &Path) -> io::Result<OwnedFd> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    match rustix::fs::openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_MAGICLINKS) {
        Err(rustix::io::Errno::NOSYS) => Ok(rustix::fs::open(path, flags, Mode::empty())?),
        opened => Ok(opened?),
    }
}
