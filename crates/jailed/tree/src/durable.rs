//! Puts many files on the disk at once.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::OwnedFd;

/// Up to this many are synced one by one, so that a small change does not wait for other programs' writes.
const FEW: usize = 32;

/// Returns once each file or directory that `open` yields is on the disk. It yields nothing for one that has gone.
pub fn sync<T>(all: &[T], open: impl Fn(&T) -> Option<OwnedFd>) -> io::Result<()> {
    let mut filesystems = BTreeSet::new();
    for file in all.iter().filter_map(open) {
        if all.len() <= FEW {
            rustix::fs::fsync(file)?;
        } else if filesystems.insert(rustix::fs::fstat(&file)?.st_dev) {
            rustix::fs::syncfs(file)?;
        }
    }
    Ok(())
}
