//! The copy of a log that `--log` asks for.

use std::fs::File;
use std::io;
use std::io::Write;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use cofferdam_wire::{Failure, Result, Step};
use cofferdam_workspace::resolve;
use rustix::fs::OFlags;

use super::chain::FIRST_BYTES;
use crate::quoted;

/// The file of `--log`. An earlier log there is replaced only once the sandbox starts.
pub struct Copy {
    file: File,
    /// Set while the file is ours and empty, and so to be removed if the launch fails.
    made: Option<PathBuf>,
}

impl Copy {
    /// `untrusted` says whether a sandbox could have planted a link at some place.
    pub fn open(path: &Path, untrusted: impl Fn(&Path) -> bool) -> Result<Self> {
        let step = format_args!("write the log to {}", quoted(path));
        let refuse = |cause: &str| Err(Failure::new(step, cause).remedy("give --log another path"));
        if resolve(path).step(step)?.links.iter().any(|link| untrusted(link)) {
            return refuse("the path leads through a symbolic link in a directory that sandboxes write");
        }
        let existing = std::fs::metadata(path).ok();
        let is_stream = existing.as_ref().is_some_and(|file| !file.is_file());
        if is_stream && untrusted(path) {
            return refuse("it is not a regular file");
        }
        let mut options = File::options();
        options
            .read(!is_stream)
            .append(true)
            .create(true)
            .mode(0o600)
            .custom_flags(OFlags::NOCTTY.bits().cast_signed());
        let file = options
            .open(path)
            .step(step)
            .map_err(|error| error.remedy("give --log a path in a directory that you can write"))?;
        let copy = Self { file, made: existing.is_none().then(|| path.into()) };
        let mut start = [0; FIRST_BYTES.len()];
        if !is_stream && copy.file.read_at(&mut start, 0).step(step)? > 0 && start != FIRST_BYTES {
            return refuse("a file that is not an audit log is there");
        }
        if !is_stream && matches!(copy.file.try_lock(), Err(std::fs::TryLockError::WouldBlock)) {
            return refuse("another sandbox is writing its log there");
        }
        Ok(copy)
    }

    pub(super) fn start(&mut self) -> io::Result<()> {
        self.made = None;
        if self.file.metadata()?.is_file() { self.file.set_len(0) } else { Ok(()) }
    }

    pub(super) fn write(&mut self, line: &[u8]) -> io::Result<()> {
        self.file.write_all(line)
    }
}

impl Drop for Copy {
    fn drop(&mut self) {
        let _ = self.made.as_ref().map(std::fs::remove_file);
    }
}
