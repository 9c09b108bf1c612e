//! The outputs of commands that have ended. What those left in the background must not die of writing to them.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;

use rustix::buffer::spare_capacity;
use rustix::io::Errno;

/// Past this, the oldest is closed.
const MAX_SINKS: usize = 128;

#[derive(Default)]
pub struct Sinks(VecDeque<OwnedFd>);

impl Sinks {
    pub fn add(&mut self, output: OwnedFd) {
        self.0.extend(rustix::io::ioctl_fionbio(&output, true).ok().map(|()| output));
        self.0.drain(..self.0.len().saturating_sub(MAX_SINKS));
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Drops a pipeful from each. Call it now and then: a faster writer waits.
    pub fn drain(&mut self) {
        self.0.retain(|output| {
            // On the stack, this would be touched at every call, even with no sink.
            let mut buffer = Vec::with_capacity(64 << 10);
            matches!(rustix::io::read(output, spare_capacity(&mut buffer)), Ok(1..) | Err(Errno::AGAIN))
        });
    }
}
