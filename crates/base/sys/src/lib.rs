//! Safe wrappers for the system calls that `rustix` lacks or leaves `unsafe`.
//!
//! This is the only crate in which the compiler permits `unsafe`.

pub mod confine;
pub mod lease;
pub mod mediate;
pub mod mount;
pub mod net;
pub mod probe;
pub mod process;
pub mod random;
pub mod service;
pub mod signal;
pub mod trace;
pub mod wait;

use std::io;

/// Turns libc's "-1 and `errno`" convention into a `Result`.
fn check(status: impl Into<i64>) -> io::Result<i64> {
    match status.into() {
        -1 => Err(io::Error::last_os_error()),
        value => Ok(value),
    }
}
