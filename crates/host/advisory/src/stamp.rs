//! The stamp that keeps the warning about the host to one a day.

use std::fs;
use std::fs::TryLockError;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use crate::list::DIRECTORY;
use crate::private::Private;

/// Its modification time is when the host was last looked at for a warning.
pub(crate) const STAMP: &str = "checked";

pub(crate) const DAY: Duration = Duration::from_hours(24);

/// Makes the next launch look again.
pub(crate) fn rearm(state: &Path) {
    if let Ok(Some(directory)) = Private::existing(state, DIRECTORY) {
        let _ = directory.remove(STAMP.as_ref());
    }
}

/// A stamp from the future does not count.
pub(crate) fn was_checked_today(state: &Path) -> bool {
    fs::symlink_metadata(state.join(DIRECTORY).join(STAMP)).is_ok_and(|stamp| {
        let age = stamp.modified().ok().and_then(|time| time.elapsed().ok());
        stamp.is_file()
            && stamp.uid() == rustix::process::geteuid().as_raw()
            && age.is_some_and(|age| age < DAY)
    })
}

/// Stamps before the look, so that a taint that comes during it re-arms the warning. False if another launch
/// got there first. Where no stamp can be kept, every launch looks.
pub(crate) fn claim_today(state: &Path) -> bool {
    let Ok(directory) = Private::make(state, DIRECTORY) else { return true };
    if matches!(directory.handle.try_lock(), Err(TryLockError::WouldBlock)) {
        return false;
    }
    let is_first = !was_checked_today(state);
    if is_first {
        let _ = directory.remove(STAMP.as_ref()).and_then(|()| directory.create(STAMP));
    }
    // Closing would not release it while a child that another thread is starting holds a copy.
    let _ = directory.handle.unlock();
    is_first
}
