//! File leases. Whoever opens a leased file waits until the holder, told by SIGIO, closes its descriptor.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use crate::check;

fn control(file: BorrowedFd<'_>, command: libc::c_int, argument: libc::c_int) -> io::Result<i64> {
    // SAFETY: the commands that this module passes take an integer, and touch no memory.
    check(unsafe { libc::fcntl(file.as_raw_fd(), command, argument) })
}

/// The caller must own the file, and nobody else may have it open.
pub fn take(file: BorrowedFd<'_>) -> io::Result<()> {
    control(file, libc::F_SETLEASE, libc::F_WRLCK).map(drop)
}

/// The caller must own the file and have it open only for reading. It fails if anything has it open for writing.
pub fn take_shared(file: BorrowedFd<'_>) -> io::Result<()> {
    const F_SETSIG: libc::c_int = 10;
    // A writer that comes then causes a signal that does nothing.
    control(file, F_SETSIG, libc::SIGURG)?;
    control(file, libc::F_SETLEASE, libc::F_RDLCK).map(drop)
}

/// Whether anything has the file open or mapped for writing. It is false if that cannot be told. The caller must have the
/// file open only for reading.
pub fn has_writer(file: BorrowedFd<'_>) -> bool {
    let tried = take_shared(file).and_then(|()| control(file, libc::F_SETLEASE, libc::F_UNLCK));
    tried.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
}

/// Has SIGIO sent whenever the directory gains or loses a name. Unlike inotify, this has no quota and costs nothing to close.
pub fn watch_names(directory: BorrowedFd<'_>) -> io::Result<()> {
    const CREATE_DELETE_RENAME_ALWAYS: u32 = 0x8000_001c;
    control(directory, libc::F_NOTIFY, CREATE_DELETE_RENAME_ALWAYS.cast_signed()).map(drop)
}

/// Directs the signal of a lease that another process took to this one.
pub fn adopt(file: BorrowedFd<'_>) -> io::Result<()> {
    control(file, libc::F_SETOWN, rustix::process::getpid().as_raw_pid()).map(drop)
}

/// Whether anything has tried to open the file since it was leased.
pub fn is_broken(file: BorrowedFd<'_>) -> bool {
    control(file, libc::F_GETLEASE, 0).ok() != Some(libc::F_WRLCK.into())
}
