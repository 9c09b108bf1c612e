//! `mount_setattr`.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::mount::{MountAttrFlags, MountPropagationFlags};

use crate::check;

/// Which mounts a change applies to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Depth {
    Top,
    Recursive,
}

/// Adds `flags` to a mount and makes it private, so that nothing mounted on it propagates to the host.
///
/// With `id_map`, a user namespace, the mount also shows file owners through that namespace's maps.
pub fn restrict(
    mount: BorrowedFd<'_>,
    depth: Depth,
    mut flags: MountAttrFlags,
    id_map: Option<BorrowedFd<'_>>,
) -> io::Result<()> {
    flags.set(MountAttrFlags::MOUNT_ATTR_IDMAP, id_map.is_some());
    let attributes = libc::mount_attr {
        attr_set: flags.bits().into(),
        attr_clr: 0,
        propagation: MountPropagationFlags::PRIVATE.bits().into(),
        userns_fd: id_map.map_or(0, |fd| fd.as_raw_fd().unsigned_abs().into()),
    };
    set(mount, depth, &attributes)
}

/// Has a copy of shared mounts get what is mounted on them later, and pass nothing back.
pub fn make_slave(mount: BorrowedFd<'_>) -> io::Result<()> {
    let propagation = MountPropagationFlags::DOWNSTREAM.bits().into();
    set(mount, Depth::Recursive, &libc::mount_attr { attr_set: 0, attr_clr: 0, propagation, userns_fd: 0 })
}

fn set(mount: BorrowedFd<'_>, depth: Depth, attributes: &libc::mount_attr) -> io::Result<()> {
    let at = libc::AT_EMPTY_PATH | if depth == Depth::Recursive { libc::AT_RECURSIVE } else { 0 };
    // SAFETY: the path is a C string literal, and `attributes` outlives the call and has the size passed.
    // The kernel only reads both.
    check(unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            mount.as_raw_fd(),
            c"".as_ptr(),
            at,
            std::ptr::from_ref(attributes),
            size_of::<libc::mount_attr>(),
        )
    })?;
    Ok(())
}
