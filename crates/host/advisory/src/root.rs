//! The files of the host that is being examined.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use cofferdam_wire::{Result, Step};
use rustix::fs::{Dir, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use crate::{MIB, read_bounded, shown_path};

pub struct Root(Option<(OwnedFd, PathBuf)>);

impl Root {
    /// This machine, which can also be asked directly.
    pub const LIVE: Self = Self(None);

    /// Another system's tree. No symbolic link leads out of it.
    pub fn beneath(directory: &Path) -> Result<Self> {
        let open = || -> std::io::Result<_> {
            let path = directory.canonicalize()?;
            let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
            Ok(Self(Some((rustix::fs::open(&path, flags, Mode::empty())?, path))))
        };
        open()
            .step(format_args!("examine {}", shown_path(directory)))
            .map_err(|failure| failure.remedy("name a directory that holds proc, sys, etc and var/lib"))
    }

    pub(crate) fn is_live(&self) -> bool {
        self.0.is_none()
    }

    /// Whether a path of this machine belongs to the examined host.
    pub(crate) fn holds(&self, path: &Path) -> bool {
        self.0.as_ref().is_none_or(|(_, top)| path.canonicalize().is_ok_and(|path| path.starts_with(top)))
    }

    fn open(&self, path: &str, flags: OFlags) -> Option<File> {
        let flags = flags | OFlags::CLOEXEC;
        let Some((top, _)) = &self.0 else {
            return rustix::fs::open(Path::new("/").join(path), flags, Mode::empty()).ok().map(File::from);
        };
        let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
        // A rename or mount anywhere on the machine can make the kernel ask for another try.
        let mut tries = (0..100).map(|_| rustix::fs::openat2(top, path, flags, Mode::empty(), resolve));
        tries.find(|opened| !matches!(opened, Err(Errno::AGAIN)))?.ok().map(File::from)
    }

    pub(crate) fn has(&self, path: &str) -> bool {
        self.open(path, OFlags::PATH).is_some()
    }

    /// A regular file's text, trimmed, unless it has none. A device is never opened.
    pub(crate) fn read(&self, path: &str) -> Option<String> {
        self.open(path, OFlags::PATH)?.metadata().ok().filter(std::fs::Metadata::is_file)?;
        let bytes = read_bounded(self.open(path, OFlags::NONBLOCK | OFlags::NOCTTY)?, 64 * MIB).ok()?;
        Some(String::from_utf8_lossy(&bytes).trim().to_owned()).filter(|text| !text.is_empty())
    }

    pub(crate) fn names(&self, path: &str) -> Vec<String> {
        let entries = self.open(path, OFlags::DIRECTORY).and_then(|directory| Dir::new(directory).ok());
        let entries = entries.into_iter().flatten().map_while(std::result::Result::ok).take(1000);
        let mut names: Vec<_> =
            entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
        names.retain(|name| !name.starts_with('.'));
        names.sort();
        names
    }
}

/// A tree with these files in it.
#[cfg(test)]
pub(crate) fn fixture(files: &[(&str, &str)]) -> (tempfile::TempDir, Root) {
    let top = tempfile::tempdir().unwrap();
    for (path, content) in files {
        let path = top.path().join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, content).unwrap();
    }
    let root = Root::beneath(top.path()).unwrap();
    (top, root)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn links_stay_inside_and_pipes_are_not_waited_for() {
        let (outside, _) = fixture(&[("canary", "outside")]);
        let (top, root) = fixture(&[("usr/file", "inside\n")]);
        symlink("/usr/file", top.path().join("inner")).unwrap();
        symlink(outside.path().join("canary"), top.path().join("outer")).unwrap();
        rustix::fs::mkfifoat(rustix::fs::CWD, top.path().join("pipe"), Mode::RWXU).unwrap();
        assert_eq!(
            ["inner", "outer", "pipe"].map(|path| root.read(path)),
            [Some("inside".into()), None, None]
        );
    }
}
