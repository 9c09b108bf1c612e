//! Reseeding the kernel's random generator.

use std::io;
use std::os::fd::AsRawFd;

use crate::check;

const RNDADDENTROPY: libc::c_ulong = 0x4008_5203;
const RNDRESEEDCRNG: libc::c_ulong = 0x5207;

/// Mixes `seed` in, and makes all later output depend on it. Only for a guest's own kernel.
pub fn reseed(seed: [u8; 32]) -> io::Result<()> {
    #[repr(C)]
    struct PoolInfo {
        bits: libc::c_int,
        bytes: libc::c_int,
        seed: [u8; 32],
    }
    let (device, info) = (std::fs::File::open("/dev/urandom")?, PoolInfo { bits: 256, bytes: 32, seed });
    // SAFETY: `info` has the layout of `rand_pool_info`, holds as many bytes as it says, and is only read.
    check(unsafe { libc::syscall(libc::SYS_ioctl, device.as_raw_fd(), RNDADDENTROPY, &raw const info) })?;
    // SAFETY: this request takes no argument.
    check(unsafe { libc::syscall(libc::SYS_ioctl, device.as_raw_fd(), RNDRESEEDCRNG, 0) }).map(drop)
}
