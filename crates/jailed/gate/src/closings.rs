//! Hears when a writer closes a file. gVisor keeps each file open that its workload has written, so only this tells of the
//! host's edits to one.

use std::collections::HashMap;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

use crate::caller::path_of;

/// gVisor may have a file open twice, and closes both within this time.
const GRACE: Duration = Duration::from_millis(50);
/// They count against the user's quota. gVisor keeps about a thousand files open.
const MAX_WATCHES: usize = 2000;

#[derive(Default)]
pub(crate) struct Closings {
    /// Made when it is first needed, since closing it takes some milliseconds.
    inotify: Option<OwnedFd>,
    watched: HashMap<i32, PathBuf>,
    closed: Vec<(Instant, PathBuf)>,
}

impl Closings {
    pub fn watch(&mut self, path: PathBuf, file: &OwnedFd) {
        self.inotify =
            self.inotify.take().or_else(|| inotify::init(CreateFlags::NONBLOCK | CreateFlags::CLOEXEC).ok());
        if let Some(inotify) = self.inotify.as_ref().filter(|_| self.watched.len() < MAX_WATCHES) {
            let watch =
                inotify::add_watch(inotify, path_of(file), WatchFlags::CLOSE_WRITE | WatchFlags::ONESHOT);
            self.watched.extend(watch.ok().zip(Some(path)));
        }
    }

    pub fn source(&self) -> Option<BorrowedFd<'_>> {
        self.inotify.as_ref().map(AsFd::as_fd)
    }

    pub fn next_due(&self) -> Option<Duration> {
        self.closed.first().map(|(time, _)| GRACE.saturating_sub(time.elapsed()))
    }

    /// The paths that were closed a little while ago.
    pub fn take_due(&mut self) -> Vec<PathBuf> {
        let mut buffer = [MaybeUninit::uninit(); 1024];
        if let Some(mut events) =
            self.inotify.as_ref().map(|inotify| inotify::Reader::new(inotify, &mut buffer))
        {
            while let Ok(event) = events.next() {
                let path = self
                    .watched
                    .remove(&event.wd())
                    .filter(|_| event.events().contains(inotify::ReadFlags::CLOSE_WRITE));
                self.closed.extend(path.map(|path| (Instant::now(), path)));
            }
        }
        let due = self.closed.partition_point(|(time, _)| time.elapsed() >= GRACE);
        self.closed.drain(..due).map(|(_, path)| path).collect()
    }
}
