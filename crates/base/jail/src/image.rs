//! What an image needs beyond its tree: its owners, and a filesystem that can take a layer over it.

use std::io;

use cofferdam_wire::Owner;
use rustix::fs::{AtFlags, CWD, Gid, MemfdFlags, Mode, Uid, XattrFlags};
use rustix::io::Errno;

/// Whether an overlay can keep its marks on tmpfs, which has had `user` attributes since Linux 6.6. Without them, removing
/// one of an image's directories fails.
pub fn memory_takes_layers() -> bool {
    // So that the tests reach what older kernels get.
    let pretends = cfg!(debug_assertions) && std::env::var_os("COFFERDAM_TEST_OLD_TMPFS").is_some();
    let file = rustix::fs::memfd_create("probe", MemfdFlags::CLOEXEC);
    !pretends
        && file.and_then(|file| rustix::fs::fsetxattr(file, "user.probe", b"", XattrFlags::empty())).is_ok()
}

/// Call it in the image's top, on its writable layer. No path may lead through a link or into another mount.
pub fn give_owners(owners: &[Owner]) -> io::Result<()> {
    for owner @ Owner { path, uid, gid, mode, capability } in owners {
        let ids = (Some(Uid::from_raw_unchecked(*uid)), Some(Gid::from_raw_unchecked(*gid)));
        match rustix::fs::chownat(CWD, path, ids.0, ids.1, AtFlags::SYMLINK_NOFOLLOW) {
            // The sandbox has no such id, or an earlier self has removed the file.
            Err(Errno::INVAL | Errno::NOENT) => continue,
            changed => changed?,
        }
        if !owner.kind().is_symlink() {
            rustix::fs::chmod(path, Mode::from_raw_mode(*mode))?;
        }
        if !capability.is_empty() {
            // Not every filesystem has these, and under `no_new_privs` they are only for show.
            let _ = rustix::fs::lsetxattr(path, "security.capability", capability, XattrFlags::empty());
        }
    }
    Ok(())
}
