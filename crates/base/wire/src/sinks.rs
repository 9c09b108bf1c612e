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

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Drops a pipeful from each. Call it now and then: a faster writer waits.
    // Inlined, the buffer would stay on its caller's stack.
    #[inline(never)]
    pub fn drain(&mut self) {
        if self.is_empty() {
            return;
        }
        let mut buffer = [MaybeUninit::uninit(); 64 << 10];
        self.0.retain(|output| {
            matches!(rustix::io::read(output, &mut buffer), Ok(([_, ..], _)) | Err(Errno::AGAIN))
        });
    }
}
