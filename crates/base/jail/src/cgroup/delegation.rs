//! Getting controllers on cgroup v2, where a cgroup that holds processes cannot pass them to its children.
//!
//! If the caller's cgroup holds only Cofferdam, its processes step down into a leaf. Otherwise systemd is asked
//! for a scope, in which the keeper is alone and can do the same.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, io};

use rustix::fs::Access;
use rustix::process::{geteuid, getpid, getppid};

use super::layout::Layout;
use super::{Controller, write};

const LEAF: &str = "cofferdam.supervisor";
const CONTROL: &str = "cgroup.subtree_control";

fn words(directory: &Path, file: &str) -> io::Result<Vec<String>> {
    Ok(fs::read_to_string(directory.join(file))?.split_whitespace().map(String::from).collect())
}

/// The root cgroup is exempt from the rule, and is the only one without this file.
fn is_root(cgroup: &Path) -> bool {
    !cgroup.join("cgroup.type").exists()
}

/// A cgroup whose processes have stepped down into a leaf. Dropping this puts them back.
pub(super) struct Vacated {
    cgroup: PathBuf,
    enabled: Vec<Controller>,
}

impl Vacated {
    fn new(cgroup: &Path) -> io::Result<Self> {
        let ours = [Some(getpid()), getppid()].map(|pid| pid.map(|pid| pid.as_raw_pid().to_string()));
        let processes = words(cgroup, "cgroup.procs")?;
        if !processes.iter().all(|process| ours.iter().flatten().any(|pid| pid == process)) {
            return Err(io::Error::other("other processes share that cgroup, and systemd gave no scope"));
        }
        let leaf = cgroup.join(LEAF);
        fs::create_dir(&leaf)?;
        let vacated = Self { cgroup: cgroup.into(), enabled: Vec::new() };
        processes.iter().try_for_each(|process| write(&leaf, "cgroup.procs", process))?;
        Ok(vacated)
    }
}

impl Drop for Vacated {
    fn drop(&mut self) {
        let leaf = self.cgroup.join(LEAF);
        for controller in &self.enabled {
            let _ = write(&self.cgroup, CONTROL, &format!("-{}", controller.name()));
        }
        for process in words(&leaf, "cgroup.procs").unwrap_or_default() {
            let _ = write(&self.cgroup, "cgroup.procs", &process);
        }
        let _ = fs::remove_dir(leaf);
    }
}

/// Makes `controller` available to the children of `own`.
pub(super) fn enable(own: &Path, controller: Controller, vacated: &mut Option<Vacated>) -> io::Result<()> {
    let has = |file| words(own, file).map(|names| names.iter().any(|name| name == controller.name()));
    if has(CONTROL)? {
        return Ok(());
    }
    if !has("cgroup.controllers")? {
        return Err(io::Error::other("that controller is not delegated to it"));
    }
    if vacated.is_none() && !is_root(own) {
        *vacated = Some(Vacated::new(own)?);
    }
    write(own, CONTROL, &format!("+{}", controller.name()))?;
    vacated.iter_mut().for_each(|vacated| vacated.enabled.push(controller));
    Ok(())
}

/// The command that runs its arguments in a delegated scope, if the keeper needs one and systemd is there.
pub(crate) fn scope_command() -> Option<Command> {
    let own = Layout::own_if_unified()?;
    let alone = || words(&own, "cgroup.procs").is_ok_and(|processes| processes.len() == 1);
    if rustix::fs::access(&own, Access::WRITE_OK).is_ok() && (is_root(&own) || alone()) {
        return None;
    }
    // Not from PATH, which may lead into a directory that a sandbox has written.
    let places = ["/usr/bin/systemd-run", "/bin/systemd-run", "/run/current-system/sw/bin/systemd-run"];
    let mut command = Command::new(places.into_iter().find(|path| Path::new(path).exists())?);
    command.env_clear().args([
        "--scope",
        "--quiet",
        "--collect",
        "--no-ask-password",
        "--property=Delegate=yes",
    ]);
    command.arg("--description=Cofferdam sandbox");
    let runtime = if geteuid().is_root() {
        PathBuf::from("/run")
    } else {
        let usual = || format!("/run/user/{}", geteuid().as_raw()).into();
        let runtime = std::env::var_os("XDG_RUNTIME_DIR").map_or_else(usual, PathBuf::from);
        command.arg("--user").env("XDG_RUNTIME_DIR", &runtime);
        runtime
    };
    runtime.join("systemd/private").exists().then_some(command)
}
