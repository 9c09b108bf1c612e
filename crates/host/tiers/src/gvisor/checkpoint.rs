//! Saves a gVisor guest.

use std::fs;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::time::Duration;

use cofferdam_blueprint::Program;
use cofferdam_jail::Packer;
use cofferdam_policy::printable;
use cofferdam_state::registry::check_name;
use cofferdam_state::snapshot::Draft;
use cofferdam_wire::{Channel, Failure, Result, Step};
use rustix::fs::{Mode, OFlags};

use super::{ROOT, SANDBOX};
use crate::error::BootResult;
use crate::guest::Snapshotter;
use crate::helper::HelperMessage;

/// In runsc's jail.
pub(super) const OUT: &str = "/checkpoint";
/// A part of a snapshot that is one of runsc's files, and one that is a file of the guest's first process.
pub(super) const KERNEL_PART: &str = "kernel-";
pub(super) const PROGRAM_PART: &str = "program-";
const MAX_FILES: usize = 16;
const PATIENCE: Duration = Duration::from_mins(10);

/// A guest's memory maps the files that it ran from, and these must be as they were.
pub(super) fn engine(runsc: &Program, has_image: bool) -> Result<String> {
    let libraries =
        fs::metadata("/etc/ld.so.cache").and_then(|cache| cache.modified()).ok().filter(|_| !has_image);
    let libraries = libraries
        .map(|time| format!(", on the host's libraries of {}", humantime::format_rfc3339_seconds(time)));
    Ok(runsc.fingerprint()? + &libraries.unwrap_or_default())
}

pub(super) struct Checkpointer {
    pub helper: Channel<HelperMessage, HelperMessage>,
    pub runsc: Program,
    pub flags: Vec<String>,
    /// The host's side of [`OUT`].
    pub out: PathBuf,
    /// By name. A later release, restoring, still gives the guest these.
    pub program: Vec<(String, File)>,
    pub has_image: bool,
}

impl Checkpointer {
    pub fn channel() -> Result<(Channel<HelperMessage, HelperMessage>, OwnedFd)> {
        Channel::pair()
            .map(|(helper, socket)| (helper.with_patience(PATIENCE), socket))
            .step("make the helper's channel")
    }

    fn order(&self, words: &[&str]) -> Result<()> {
        let step = format_args!("{} the sandbox", words[0]);
        let all = self.flags.iter().cloned().chain(words.iter().chain([&SANDBOX]).map(|word| (*word).into()));
        self.helper.send(&HelperMessage(all.collect())).step(step)?;
        let HelperMessage(errors) = self.helper.receive().step(step)?;
        errors.first().map_or(Ok(()), |error| Err(Failure::new(step, printable(error.as_bytes(), 400))))
    }

    fn save_paused(&self, packer: &Packer, draft: &mut Draft, with_memory: bool) -> Result<Option<String>> {
        draft.add_archive(packer.pack(ROOT)?)?;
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

impl Snapshotter for Checkpointer {
    fn save(&mut self, packer: &Packer, draft: &mut Draft, with_memory: bool) -> BootResult<Option<String>> {
        self.order(&["pause"])?;
        let saved = self.save_paused(packer, draft, with_memory);
        self.order(&["resume"])?;
        Ok(saved?)
    }
}
