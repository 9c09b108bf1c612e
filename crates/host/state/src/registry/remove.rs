//! Removes trees that a sandbox has written, however deep they are and whatever their modes.

use std::ffi::{CString, OsStr};
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{AtFlags, CWD, Dir, Mode, OFlags};
use rustix::io::Errno;

/// Leaves a directory that some process has locked, for a later sweep.
pub fn remove_unused(path: &Path) {
    if let Some(_lock) = File::open(path).ok().filter(|lock| lock.try_lock().is_ok()) {
        // A leading dot marks it as stale, so that no kill leaves half of it in use.
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let stale = path.with_file_name(format!(".{}", name.trim_start_matches('.')));
        let _ = (stale != path).then(|| remove_tree(&stale));
        let _ = std::fs::rename(path, &stale).and_then(|()| remove_tree(&stale));
    }
}

pub fn remove_tree(path: &Path) -> io::Result<()> {
    let top = match enter(CWD, path.as_os_str()) {
        Err(Errno::NOENT) => return Ok(()),
        top => top?,
    };
    // Each directory is emptied in turn, and those that it holds move to the top, so depth costs nothing.
    let mut moved = 0_u64;
    for name in names(&top)? {
        let mut pending = vec![name];
        while let Some(name) = pending.pop() {
            if unlink(&top, &name)? {
                continue;
            }
            let directory = enter(&top, OsStr::from_bytes(name.as_bytes()))?;
            for child in names(&directory)? {
                if !unlink(&directory, &child)? {
                    moved += 1;
                    let place = CString::new(format!(".{}-{moved}", std::process::id()))?;
                    drop(enter(&directory, OsStr::from_bytes(child.as_bytes()))?);
                    rustix::fs::renameat(&directory, &child, &top, &place)?;
                    pending.push(place);
                }
            }
            rustix::fs::unlinkat(&top, &name, AtFlags::REMOVEDIR)?;
        }
    }
    std::fs::remove_dir(path)
}

fn enter(parent: impl std::os::fd::AsFd, name: &OsStr) -> rustix::io::Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let place = rustix::fs::openat(parent, name, flags, Mode::empty())?;
    let _ =
        rustix::fs::chmod(format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&place)), Mode::RWXU);
    rustix::fs::openat(place, ".", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())
}

fn names(directory: &OwnedFd) -> rustix::io::Result<Vec<CString>> {
    let all = Dir::read_from(directory)?.map(|entry| entry.map(|entry| entry.file_name().to_owned()));
    all.filter(|name| !name.as_ref().is_ok_and(|name| matches!(name.as_bytes(), b"." | b".."))).collect()
}

/// Returns false for a directory.
fn unlink(directory: &OwnedFd, name: &CString) -> rustix::io::Result<bool> {
    match rustix::fs::unlinkat(directory, name, AtFlags::empty()) {
        Err(Errno::ISDIR) => Ok(false),
        Ok(()) | Err(Errno::NOENT) => Ok(true),
        Err(errno) => Err(errno),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_deep_and_closed_tree_goes_and_what_it_links_to_stays() {
        let top = tempfile::tempdir().unwrap();
        let script = "import os\nos.mkdir('keep'); open('keep/canary', 'w'); keep = os.path.abspath('keep')\n\
            for _ in range(3000): os.mkdir('d'); os.chdir('d'); os.symlink(keep, 'link')\nos.mkdir('closed', 0)";
        assert!(
            std::process::Command::new("python3")
                .args(["-c", script])
                .current_dir(&top)
                .status()
                .unwrap()
                .success()
        );
        super::remove_tree(&top.path().join("d")).unwrap();
        assert!(!top.path().join("d").exists() && top.path().join("keep/canary").exists());
    }
}
