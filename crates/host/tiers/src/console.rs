//! What a VMM or runsc prints.

use std::cell::OnceCell;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::mpsc;
use std::time::Duration;

use cofferdam_policy::printable;

const TAIL_BYTES: usize = 16 << 10;
const TAIL_LINES: usize = 15;

/// The end of what a jailed program printed. The rest is read and dropped.
pub struct Console(mpsc::Receiver<Vec<u8>>, OnceCell<Vec<u8>>);

impl Console {
    pub fn open() -> io::Result<(Self, OwnedFd)> {
        let ((mut ours, theirs), (sender, receiver)) = (UnixStream::pair()?, mpsc::channel());
        std::thread::Builder::new().spawn(move || {
            // This thread starts before the supervisor takes over its signals, and must not receive them.
            let _ = cofferdam_sys::signal::block_all();
            let (mut tail, mut buffer) = (Vec::new(), [0; 4096]);
            while let Ok(count @ 1..) = ours.read(&mut buffer) {
                tail.extend_from_slice(&buffer[..count]);
                tail.drain(..tail.len().saturating_sub(TAIL_BYTES));
            }
            sender.send(tail)
        })?;
        Ok((Self(receiver, OnceCell::new()), theirs.into()))
    }

    /// Call it once the program has been stopped.
    pub fn bytes(&self) -> &[u8] {
        self.1.get_or_init(|| self.0.recv_timeout(Duration::from_secs(5)).unwrap_or_default())
    }

    /// As lines to follow an error, safe for a terminal.
    pub fn tail(&self) -> String {
        let lines: Vec<_> = self
            .bytes()
            .split(|byte| *byte == b'\n')
            .map(<[u8]>::trim_ascii)
            .filter(|line| !line.is_empty())
            .collect();
        // A panic's reason comes before its long trace.
        let (head, last) = lines.split_at(lines.len().saturating_sub(TAIL_LINES));
        let reasons = head
            .iter()
            .filter(|line| line.starts_with(b"cofferdam: ") || line.windows(5).any(|word| word == b"panic"));
        reasons.take(3).chain(last).map(|line| format!("\n  | {}", printable(line, 200))).collect()
    }
}
