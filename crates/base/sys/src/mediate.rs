//! Answers a waiting system call on its caller's behalf.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use crate::check;
use crate::confine::send_answer;

/// Makes a waiting call return 0.
pub fn succeed(listener: BorrowedFd<'_>, id: u64) -> io::Result<()> {
    send_answer(listener, &libc::seccomp_notif_resp { id, val: 0, error: 0, flags: 0 })
}

/// Makes a waiting call return a copy of `file`. After an error the call still waits.
pub fn return_descriptor(
    listener: BorrowedFd<'_>,
    id: u64,
    file: BorrowedFd<'_>,
    closes_on_exec: bool,
) -> io::Result<()> {
    const SEND: u32 = 2;
    let request = libc::seccomp_notif_addfd {
        id,
        flags: SEND,
        srcfd: file.as_raw_fd().unsigned_abs(),
        newfd: 0,
        newfd_flags: if closes_on_exec { libc::O_CLOEXEC.unsigned_abs() } else { 0 },
    };
    // SAFETY: this request's number encodes the size of `request`, which the kernel only reads.
    check(unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_ADDFD, &raw const request) })
        .map(drop)
}

/// Has a caller and the listener hand one CPU back and forth, on Linux 6.6 or later.
pub fn wake_in_turn(listener: BorrowedFd<'_>) {
    const SYNC_WAKE_UP: u64 = 1;
    // SAFETY: this request takes its flags by value, and touches no memory.
    unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SET_FLAGS, SYNC_WAKE_UP) };
}

/// Fills `buffer` from another thread's memory, as far as that is mapped. Returns how much was read.
pub fn read_memory(thread: u32, address: u64, buffer: &mut [u8]) -> io::Result<usize> {
    let address = usize::try_from(address).map_err(io::Error::other)?;
    let local = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
    let remote = libc::iovec { iov_base: std::ptr::without_provenance_mut(address), iov_len: buffer.len() };
    // SAFETY: `local` describes exactly the borrowed buffer. `remote` is an address in the other process, which only the
    // kernel reads.
    let count =
        unsafe { libc::process_vm_readv(thread.cast_signed(), &raw const local, 1, &raw const remote, 1, 0) };
    usize::try_from(count).map_err(|_| io::Error::last_os_error())
}

/// Whether a call is still waiting for its answer.
pub fn is_waiting(listener: BorrowedFd<'_>, id: u64) -> bool {
    // SAFETY: this request reads the eight bytes of `id`, and writes nothing.
    unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &raw const id) == 0 }
}

/// Connects to an address of any family, as a caller has given it.
pub fn connect(socket: BorrowedFd<'_>, address: &[u8]) -> io::Result<()> {
    let length = address.len().try_into().map_err(io::Error::other)?;
    // SAFETY: the kernel copies `length` bytes from the borrowed slice, so they need no alignment.
    check(unsafe { libc::connect(socket.as_raw_fd(), address.as_ptr().cast(), length) }).map(drop)
}
