//! The directory for a sandbox's versions of the files whose changes were not made.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Mode, RenameFlags};
use rustix::io::Errno;

/// A kept file may need a directory for each part of its path.
const MAX_PARTS: usize = 500_000;
const ARRIVING: &str = ".arriving";

/// Only plain, unexecutable files are made here, so no path beneath `top` can lead out of it.
pub(crate) struct Kept {
    top: PathBuf,
    parts: usize,
}

impl Kept {
    pub fn new(top: impl Into<PathBuf>) -> Self {
        Self { top: top.into(), parts: 0 }
    }

    /// A file for [`Self::keep`] to give a name.
    pub fn begin(&self) -> io::Result<File> {
        rustix::process::umask(Mode::from_raw_mode(0o022));
        fs::create_dir_all(&self.top)?;
        File::options()
            .read(true)
            .write(true)
            .create(true)
            .truncate(true)
            .mode(0o644)
            .open(self.top.join(ARRIVING))
    }

    /// `path` is absolute and plain. A later version gets a number after its name. Returns the room that the file takes.
    pub fn keep(&mut self, path: &Path) -> io::Result<u64> {
        self.parts += path.components().count();
        if self.parts > MAX_PARTS {
            return Err(io::Error::other("too many were held back"));
        }
        let (arriving, mut place) =
            (self.top.join(ARRIVING), self.top.join(path.strip_prefix("/").unwrap_or(path)));
        let bytes = rustix::fs::stat(&arriving)?.st_blocks.unsigned_abs() * 512;
        // An earlier file may stand where a directory is needed.
        if fs::create_dir_all(place.parent().unwrap_or(&self.top)).is_err() {
            place = self.top.join("unplaced");
        }
        let mut name = place.clone();
        for number in self.parts.. {
            match rustix::fs::renameat_with(CWD, &arriving, CWD, &name, RenameFlags::NOREPLACE) {
                Err(Errno::EXIST) => name = place.with_added_extension(number.to_string()),
                Err(Errno::NAMETOOLONG) => name = self.top.join(format!("unplaced.{number}")),
                renamed => return Ok(renamed.map(|()| bytes)?),
            }
        }
        Ok(bytes)
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        let _ = rustix::fs::unlinkat(CWD, self.top.join(ARRIVING), rustix::fs::AtFlags::empty());
    }
}
