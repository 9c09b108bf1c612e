//! Detached mounts: copies of the host's trees, and new filesystems.

use std::collections::HashMap;
use std::collections::hash_map::Entry as Slot;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use cofferdam_sys::mount::{Depth, restrict};
use cofferdam_wire::{Failure, Result, Step};
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, fstat, openat2};
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, MoveMountFlags, OpenTreeFlags, fsconfig_create,
    fsconfig_set_string, fsmount, fsopen, move_mount, open_tree,
};

use crate::identity::Identity;
use crate::plan::{Access, JailPlan};

pub fn flags(access: Access) -> MountAttrFlags {
    MountAttrFlags::MOUNT_ATTR_NOSUID
        | match access {
            Access::Read => MountAttrFlags::MOUNT_ATTR_NODEV | MountAttrFlags::MOUNT_ATTR_RDONLY,
            Access::Write => MountAttrFlags::MOUNT_ATTR_NODEV,
            // A device can still be written on a read-only mount; its owner and mode cannot.
            Access::Device => MountAttrFlags::MOUNT_ATTR_NOEXEC | MountAttrFlags::MOUNT_ATTR_RDONLY,
        }
}

/// Finds `path` without following any symbolic link. If it is one, the result is the link itself.
pub(crate) fn locate(from: impl AsFd, path: &Path, resolve: ResolveFlags) -> rustix::io::Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    openat2(from, path, flags, Mode::empty(), resolve | ResolveFlags::NO_SYMLINKS)
}

/// A detached copy of the mounts at and beneath `place`.
pub fn copy(place: impl AsFd, access: Access) -> io::Result<OwnedFd> {
    let tree = clone(place)?;
    restrict(tree.as_fd(), Depth::Recursive, flags(access), None)?;
    Ok(tree)
}

/// As [`copy`], with the access that it has. What is mounted beneath `place` later shows in it too.
pub fn copy_following(place: impl AsFd) -> io::Result<OwnedFd> {
    let tree = clone(place)?;
    cofferdam_sys::mount::make_slave(tree.as_fd()).map(|()| tree)
}

fn clone(place: impl AsFd) -> rustix::io::Result<OwnedFd> {
    let how = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    open_tree(place, "", how | OpenTreeFlags::AT_EMPTY_PATH | OpenTreeFlags::AT_RECURSIVE)
}

pub(crate) fn copy_from_host(source: &Path, access: Access) -> Result<OwnedFd> {
    let place = locate(CWD, source, ResolveFlags::empty()).map_err(io::Error::from);
    place.and_then(|place| copy(place, access)).step(format_args!("open {source:?} for the jail"))
}

pub fn new_filesystem(name: &str, options: &[(&str, &str)], flags: MountAttrFlags) -> io::Result<OwnedFd> {
    let context = fsopen(name, FsOpenFlags::FSOPEN_CLOEXEC)?;
    for (key, value) in [("source", name)].iter().chain(options) {
        match *value {
            "" => rustix::mount::fsconfig_set_flag(&context, *key)?,
            value => fsconfig_set_string(&context, *key, value)?,
        }
    }
    fsconfig_create(&context)?;
    Ok(fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, flags)?)
}

pub fn attach(tree: impl AsFd, place: impl AsFd) -> io::Result<()> {
    let by_descriptor = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    Ok(move_mount(tree, "", place, "", by_descriptor)?)
}

/// For a jail that root starts, opens the entries that it sees as their owner. Only the keeper can: an
/// id-mapped mount needs privilege on the host. The result has a slot for each of the plan's sources.
pub(crate) fn open_as_owners(plan: &JailPlan, identity: &Identity) -> Result<Vec<Option<OwnedFd>>> {
    let mut namespaces = HashMap::new();
    let open = |source: Option<(&Path, Access, bool)>| {
        let (true, Some((source, access, true))) = (identity.from_root, source) else {
            return Ok(None);
        };
        let tree = copy_from_host(source, access)?;
        let owner = fstat(&tree).step(format_args!("find the owner of {source:?}"))?;
        if plan.spill.as_deref() == Some(source.as_os_str()) {
            let ((uid, gid), empty) = (identity.on_host(), rustix::fs::AtFlags::EMPTY_PATH);
            rustix::fs::chownat(&tree, "", Some(uid), Some(gid), empty).step("give the jail its layer")?;
            return Ok(Some(tree));
        }
        let is_image = plan.mapped_image().is_some_and(|(tree, owned)| [tree, owned].contains(&source));
        let namespace = match namespaces.entry((!is_image).then_some((owner.st_uid, owner.st_gid))) {
            Slot::Occupied(slot) => slot.into_mut(),
            Slot::Vacant(slot) if is_image => slot.insert(identity.as_on_disk()?),
            Slot::Vacant(slot) => slot.insert(identity.stand_in_for(owner.st_uid, owner.st_gid)?),
        };
        // A mount that stays unmapped only grants less, which does for submounts and for reading.
        let map = |depth| restrict(tree.as_fd(), depth, MountAttrFlags::empty(), Some(namespace.as_fd()));
        match map(Depth::Recursive).or_else(|_| map(Depth::Top)) {
            Err(cause) if access == Access::Write => Err(Failure::new(
                format_args!("make an id-mapped mount of {source:?}"),
                cause,
            )
            .remedy(
                "root needs one to share a writable directory; use a local filesystem such as ext4, XFS or \
                     Btrfs, or run Cofferdam as an ordinary user",
            )),
            _ => Ok(Some(tree)),
        }
    };
    plan.sources().map(open).collect()
}
