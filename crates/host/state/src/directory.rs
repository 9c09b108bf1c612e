//! The directory in which Cofferdam keeps what outlives a sandbox.

use std::fs::DirBuilder;
use std::os::fd::OwnedFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use cofferdam_wire::{Failure, Result, Step};
use rustix::fs::{AtFlags, Mode, OFlags};
use rustix::io::Errno;

use crate::quoted;

const REMEDY: &str = "set COFFERDAM_HOME to a directory that only you can write";

pub struct State {
    /// As the environment gives it, so it may lead through symbolic links.
    pub path: PathBuf,
}

impl State {
    pub fn locate() -> Result<Self> {
        let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let standard = || {
            variable("XDG_STATE_HOME")
                .filter(|path| path.is_absolute())
                .or_else(|| Some(caller_home()?.join(".local/state")))
        };
        let step = "find the state directory";
        // A unit file or a program's settings has no shell to expand `~`.
        let in_home = |path: PathBuf| match path.strip_prefix("~") {
            Ok(rest) => caller_home().map(|home| home.join(rest)),
            Err(_) => Some(path),
        };
        let path =
            variable("COFFERDAM_HOME").and_then(in_home).or_else(|| Some(standard()?.join("cofferdam")));
        let path = path.ok_or_else(|| Failure::new(step, "HOME is not set").remedy(REMEDY))?;
        Ok(Self { path: std::path::absolute(path).step(step)? })
    }

    /// Opens a subdirectory, making it if need be. One that someone else could have planted is refused.
    pub fn directory(&self, name: &str) -> Result<OwnedFd> {
        let path = self.path.join(name);
        open_private(&path)
            .step(format_args!("use {}", quoted(&path)))
            .map_err(|error| name_full_disk(error.remedy(REMEDY)))
    }

    pub fn has_noticed(&self, topic: &str) -> bool {
        self.directory("notices")
            .is_ok_and(|notices| rustix::fs::statat(notices, topic, AtFlags::empty()).is_ok())
    }

    /// True only the first time that it is asked about `topic`.
    pub fn is_first_notice(&self, topic: &str) -> bool {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let marked =
            self.directory("notices").map(|notices| rustix::fs::openat(notices, topic, flags, Mode::RUSR));
        !matches!(marked, Ok(Err(Errno::EXIST)))
    }
}

/// What to do about a full state directory.
pub fn full_disk_remedy() -> String {
    format!("free space on the disk of the state directory, {}", quoted(&state_path().unwrap_or_default()))
}

/// For a step that writes to the state directory. If that is full, no other remedy is the right one.
pub fn name_full_disk(failure: Failure) -> Failure {
    if failure.kind() == cofferdam_wire::ErrorKind::StorageFull {
        failure.without_remedy().remedy(full_disk_remedy())
    } else {
        failure
    }
}

pub fn state_path() -> Result<PathBuf> {
    State::locate().map(|state| state.path)
}

/// A directory of this name in the state directory, made if need be, and private to the caller.
pub fn state_directory(name: &str) -> Result<PathBuf> {
    let state = State::locate()?;
    state.directory(name)?;
    state.path.join(name).canonicalize().step("find the state directory")
}

fn open_private(path: &Path) -> std::io::Result<OwnedFd> {
    let open = || {
        rustix::fs::open(
            path,
            OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC,
            Mode::empty(),
        )
    };
    let directory = match open() {
        Err(Errno::NOENT) => {
            DirBuilder::new().recursive(true).mode(0o700).create(path)?;
            open()?
        }
        Err(Errno::NOTDIR | Errno::LOOP) => {
            return Err(std::io::Error::other("it is a symbolic link, or not a directory"));
        }
        opened => opened?,
    };
    let stat = rustix::fs::fstat(&directory)?;
    if stat.st_uid != rustix::process::geteuid().as_raw() || stat.st_mode & 0o022 != 0 {
        return Err(std::io::Error::other("another user owns it or can write to it"));
    }
    Ok(directory)
}

/// `$HOME`, if it is an absolute path.
pub fn caller_home() -> Option<PathBuf> {
    std::env::var_os("HOME").map(PathBuf::from).filter(|home| home.is_absolute())
}
