//! A microVM's filesystem: the image and each share under a writable layer, all on the two disks.

use std::fs::{File, Permissions};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileExt, PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};
use std::{fs, io};

use cofferdam_jail::{Access, Entry, Kind};
use cofferdam_wire::{Result, Step};
use rustix::fs::CWD;
use rustix::mount::{MountFlags, MoveMountFlags, OpenTreeFlags};

use crate::boot::{await_device, switch_disks};
use crate::mount::mount;
use crate::{Setup, WORK_LABEL, share_path, shares};

pub(crate) const WORK: &str = "/work";
const ROOT: &str = "/merged/root";
/// In `/proc`. Root needs no capability to write them, and could have the kernel start a program outside its limits.
const KERNEL_CONTROLS: [&str; 8] =
    ["acpi", "bus", "dynamic_debug", "fs", "irq", "scsi", "sys", "sysrq-trigger"];
/// In an ext4 superblock.
const LABEL_OFFSET: u64 = 1024 + 120;

/// A share as it came, as it is now, and the layer that holds the difference.
#[derive(Clone)]
pub(crate) struct Layered {
    pub lower: PathBuf,
    pub merged: PathBuf,
    pub upper: PathBuf,
}

fn overlay(lower: &str, name: &str, setup: &Setup) -> Result<()> {
    let [upper, work] = ["upper", "work"].map(|layer| format!("{WORK}/{layer}/{name}"));
    // A volatile layer leaves a mark that bars it from being mounted again.
    let haste = if setup.is_durable || setup.is_long_lived { "" } else { ",volatile" };
    let made = fs::create_dir_all(&upper).and_then(|()| fs::create_dir_all(&work));
    made.and_then(|()| chown(&upper, Some(setup.uid), Some(setup.gid))).step("make a writable layer")?;
    let options = format!("lowerdir={lower},upperdir={upper},workdir={work},redirect_dir=on{haste}");
    mount("overlay", "overlay", format!("/merged/{name}"), &options)
}

/// Returns the writable shares, by their paths on the host.
pub(crate) fn mount_disks(setup: &Setup) -> Result<Vec<(PathBuf, Layered)>> {
    switch_disks("bind")?;
    let writing = if setup.is_durable { "noinit_itable" } else { "noinit_itable,nobarrier" };
    for disk in ["/dev/vda", "/dev/vdb"] {
        let mut label = [0; WORK_LABEL.len()];
        await_device(disk, || File::open(disk).ok())?
            .read_exact_at(&mut label, LABEL_OFFSET)
            .step("read a disk")?;
        let (target, options) =
            if label == WORK_LABEL.as_bytes() { (WORK, writing) } else { ("/image", "ro") };
        mount("ext4", disk, target, options)?;
    }
    overlay("/image", "root", setup)?;
    let mut layered = Vec::new();
    for (index, entry) in shares(&setup.entries).enumerate() {
        if let Kind::Host { access: Access::Write, .. } = entry.kind {
            // The layer is over the share's parent, since a share may be a file.
            overlay(&format!("{WORK}/shares/{index}"), &index.to_string(), setup)?;
            let lower = Path::new(WORK).join(share_path(index));
            let (merged, upper) =
                (format!("/merged/{index}/top").into(), format!("{WORK}/upper/{index}/top").into());
            layered.push((entry.path.clone(), Layered { lower, merged, upper }));
        }
    }
    Ok(layered)
}

/// Moves the calling process, which has a mount namespace of its own, into the finished root.
pub(crate) fn enter(setup: &Setup) -> Result<()> {
    let copy = |entry: &Entry| {
        let index = shares(&setup.entries).position(|share| share.path == entry.path).unwrap_or(0);
        let source = match &entry.kind {
            Kind::Host { access: Access::Write, .. } => format!("/merged/{index}/top").into(),
            Kind::Host { access: Access::Read, .. } => Path::new(WORK).join(share_path(index)),
            Kind::Host { access: Access::Device, .. } => entry.path.clone(),
            _ => return Ok(None),
        };
        let how = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
        rustix::mount::open_tree(CWD, &source, how).map(Some).step(format_args!("open {}", source.display()))
    };
    let trees = setup.entries.iter().map(copy).collect::<Result<Vec<_>>>()?;
    rustix::process::chroot(ROOT).and_then(|()| rustix::process::chdir("/")).step("enter the root")?;
    for (entry, tree) in setup.entries.iter().zip(trees) {
        add(entry, tree, setup).step(format_args!("set up {}", entry.path.display()))?;
    }
    Ok(())
}

fn make_read_only(path: &Path) -> io::Result<()> {
    Ok(rustix::mount::mount_remount(path, MountFlags::BIND | MountFlags::RDONLY | MountFlags::NOSUID, "")?)
}

fn add(entry: &Entry, tree: Option<OwnedFd>, setup: &Setup) -> io::Result<()> {
    let path = &entry.path;
    if let Some(parent) = path.parent().filter(|parent| !parent.exists()) {
        fs::create_dir_all(parent)?;
        chown(parent, Some(setup.uid), Some(setup.gid))?;
    }
    match (&entry.kind, tree) {
        (Kind::Host { access, .. }, Some(tree)) => {
            if rustix::fs::FileType::from_raw_mode(rustix::fs::fstat(&tree)?.st_mode).is_dir() {
                fs::create_dir_all(path)?;
            } else if !path.exists() {
                File::create(path)?;
            }
            rustix::mount::move_mount(&tree, "", CWD, path, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
            if *access != Access::Write {
                make_read_only(path)?;
            }
            Ok(())
        }
        (Kind::Scratch { mode }, _) => {
            fs::create_dir_all(path)?;
            chown(path, Some(setup.uid), Some(setup.gid))?;
            fs::set_permissions(path, Permissions::from_mode(*mode))
        }
        (Kind::Proc, _) => {
            mount("proc", "proc", path, "").map_err(io::Error::other)?;
            for control in KERNEL_CONTROLS.map(|name| path.join(name)) {
                if control.try_exists()? {
                    rustix::mount::mount_bind(&control, &control)?;
                    make_read_only(&control)?;
                }
            }
            Ok(())
        }
        // All of it describes the guest, and nothing the host.
        (Kind::Sys, _) => {
            mount("sysfs", "sysfs", path, "ro").map_err(io::Error::other)?;
            let limits = path.join("fs/cgroup");
            cofferdam_sys::process::unshare_cgroup()?;
            mount("cgroup2", "cgroup2", &limits, "").map_err(io::Error::other)?;
            make_read_only(&limits)
        }
        (Kind::Terminals, _) => {
            mount("devpts", "devpts", path, "ptmxmode=666,mode=620").map_err(io::Error::other)
        }
        (Kind::File(content), _) => {
            let _ = fs::remove_file(path);
            fs::write(path, content).and_then(|()| chown(path, Some(setup.uid), Some(setup.gid)))
        }
        (Kind::Symlink(target), _) => {
            let _ = fs::remove_file(path);
            symlink(target, path)
        }
        _ => Err(io::ErrorKind::Unsupported.into()),
    }
}
