//! Waiting for descriptors.

use std::io;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// Waits until one of `fds` is readable or closed, or `timeout` passes, and says which are.
pub fn readable<const N: usize>(
    fds: [Option<BorrowedFd<'_>>; N],
    timeout: Option<Duration>,
) -> io::Result<[bool; N]> {
    ready(fds.map(|fd| fd.map(|fd| (fd, PollFlags::IN))), timeout)
}

/// As [`readable`], for any events.
pub fn ready<const N: usize>(
    fds: [Option<(BorrowedFd<'_>, PollFlags)>; N],
    timeout: Option<Duration>,
) -> io::Result<[bool; N]> {
    let timeout = timeout.map(Timespec::try_from).transpose().map_err(io::Error::other)?;
    let mut polled: Vec<_> = fds.iter().flatten().map(|(fd, flags)| PollFd::new(fd, *flags)).collect();
    rustix::io::retry_on_intr(|| poll(&mut polled, timeout.as_ref()))?;
    let mut results = polled.iter().map(|fd| !fd.revents().is_empty());
    Ok(fds.map(|fd| fd.is_some() && results.next() == Some(true)))
}
