//! Network interface control.

use std::io;
use std::os::fd::AsRawFd;

use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

use crate::check;

/// Brings up `lo` in the caller's network namespace.
pub fn raise_loopback() -> io::Result<()> {
    let socket = socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    let mut name = [0; libc::IFNAMSIZ];
    for (slot, byte) in name.iter_mut().zip(*b"lo") {
        *slot = libc::c_char::from_ne_bytes([byte]);
    }
    let flags = i16::try_from(libc::IFF_UP | libc::IFF_LOOPBACK).map_err(io::Error::other)?;
    // SAFETY: `ifreq` holds only integers and a raw pointer, for which all-zero bytes are valid.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request.ifr_name = name;
    request.ifr_ifru.ifru_flags = flags;
    // SAFETY: SIOCSIFFLAGS reads one `ifreq`, and `request` is one that outlives the call.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &raw const request) })?;
    Ok(())
}

/// From inside a virtual machine, connects to a vsock port of its host.
pub fn connect_to_host(port: u32) -> io::Result<std::os::fd::OwnedFd> {
    let socket = socket_with(AddressFamily::VSOCK, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    // SAFETY: `sockaddr_vm` holds only integers, for which all-zero bytes are valid.
    let mut address: libc::sockaddr_vm = unsafe { std::mem::zeroed() };
    address.svm_family = AddressFamily::VSOCK.as_raw();
    (address.svm_cid, address.svm_port) = (libc::VMADDR_CID_HOST, port);
    let size = u32::try_from(size_of_val(&address)).map_err(io::Error::other)?;
    // SAFETY: `address` outlives the call and has the size passed; the kernel only reads it.
    check(unsafe { libc::connect(socket.as_raw_fd(), (&raw const address).cast(), size) })?;
    Ok(socket)
}
