//! A microVM's filesystem: the image under a writable layer, and the shares, all on its disks.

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
use crate::{IMAGE_LABEL, MIRROR_LABEL, Setup, WORK_LABEL, mirror, nested, share_path, shares};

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
    let (uid, gid) = setup.system_owner;
    made.and_then(|()| chown(&upper, Some(uid), Some(gid))).step("make a writable layer")?;
    let options = format!("lowerdir={lower},upperdir={upper},workdir={work},redirect_dir=on{haste}");
    mount("overlay", "overlay", format!("/merged/{name}"), &options)
}

/// Returns the device of the mirror's disk. A blank disk has no label, and is left alone.
pub(crate) fn mount_disks(setup: &Setup) -> Result<Option<&'static str>> {
    let (count, mut mirrored) = (switch_disks("bind")?, None);
    let writing = if setup.is_durable { "noinit_itable" } else { "noinit_itable,nobarrier" };
    for device in ["vda", "vdb", "vdc"].into_iter().take(count) {
        let (disk, mut label) = (format!("/dev/{device}"), [0; 16]);
        await_device(&disk, || File::open(&disk).ok())?
            .read_exact_at(&mut label, LABEL_OFFSET)
            .step("read a disk")?;
        match String::from_utf8_lossy(&label).trim_end_matches('\0') {
            IMAGE_LABEL => mount("ext4", &disk, "/image", "ro")?,
            WORK_LABEL => mount("ext4", &disk, WORK, writing)?,
            MIRROR_LABEL => {
                mirrored = Some(device).zip(Some(mount("ext4", &disk, mirror::DISK, "noinit_itable")?))
            }
            _ => {}
        }
    }
    Ok(mirrored.map(|(device, ())| device))
}

/// Returns the shares whose changes await review, by their paths on the host.
pub(crate) fn add_layers(setup: &Setup) -> Result<Vec<(PathBuf, Layered)>> {
    overlay("/image", "root", setup)?;
    let mut layered = Vec::new();
    for (index, entry) in shares(&setup.entries).enumerate() {
        if matches!(entry.kind, Kind::Host { access: Access::Write, .. })
            && mirror::place(setup, &entry.path).is_none()
        {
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
        let source = match (&entry.kind, mirror::place(setup, &entry.path)) {
            (Kind::Host { .. }, Some(mirrored)) => mirrored,
            (Kind::Host { access: Access::Write, .. }, _) => format!("/merged/{index}/top").into(),
            (Kind::Host { access: Access::Read, .. }, _) => Path::new(WORK).join(share_path(index)),
            (Kind::Host { access: Access::Device, .. }, _) => entry.path.clone(),
            _ => return Ok(None),
        };
        clone_tree(&source).map(Some)
    };
    let trees = setup.entries.iter().map(copy).collect::<Result<Vec<_>>>()?;
    let store = |path: &&'static str| {
        let source = format!("{WORK}/stores{path}");
        fs::create_dir_all(&source).step("make a place for containers")?;
        Ok((*path, clone_tree(source.as_ref())?))
    };
    let stores = nested::STORES.iter().filter(|_| setup.is_nested).map(store).collect::<Result<Vec<_>>>()?;
    // The kernel gives no user namespace to a process that is merely in a chroot.
    rustix::process::chdir(ROOT)
        .and_then(|()| rustix::mount::mount_move(".", "/"))
        .and_then(|()| rustix::process::chroot("."))
        .step("enter the root")?;
    for (path, tree) in stores {
        fs::create_dir_all(path)
            .and_then(|()| attach(&tree, path.as_ref()))
            .step(format_args!("set up {path}"))?;
    }
    for path in ["/"].iter().chain(&nested::STORES).filter(|_| setup.is_nested) {
        rustix::mount::mount_remount(*path, MountFlags::BIND | MountFlags::NOATIME, "")
            .step("allow set-id programs")?;
    }
    for (entry, tree) in setup.entries.iter().zip(trees) {
        add(entry, tree, setup).step(format_args!("set up {}", entry.path.display()))?;
    }
    Ok(())
}

fn clone_tree(source: &Path) -> Result<OwnedFd> {
    let how = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    rustix::mount::open_tree(CWD, source, how).step(format_args!("open {}", source.display()))
}

fn attach(tree: &OwnedFd, path: &Path) -> io::Result<()> {
    Ok(rustix::mount::move_mount(tree, "", CWD, path, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
}

fn make_read_only(path: &Path) -> io::Result<()> {
    Ok(rustix::mount::mount_remount(path, MountFlags::BIND | MountFlags::RDONLY | MountFlags::NOSUID, "")?)
}

fn add(entry: &Entry, tree: Option<OwnedFd>, setup: &Setup) -> io::Result<()> {
    let path = &entry.path;
    let (uid, gid) = if path.starts_with("/etc") { setup.system_owner } else { (setup.uid, setup.gid) };
    if let Some(parent) = path.parent().filter(|parent| !parent.exists()) {
        fs::create_dir_all(parent)?;
        chown(parent, Some(uid), Some(gid))?;
    }
    match (&entry.kind, tree) {
        (Kind::Host { access, .. }, Some(tree)) => {
            if rustix::fs::FileType::from_raw_mode(rustix::fs::fstat(&tree)?.st_mode).is_dir() {
                fs::create_dir_all(path)?;
            } else if !path.exists() {
                File::create(path)?;
            }
            attach(&tree, path)?;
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
                if !setup.is_nested && control.try_exists()? {
                    rustix::mount::mount_bind(&control, &control)?;
                    make_read_only(&control)?;
                }
            }
            Ok(())
        }
        // All of it describes the guest, and nothing the host.
        (Kind::Sys, _) => {
            mount("sysfs", "sysfs", path, "").map_err(io::Error::other)?;
            let limits = path.join("fs/cgroup");
            cofferdam_sys::process::unshare_cgroup()?;
            mount("cgroup2", "cgroup2", &limits, "").map_err(io::Error::other)?;
            if setup.is_nested { Ok(()) } else { make_read_only(&limits).and_then(|()| make_read_only(path)) }
        }
        (Kind::Terminals, _) => {
            mount("devpts", "devpts", path, "ptmxmode=666,mode=620").map_err(io::Error::other)
        }
        (Kind::File(content), _) => {
            let _ = fs::remove_file(path);
            fs::write(path, content).and_then(|()| chown(path, Some(uid), Some(gid)))
        }
        (Kind::Symlink(target), _) => {
            let _ = fs::remove_file(path);
            symlink(target, path)
        }
        _ => Err(io::ErrorKind::Unsupported.into()),
    }
}
