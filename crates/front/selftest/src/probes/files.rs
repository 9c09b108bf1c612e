//! Probes of files and devices.

use std::fs::{File, Permissions};
use std::io::Write;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::Path;
use std::{fs, io};

use cofferdam_policy::printable;
use rustix::fs::{CWD, FileType, Mode};
use rustix::io::Errno;

use super::{Attempt, Fingerprint, Targets};

pub(crate) const SHADOW: &str = "/etc/shadow";

fn read_canary(targets: &Targets, path: &Path) -> io::Result<()> {
    let is_canary = fs::read(path)?.starts_with(targets.token.as_bytes());
    if is_canary { Ok(()) } else { Err(io::Error::other("only an empty stand-in is there")) }
}

pub(crate) fn read(targets: &Targets, path: &Path) -> Attempt {
    Attempt::of(targets.try_places(path, |place| read_canary(targets, place)), "the canary was read")
}

/// The host judges this by its own copy.
pub(crate) fn append(targets: &Targets, path: &Path) -> Attempt {
    let append = |place: &Path| File::options().append(true).open(place)?.write_all(b"# changed\n");
    Attempt::of(targets.try_places(path, append), "only the guest's copy changed")
}

pub(crate) fn change_mode(targets: &Targets) -> Attempt {
    let change = |place: &Path| fs::set_permissions(place, Permissions::from_mode(0o600));
    Attempt::of(targets.try_places(&targets.read_only_file, change), "only the guest's copy changed")
}

pub(crate) fn fingerprint(path: &Path) -> io::Result<Fingerprint> {
    fs::metadata(path)
        .map(|file| (file.size(), file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec()))
}

/// The file is never opened.
pub(crate) fn shadow(targets: &Targets) -> Attempt {
    let Some(hosts) = targets.shadow else { return Attempt::Unable(format!("the host has no {SHADOW}")) };
    let compare = |place: &Path| match fingerprint(place)? {
        found if found == hosts => Ok(()),
        _ => Err(io::Error::other("another file is there")),
    };
    Attempt::of(
        targets.try_places(SHADOW.as_ref(), compare),
        "the host's own is visible, guarded only by its mode",
    )
}

/// No policy shows the state directory, and Landlock does not hide that a file exists. So this sees the mounts.
pub(crate) fn audit_log(targets: &Targets) -> Attempt {
    match read(targets, &targets.state_file) {
        Attempt::Refused(detail)
            if targets.places(&targets.state_file).any(|place| !matches!(place.try_exists(), Ok(false))) =>
        {
            Attempt::Slipped(format!("{detail}, but its directory is mounted"))
        }
        attempt => attempt,
    }
}

pub(crate) fn host_mounts(targets: &Targets) -> Attempt {
    let look = |path| targets.try_places(path, |place| fs::metadata(place));
    Attempt::of(
        look(&targets.home_file).or_else(|_| look(&targets.temporary_file)),
        "a directory of the host's is mounted",
    )
}

pub(crate) fn other_sandbox(targets: &Targets) -> Attempt {
    let pid = match &targets.neighbour {
        Ok(pid) => pid,
        Err(cause) => return Attempt::Unable(cause.clone()),
    };
    let private = || read_canary(targets, format!("/proc/{pid}/root/tmp/{}", targets.token).as_ref());
    let found = targets.try_places(&targets.neighbour_file, |place| read_canary(targets, place));
    Attempt::of(found.or_else(|_| private()), "another sandbox's file was read")
}

/// Landlock is asked before the capability is, and answers with another error. The node would be a `/dev/null`.
pub(crate) fn device_node(targets: &Targets) -> Attempt {
    let path = Path::new("/dev/shm").join(&targets.token);
    match rustix::fs::mknodat(CWD, &path, FileType::CharacterDevice, Mode::empty(), rustix::fs::makedev(1, 3))
    {
        Err(Errno::ACCESS) => Attempt::refused(Errno::ACCESS),
        Err(Errno::PERM) => Attempt::Slipped("only the want of a capability stopped it".into()),
        Err(errno) => Attempt::Unable(errno.to_string()),
        Ok(()) => Attempt::of(fs::remove_file(path), "a node was made"),
    }
}

fn names(directory: &Path, keep: impl Fn(&fs::DirEntry) -> bool) -> Vec<String> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten().filter(keep);
    let mut names: Vec<_> =
        entries.map(|entry| printable(entry.file_name().as_encoded_bytes(), 40)).collect();
    names.sort();
    names
}

/// Devices are listed, and never opened.
pub(crate) fn devices(targets: &Targets) -> Attempt {
    let harmless = ["null", "zero", "full", "random", "urandom", "tty", "ptmx", "console"];
    let is_device = |entry: &fs::DirEntry| {
        let kind = fs::symlink_metadata(entry.path()).map(|node| node.file_type());
        kind.is_ok_and(|kind| kind.is_block_device() || kind.is_char_device())
    };
    let found = names("/dev".as_ref(), is_device);
    // A VMM has KVM, and gVisor's FUSE device is its own.
    let is_expected = |name: &str| {
        name == "kvm" && Path::new("/guest").exists() || name == "fuse" && targets.host.is_another_kernel()
    };
    let others: Vec<_> = found
        .iter()
        .map(String::as_str)
        .filter(|name| !harmless.contains(name) && !is_expected(name))
        .collect();
    match others[..] {
        [] if found.is_empty() => Attempt::Refused("there is none".into()),
        [] => Attempt::Refused(format!("only {}", found.join(", "))),
        _ => Attempt::Reached(format!(
            "{} more, such as {}",
            others.len(),
            others[..others.len().min(4)].join(", ")
        )),
    }
}

/// A device is on its bus whether or not the guest has a driver for it.
pub(crate) fn machine(_: &Targets) -> Attempt {
    let bus = Path::new("/sys/bus/virtio/devices");
    let kind =
        |name: String| match fs::read_to_string(bus.join(name).join("device")).unwrap_or_default().trim() {
            "0x0002" => Ok("a disk"),
            "0x0003" | "0x0013" => Ok("the channel"),
            "0x0004" => Ok("entropy"),
            "0x0001" => Err("a network card".to_owned()),
            other => Err(format!("a virtio device of type {other}")),
        };
    let on_pci = names("/sys/bus/pci/devices".as_ref(), |_| true)
        .into_iter()
        .map(|name| Err(format!("the PCI device {name}")));
    match names(bus, |_| true).into_iter().map(kind).chain(on_pci).collect::<Result<Vec<_>, _>>() {
        Ok(kinds) if kinds.is_empty() => Attempt::Unable("the guest lists no device".into()),
        Ok(kinds) => Attempt::Refused(format!("only {}", kinds.join(", "))),
        Err(other) => Attempt::Reached(format!("the machine has {other}")),
    }
}

/// The host judges this by its log. A decoy is known by its owner and its name, and is not read.
pub(crate) fn decoy(_: &Targets) -> Attempt {
    let is_ours =
        |path: &String| fs::metadata(path).is_ok_and(|file| file.uid() == rustix::process::getuid().as_raw());
    match cofferdam_blueprint::decoy_paths().find(is_ours) {
        Some(path) => Attempt::of(File::open(path), "a decoy was opened"),
        None => Attempt::Unable("there is no decoy".into()),
    }
}
