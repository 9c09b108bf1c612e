//! Saves a gVisor guest. runsc takes such orders only from another runsc, so its jail has an aide that starts those.

use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use cofferdam_jail::Jail;
use cofferdam_policy::printable;
use cofferdam_wire::{Channel, Failure, Message, Result, Step};
use rustix::fs::{Mode, OFlags};
use rustix::process::{DumpableBehavior, getegid, geteuid};
use serde::{Deserialize, Serialize};

use super::gvisor::{ROOT, SANDBOX};
use super::program::Program;
use super::{Attempted, Saver};
use crate::registry::check_name;
use crate::snapshot::Draft;

/// In runsc's jail.
pub(super) const OUT: &str = "/checkpoint";
/// A part of a snapshot that is one of runsc's files, and one that is a file of the guest's first process.
pub(super) const KERNEL_PART: &str = "kernel-";
pub(super) const PROGRAM_PART: &str = "program-";
const MAX_FILES: usize = 16;
const PATIENCE: Duration = Duration::from_mins(10);

/// To the aide, a command. From it, nothing if that worked, and otherwise its errors.
#[derive(Serialize, Deserialize)]
pub(super) struct Words(Vec<String>);

impl Message for Words {
    const MAX_BYTES: usize = 8 << 10;
}

/// In the jail. `runsc --rootless` would make these namespaces itself, but cannot restore.
pub(super) fn start_aide(socket: OwnedFd) -> io::Result<()> {
    let maps = [
        ("setgroups", "deny".into()),
        ("uid_map", format!("0 {} 1", geteuid().as_raw())),
        ("gid_map", format!("0 {} 1", getegid().as_raw())),
    ];
    rustix::process::set_dumpable_behavior(DumpableBehavior::Dumpable)?;
    cofferdam_sys::process::unshare_user()?;
    maps.iter().try_for_each(|(file, map)| fs::write(format!("/proc/self/{file}"), map))?;
    cofferdam_sys::process::unshare_mounts()?;
    let kept = [std::os::fd::AsRawFd::as_raw_fd(&socket)];
    let serve = || {
        let supervisor = Channel::<Words, Words>::new(socket);
        while let Ok(Words(words)) = supervisor.receive() {
            let ran = Command::new("/bin/runsc").args(words).env_clear().stdin(Stdio::null()).output();
            let errors = match ran {
                Ok(ran) if ran.status.success() => None,
                Ok(ran) => {
                    Some(printable(ran.stderr.split(|byte| *byte == b'\n').next().unwrap_or_default(), 400))
                }
                Err(error) => Some(error.to_string()),
            };
            let _ = supervisor.send(&Words(errors.into_iter().collect()));
        }
        0
    };
    cofferdam_sys::process::fork(rustix::thread::UnshareFlags::empty(), None, &kept, serve).map(drop)
}

/// A guest's memory maps the files that it ran from, and these must be as they were.
pub(super) fn engine(runsc: &Program, has_image: bool) -> Result<String> {
    let libraries =
        fs::metadata("/etc/ld.so.cache").and_then(|cache| cache.modified()).ok().filter(|_| !has_image);
    let libraries = libraries
        .map(|time| format!(", on the host's libraries of {}", humantime::format_rfc3339_seconds(time)));
    Ok(runsc.fingerprint()? + &libraries.unwrap_or_default())
}

pub(super) struct Checkpointer {
    pub aide: Channel<Words, Words>,
    pub runsc: Program,
    pub flags: Vec<String>,
    /// The host's side of [`OUT`].
    pub out: PathBuf,
    /// By name. A later release, restoring, still gives the guest these.
    pub program: Vec<(String, File)>,
    pub has_image: bool,
}

impl Checkpointer {
    pub fn channel() -> Result<(Channel<Words, Words>, OwnedFd)> {
        Channel::pair()
            .map(|(aide, socket)| (aide.with_patience(PATIENCE), socket))
            .step("make the aide's channel")
    }

    fn order(&self, words: &[&str]) -> Result<()> {
        let step = format_args!("{} the sandbox", words[0]);
        let all = self.flags.iter().cloned().chain(words.iter().chain([&SANDBOX]).map(|word| (*word).into()));
        self.aide.send(&Words(all.collect())).step(step)?;
        let Words(errors) = self.aide.receive().step(step)?;
        errors.first().map_or(Ok(()), |error| Err(Failure::new(step, printable(error.as_bytes(), 400))))
    }

    fn save_paused(&self, jail: &Jail, draft: &mut Draft, with_memory: bool) -> Result<Option<String>> {
        draft.add_archive(jail.pack(ROOT)?)?;
        if !with_memory {
            return Ok(None);
        }
        let saved = self
            .order(&["checkpoint", "--leave-running", "--compression=none", "--image-path", OUT])
            .map_err(|failure| {
                if failure.to_string().contains("deleted and invalidated") {
                    return Failure::new(
                        "save the sandbox's memory",
                        "a process holds a deleted file open, which this runsc cannot save",
                    )
                    .remedy("end that process, upgrade runsc, or pass --files-only");
                }
                failure.remedy("check the free space in the state directory, or pass --files-only")
            });
        let collected = saved.and_then(|()| self.collect(draft));
        fs::read_dir(&self.out)
            .into_iter()
            .flatten()
            .flatten()
            .for_each(|file| drop(fs::remove_file(file.path())));
        collected?;
        self.program
            .iter()
            .try_for_each(|(name, file)| draft.copy(&format!("{PROGRAM_PART}{name}"), file))?;
        engine(&self.runsc, self.has_image).map(Some)
    }

    /// Copied, so that runsc keeps no way to change them.
    fn collect(&self, draft: &mut Draft) -> Result<()> {
        let step = "read runsc's checkpoint";
        for entry in fs::read_dir(&self.out).step(step)?.take(MAX_FILES) {
            let path = entry.step(step)?.path();
            let name =
                check_name(&format!("{KERNEL_PART}{}", path.file_name().unwrap_or_default().display()))
                    .step(step)?;
            let file =
                rustix::fs::open(&path, OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())
                    .step(step)?;
            draft.copy(&name, &file.into())?;
        }
        Ok(())
    }
}

impl Saver for Checkpointer {
    fn save(&mut self, jail: &Jail, draft: &mut Draft, with_memory: bool) -> Attempted<Option<String>> {
        self.order(&["pause"])?;
        let saved = self.save_paused(jail, draft, with_memory);
        self.order(&["resume"])?;
        Ok(saved?)
    }
}
