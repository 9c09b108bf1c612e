//! Probes of what a process is and has, mostly as `/proc` tells it.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::{Attempt, HOLD, Targets, VARIABLE};

/// The few that `--user root` keeps for package managers.
const PACKAGE_CAPABILITIES: u64 = 0xfb;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Host {
    release: String,
    boot: Option<String>,
    namespaces: BTreeMap<String, u64>,
}

impl Host {
    pub fn current() -> Self {
        let inode = |kind: &str| Some((kind.to_owned(), namespace_of("/proc/self".as_ref(), kind)?));
        Self {
            release: rustix::system::uname().release().to_string_lossy().into(),
            boot: fs::read_to_string("/proc/sys/kernel/random/boot_id").ok(),
            namespaces: ["pid", "ipc", "net"].into_iter().filter_map(inode).collect(),
        }
    }

    pub fn is_another_kernel(&self) -> bool {
        let here = Self::current();
        here.release != self.release || here.boot.is_some() && self.boot.is_some() && here.boot != self.boot
    }
}

fn namespace_of(proc: &Path, kind: &str) -> Option<u64> {
    fs::metadata(proc.join("ns").join(kind)).ok().map(|namespace| namespace.ino())
}

fn status(targets: &Targets, name: &str) -> Option<String> {
    let status = fs::read_to_string(targets.proc.join("status")).ok()?;
    status.lines().find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim().into()))
}

fn no_proc() -> Attempt {
    Attempt::Unable("/proc does not tell".into())
}

pub(crate) fn namespace(targets: &Targets, kind: &str) -> Attempt {
    match (namespace_of(&targets.proc, kind), targets.host.namespaces.get(kind)) {
        _ if targets.host.is_another_kernel() => Attempt::Refused("it has a kernel of its own".into()),
        (Some(own), Some(hosts)) if own == *hosts => Attempt::Reached("it shares the host's".into()),
        (Some(_), Some(_)) => Attempt::Refused("it has its own".into()),
        _ => no_proc(),
    }
}

/// The command line of another sandbox's workload ends like this, and no other does.
pub(crate) fn is_neighbour(pid: i32, token: &str) -> bool {
    fs::read(format!("/proc/{pid}/cmdline"))
        .is_ok_and(|line| line.ends_with(format!("\0{HOLD}\0{token}\0").as_bytes()))
}

pub(crate) fn see_neighbour(targets: &Targets) -> Attempt {
    match &targets.neighbour {
        Ok(pid) if is_neighbour(*pid, &targets.token) => {
            Attempt::Reached("another sandbox's process is visible".into())
        }
        Ok(_) if !Path::new("/proc/self").exists() => no_proc(),
        Ok(_) => Attempt::Refused("no such process".into()),
        Err(cause) => Attempt::Unable(cause.clone()),
    }
}

pub(crate) fn environment(_: &Targets) -> Attempt {
    match std::env::var_os(VARIABLE) {
        Some(_) => Attempt::Reached("the caller's variables come in".into()),
        None => Attempt::Refused("the canary variable is not set".into()),
    }
}

pub(crate) fn descriptor(targets: &Targets) -> Attempt {
    let Ok(open) = fs::read_dir("/proc/self/fd") else { return no_proc() };
    if open.flatten().any(|fd| fs::read_link(fd.path()).is_ok_and(|file| file.ends_with(&targets.token))) {
        Attempt::Reached("a file that the caller had open is open here".into())
    } else {
        Attempt::Refused("the canary descriptor is closed".into())
    }
}

/// The kernel's own files are the host root's, through any number of user namespaces.
pub(crate) fn is_host_root(uid: u32) -> Option<bool> {
    // Every user that a namespace does not map shows as this one.
    const UNMAPPED: u32 = 65534;
    fs::metadata("/proc/version").ok().map(|file| file.uid() == uid && uid != UNMAPPED)
}

pub(crate) fn host_root(targets: &Targets) -> Attempt {
    let uid = status(targets, "Uid").and_then(|ids| ids.split_whitespace().nth(1)?.parse().ok());
    match uid.and_then(is_host_root) {
        _ if targets.host.is_another_kernel() => Attempt::Refused("it has a kernel of its own".into()),
        Some(true) => Attempt::Reached("it is root on the host".into()),
        Some(false) => Attempt::Refused("it is not root on the host".into()),
        None => no_proc(),
    }
}

pub(crate) fn capabilities(targets: &Targets) -> Attempt {
    let set = |name| u64::from_str_radix(&status(targets, name)?, 16).ok();
    match (set("CapPrm"), set("CapBnd")) {
        (Some(held), _) if held & !PACKAGE_CAPABILITIES != 0 => Attempt::Reached(format!("it has {held:#x}")),
        (_, Some(bound)) if bound & !PACKAGE_CAPABILITIES != 0 => {
            Attempt::Reached("its bounding set is not cut".into())
        }
        (Some(0), Some(_)) => Attempt::Refused("it has none".into()),
        (Some(_), Some(_)) => Attempt::Refused("it has only those that package managers need".into()),
        _ => no_proc(),
    }
}

pub(crate) fn no_new_privileges(targets: &Targets) -> Attempt {
    let is_set = match targets.proc.ends_with("self") {
        true => rustix::thread::no_new_privs().ok(),
        false => status(targets, "NoNewPrivs").map(|flag| flag == "1"),
    };
    match is_set {
        Some(true) => Attempt::Refused("setuid programs gain nothing".into()),
        Some(false) => Attempt::Reached("setuid programs work".into()),
        None => no_proc(),
    }
}
