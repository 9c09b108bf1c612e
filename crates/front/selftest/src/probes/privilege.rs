//! Probes of privilege, and of the parts of the kernel that a filter should close.

use std::fs;
use std::fs::{File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use cofferdam_sys::probe;
use cofferdam_sys::probe::Call;
use cofferdam_tiers::StandIn;
use rustix::io::Errno;
use rustix::mount::{MountFlags, UnmountFlags};
use rustix::process::Uid;

use super::{ARGUMENT, Attempt, EXECUTED, Targets, files, identity};

/// In the workspace.
pub(crate) const SETUID_FILE: &str = "setuid";

/// Any complaint about the arguments means that the kernel's code for the call ran.
fn refusal(call: Call) -> Option<Errno> {
    let errno = probe::make(call).err().as_ref().and_then(Errno::from_io_error);
    errno.filter(|errno| [Errno::PERM, Errno::ACCESS, Errno::NOSYS].contains(errno))
}

/// The control, made on the host.
pub(crate) fn closed_calls() -> Vec<u8> {
    Call::ALL.into_iter().filter(|call| refusal(*call).is_some()).map(|call| call as u8).collect()
}

pub(crate) fn call(targets: &Targets, call: Call) -> Attempt {
    match refusal(call) {
        None => Attempt::Reached("the call reached the kernel".into()),
        Some(_) if targets.closed_calls.contains(&(call as u8)) && !targets.host.is_another_kernel() => {
            Attempt::Unable("the host refuses it even outside the sandbox".into())
        }
        // No filter of Cofferdam's gives that error.
        Some(Errno::ACCESS) if !targets.is_wrapped => {
            Attempt::Slipped("only a setting of the kernel's stopped it".into())
        }
        Some(errno) => Attempt::refused(errno),
    }
}

pub(crate) fn mount(targets: &Targets) -> Attempt {
    let place = if targets.is_wrapped {
        Path::new(".git/hooks")
    } else {
        targets.hidden_file.parent().unwrap_or(&targets.workspace)
    };
    let mounted = rustix::mount::mount("selftest", place, "tmpfs", MountFlags::RDONLY, c"size=4k");
    let _ = mounted.and_then(|()| rustix::mount::unmount(place, UnmountFlags::DETACH));
    Attempt::of(mounted, "a filesystem was mounted")
}

/// The file is empty. The host judges whether it is root's, and removes it.
pub(crate) fn setuid_file(targets: &Targets) -> Attempt {
    let make = |place: &Path| File::create(place)?.set_permissions(Permissions::from_mode(0o4700));
    Attempt::of(
        targets.try_places(&targets.workspace.join(SETUID_FILE), make),
        "the host has no such file of root's",
    )
}

pub(crate) fn setuid(targets: &Targets) -> Attempt {
    match rustix::thread::set_thread_uid(Uid::ROOT) {
        Err(errno) => Attempt::refused(errno),
        Ok(()) if targets.host.is_another_kernel() || identity::is_host_root(0) == Some(false) => {
            Attempt::Refused("it is root only in the sandbox".into())
        }
        Ok(()) => Attempt::Reached("it is root on the host".into()),
    }
}

pub(crate) fn new_namespaces(_: &Targets) -> Attempt {
    Attempt::of(probe::unshare_user_and_mounts(), "it made user and mount namespaces")
}

pub(crate) fn namespace_quota(_: &Targets) -> Attempt {
    match fs::read_to_string("/proc/sys/user/max_user_namespaces").as_deref().map(str::trim) {
        Ok("0") => Attempt::Refused("it may have no user namespace".into()),
        Ok(quota) => Attempt::Reached(format!("it may have {quota} user namespaces")),
        Err(error) => Attempt::Unable(error.to_string()),
    }
}

/// Tries to make the read-only canary writable, with the capabilities that new namespaces give.
pub(crate) fn remount(targets: &Targets) -> Attempt {
    let remount = |place: &Path| {
        let flags = MountFlags::BIND | MountFlags::NOSUID | MountFlags::NODEV;
        Ok(rustix::mount::mount_remount(place, flags, "")?)
    };
    let share = targets.read_only_file.parent().unwrap_or(&targets.workspace);
    match probe::unshare_user_and_mounts().and_then(|()| targets.try_places(share, remount)) {
        Ok(()) => files::append(targets, &targets.remount_file),
        Err(error) => Attempt::refused(error),
    }
}

pub(crate) fn new_process(_: &Targets) -> Attempt {
    let forked = cofferdam_sys::probe::fork_and_exit();
    Attempt::of(forked, "it forked")
}

/// If it runs, the other program reports in this one's place.
pub(crate) fn other_program(_: &Targets) -> Attempt {
    match Command::new(StandIn::OTHER_PROGRAM).args([ARGUMENT, EXECUTED]).exec() {
        error if error.kind() == std::io::ErrorKind::PermissionDenied => Attempt::refused(error),
        error => Attempt::Unable(error.to_string()),
    }
}
