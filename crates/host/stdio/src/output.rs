//! Copies one of the command's outputs to the caller.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::buffer::spare_capacity;
use rustix::event::PollFlags;
use rustix::io::Errno;

use super::terminal::ScreenFilter;
use super::{Done, write_all};

/// More than a pipe holds. A process that the command left behind may write for ever.
pub const LAST_BYTES: usize = 2 << 20;
const TAIL_BYTES: usize = 4 << 10;

pub(super) type Copied = (Vec<u8>, Option<OwnedFd>);

/// Returns the last bytes that passed, and `from` if a process may yet write to it. Once the caller has stopped reading, the command gets SIGPIPE.
pub(super) fn copy(
    from: OwnedFd,
    to: BorrowedFd<'_>,
    mut filter: Option<ScreenFilter>,
    done: &Done,
) -> io::Result<Copied> {
    let (mut buffer, mut tail) = (Vec::with_capacity(64 << 10), Vec::new());
    let (mut running, mut left) = (true, LAST_BYTES);
    while left > 0 {
        buffer.clear();
        match rustix::io::read(&from, spare_capacity(&mut buffer)) {
            Err(Errno::AGAIN) if running => running = done.wait(&from, PollFlags::IN),
            Err(Errno::AGAIN) => break,
            // A terminal's end of file is EIO.
            Ok(0) | Err(Errno::IO) => return Ok((tail, None)),
            Err(errno) => return Err(errno.into()),
            Ok(count) => {
                tail.extend_from_slice(&buffer[count.saturating_sub(TAIL_BYTES)..]);
                tail.drain(..tail.len().saturating_sub(TAIL_BYTES));
                match filter.as_mut().map_or_else(|| write_all(to, &buffer), |filter| filter.write(&buffer)) {
                    Err(error) if has_hung_up(&error, to) => return Ok((tail, None)),
                    result => result?,
                }
                running = running && !done.is_set();
                left = left.saturating_sub(if running { 0 } else { count });
            }
        }
    }
    Ok((tail, Some(from)))
}

fn has_hung_up(error: &io::Error, to: BorrowedFd<'_>) -> bool {
    match Errno::from_io_error(error) {
        Some(Errno::PIPE | Errno::CONNRESET) => true,
        // A terminal that has gone, or that is open only for reading.
        Some(Errno::IO | Errno::BADF) => super::file_type(to).is_char_device(),
        _ => false,
    }
}
