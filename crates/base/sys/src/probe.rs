//! System calls for the self-test. Their arguments are invalid, so each does nothing even where it is permitted.

use std::io;

use crate::check;

#[derive(Clone, Copy)]
pub enum Call {
    Ptrace,
    Bpf,
    IoUring,
    Keyring,
    Userfault,
    Perf,
    TypeIntoTerminal,
    VsockSocket,
    CryptoSocket,
}

impl Call {
    pub const ALL: [Self; 9] = [
        Self::Ptrace,
        Self::Bpf,
        Self::IoUring,
        Self::Keyring,
        Self::Userfault,
        Self::Perf,
        Self::TypeIntoTerminal,
        Self::VsockSocket,
        Self::CryptoSocket,
    ];
}

pub fn make(call: Call) -> io::Result<()> {
    // The kernel rejects this type before it would load a socket family's module.
    const NO_SOCKET_TYPE: libc::c_long = 15;
    let (number, first, second) = match call {
        Call::Ptrace => (libc::SYS_ptrace, libc::PTRACE_PEEKDATA as libc::c_long, 0),
        Call::Bpf => (libc::SYS_bpf, -1, 0),
        Call::IoUring => (libc::SYS_io_uring_setup, 0, 0),
        Call::Keyring => (libc::SYS_keyctl, -1, 0),
        Call::Userfault => (libc::SYS_userfaultfd, -1, 0),
        Call::Perf => (libc::SYS_perf_event_open, 0, 0),
        Call::TypeIntoTerminal => {
            (libc::SYS_ioctl, -1, libc::c_long::try_from(libc::TIOCSTI).map_err(io::Error::other)?)
        }
        Call::VsockSocket => (libc::SYS_socket, libc::AF_VSOCK.into(), NO_SOCKET_TYPE),
        Call::CryptoSocket => (libc::SYS_socket, libc::AF_ALG.into(), NO_SOCKET_TYPE),
    };
    // SAFETY: every pointer among these arguments is null, and every descriptor and pid names nothing.
    check(unsafe { libc::syscall(number, first, second, 0usize, 0usize, 0usize) }).map(drop)
}

/// Moves the caller, which must have one thread, into new user and mount namespaces.
pub fn unshare_user_and_mounts() -> io::Result<()> {
    // SAFETY: only CLONE_FILES can make `unshare` invalidate what this process owns, and it is not passed.
    check(unsafe { libc::unshare(libc::CLONE_NEWUSER | libc::CLONE_NEWNS) }).map(drop)
}

/// Forks a child that exits at once, and leaves it to be reaped when the caller ends.
pub fn fork_and_exit() -> io::Result<()> {
    // SAFETY: the child calls only `_exit`, which is safe after a fork whatever other threads were doing.
    if check(unsafe { libc::fork() })? == 0 {
        // SAFETY: as above.
        unsafe { libc::_exit(0) }
    }
    Ok(())
}
