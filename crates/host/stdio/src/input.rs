//! Copies the caller's input to the command.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering;
use std::time::Duration;

use rustix::buffer::spare_capacity;
use rustix::event::PollFlags;
use rustix::fs::{FileType, SeekFrom};
use rustix::io::{Errno, Result, read, write};
use rustix::net::RecvFlags;
use rustix::pipe::{SpliceFlags, fcntl_setpipe_size, tee};
use rustix::stdio::stdin;

use super::terminal::Keys;
use super::{Done, file_type, write_all};

const CHUNK_BYTES: usize = 64 << 10;
const INTERRUPT_KEY: u8 = 3;
const END_OF_FILE_KEY: u8 = 4;
const SUSPEND_KEY: u8 = 26;

/// Standard input, when it can be looked at without being used up.
#[derive(Clone, Copy)]
pub(super) enum Source {
    File,
    Pipe,
    Socket,
}

impl Source {
    pub fn of_stdin() -> Option<Self> {
        match file_type(stdin()) {
            FileType::RegularFile if rustix::fs::tell(stdin()).is_ok() => Some(Self::File),
            FileType::Fifo => Some(Self::Pipe),
            FileType::Socket => Some(Self::Socket),
            _ => None,
        }
    }

    /// Takes from the caller only what the command has read, so that the rest of a script or of a `while read`
    /// loop survives it. A command that has read a whole chunk is taken to want everything, and gets it faster.
    pub fn copy_as_read(self, pipe: &OwnedFd, done: &Done) {
        // With room for one page, the pipe is writable only when it is empty.
        let mut exact = fcntl_setpipe_size(pipe, 1).is_ok();
        let (mut buffer, mut total) = (Vec::with_capacity(CHUNK_BYTES), 0);
        while done.wait(stdin(), PollFlags::IN) && done.wait(pipe, PollFlags::OUT) {
            let mut taken = match self.offer(pipe, &mut buffer) {
                Ok(count @ 1..) => count,
                Err(Errno::AGAIN) => continue,
                _ => return,
            };
            if exact {
                done.wait(pipe, PollFlags::OUT);
                let unread =
                    rustix::io::ioctl_fionread(pipe).ok().and_then(|unread| usize::try_from(unread).ok());
                taken = taken.saturating_sub(unread.unwrap_or(0));
            }
            if self.use_up(taken).is_err() {
                return;
            }
            total += taken;
            exact = exact && (total < CHUNK_BYTES || fcntl_setpipe_size(pipe, CHUNK_BYTES).is_err());
        }
    }

    /// Copies what fits into `pipe`, and leaves it in the input too.
    fn offer(self, pipe: &OwnedFd, buffer: &mut Vec<u8>) -> Result<usize> {
        buffer.clear();
        match self {
            Self::Pipe => return tee(stdin(), pipe, CHUNK_BYTES, SpliceFlags::NONBLOCK),
            Self::File => rustix::io::pread(stdin(), spare_capacity(buffer), rustix::fs::tell(stdin())?)?,
            Self::Socket => {
                rustix::net::recv(stdin(), spare_capacity(buffer), RecvFlags::PEEK | RecvFlags::DONTWAIT)?.0
            }
        };
        write(pipe, buffer)
    }

    fn use_up(self, mut count: usize) -> Result<()> {
        if let Self::File = self {
            return rustix::fs::seek(stdin(), SeekFrom::Current(count.try_into().map_err(|_| Errno::INVAL)?))
                .map(drop);
        }
        let mut discarded = vec![0; count];
        // The check keeps this from blocking when another reader has got there first.
        while count > 0 && rustix::io::ioctl_fionread(stdin())? > 0 {
            count -= read(stdin(), &mut discarded[..count])?;
        }
        Ok(())
    }
}

pub(super) fn copy_all(from: BorrowedFd<'_>, pipe: &OwnedFd, done: &Done) {
    let mut buffer = Vec::with_capacity(CHUNK_BYTES);
    while done.wait(from, PollFlags::IN)
        && matches!(read(from, spare_capacity(&mut buffer)), Ok(1..))
        && write_all(pipe, &buffer).is_ok()
    {
        buffer.clear();
    }
}

pub(super) fn copy_keys(keyboard: BorrowedFd<'_>, terminal: &OwnedFd, done: &Done, keys: &Keys) {
    let mut buffer = [0; 4096];
    while done.wait(keyboard, PollFlags::IN) {
        let typed = match read(keyboard, &mut buffer) {
            Ok(0) if rustix::termios::isatty(keyboard) => &[END_OF_FILE_KEY][..],
            Ok(0) => return,
            Ok(count) => &buffer[..count],
            // EIO while Cofferdam is in the background.
            Err(_) => {
                std::thread::sleep(Duration::from_millis(100));
                continue;
            }
        };
        keys.suspend_typed.fetch_or(typed.contains(&SUSPEND_KEY), Ordering::SeqCst);
        keys.interrupt_typed.fetch_or(typed.contains(&INTERRUPT_KEY), Ordering::SeqCst);
        if write_all(terminal, typed).is_err() {
            return;
        }
    }
}
