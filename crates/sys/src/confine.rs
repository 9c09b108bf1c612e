//! Seccomp and Landlock calls.

use std::io;

use crate::check;

/// One classic BPF instruction, laid out as the kernel's `struct sock_filter`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Instruction {
    pub code: u16,
    pub if_true: u8,
    pub if_false: u8,
    pub operand: u32,
}

/// Installs a seccomp filter on the calling thread, which must have set `no_new_privs`.
pub fn install_seccomp(program: &[Instruction]) -> io::Result<()> {
    let header = libc::sock_fprog {
        len: u16::try_from(program.len()).map_err(|_| io::ErrorKind::InvalidInput)?,
        filter: program.as_ptr().cast_mut().cast(),
    };
    // SAFETY: `Instruction` has the layout of `sock_filter`, and `header` describes exactly the borrowed
    // slice. The kernel copies the program during the call and never writes through the pointer.
    check(unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, 0, &raw const header) })?;
    Ok(())
}

/// The Landlock ABI version of the running kernel.
pub fn landlock_abi() -> io::Result<i32> {
    const CREATE_RULESET_VERSION: u32 = 1;
    // SAFETY: with this flag the kernel requires a null attribute of size 0, and touches no memory.
    let version = check(unsafe {
        libc::syscall(
            libc::SYS_landlock_create_ruleset,
            std::ptr::null::<u8>(),
            0usize,
            CREATE_RULESET_VERSION,
        )
    })?;
    i32::try_from(version).map_err(io::Error::other)
}
