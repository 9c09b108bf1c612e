//! The outputs of commands that have ended. What those left in the background must not die of writing to them.

use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;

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

    /// Drops a pipeful from each. Call it now and then: a faster writer waits.
    pub fn drain(&mut self) {
        let mut buffer = [MaybeUninit::uninit(); 64 << 10];
        self.0.retain(|output| {
            matches!(rustix::io::read(output, &mut buffer), Ok(([_, ..], _)) | Err(Errno::AGAIN))
        });
    }
}
