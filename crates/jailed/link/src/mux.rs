//! Messages and flow-controlled streams over one descriptor, in one thread, in bounded memory.
//!
//! A frame is a kind, a stream number and a count, and then that many bytes if it is a message or data.

use std::collections::{BTreeMap, VecDeque};
use std::marker::PhantomData;
use std::ops::Range;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::Duration;

use cofferdam_wire::{ChannelError, Message, Sinks};
use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, read, write};

const HEADER_BYTES: usize = 9;
const CHUNK_BYTES: usize = 32 << 10;
/// How far a sender may run ahead of the stream's reader.
const WINDOW_BYTES: usize = 256 << 10;
/// With this much unsent, streams are not read. With four times as much, nor is the link.
const BACKLOG_BYTES: usize = 256 << 10;

/// More than a pipe holds.
const DRAIN_BYTES: usize = 2 << 20;

const MESSAGE: u8 = 0;
const DATA: u8 = 1;
/// The receiver has passed on this many bytes.
const CREDIT: u8 = 2;
/// The sender has no more.
const END: u8 = 3;
/// The receiver wants no more.
const REFUSE: u8 = 4;

type Result<T> = std::result::Result<T, ChannelError>;

struct Stream {
    fd: OwnedFd,
    sending: bool,
    /// Its writer has ended, so it ends when it runs dry, or after this many bytes more.
    draining: Option<usize>,
    credit: usize,
    receiving: bool,
    peer_ended: bool,
    received: VecDeque<u8>,
}

pub struct Mux<Out, In> {
    link: OwnedFd,
    outbox: VecDeque<u8>,
    /// While parked, how much of the outbox may still be sent.
    gate: Option<usize>,
    inbox: Vec<u8>,
    streams: BTreeMap<u32, Stream>,
    pub(crate) sinks: Sinks,
    types: PhantomData<fn(Out) -> In>,
}

fn push(outbox: &mut VecDeque<u8>, kind: u8, id: u32, count: usize, bytes: &[u8]) {
    outbox.push_back(kind);
    outbox.extend(id.to_le_bytes());
    outbox.extend(u32::try_from(count).unwrap_or(u32::MAX).to_le_bytes());
    outbox.extend(bytes);
}

/// `None` if the call would have blocked.
fn attempt(result: rustix::io::Result<usize>) -> Option<rustix::io::Result<usize>> {
    Some(result).filter(|result| !matches!(result, Err(Errno::AGAIN | Errno::INTR)))
}

impl<Out: Message, In: Message> Mux<Out, In> {
    pub fn new(link: OwnedFd) -> Result<Self> {
        rustix::io::ioctl_fionbio(&link, true)?;
        Ok(Self {
            link,
            outbox: VecDeque::new(),
            gate: None,
            inbox: Vec::new(),
            streams: BTreeMap::new(),
            sinks: Sinks::default(),
            types: PhantomData,
        })
    }

    pub fn send(&mut self, message: &Out) -> Result<()> {
        let bytes = postcard::to_stdvec(message).map_err(|_| ChannelError::Malformed)?;
        push(&mut self.outbox, MESSAGE, 0, bytes.len(), &bytes);
        Ok(())
    }

    /// Holds back all that is sent from now on.
    pub(crate) fn park(&mut self) {
        self.gate = Some(self.outbox.len());
    }

    /// While parked, sends a message before what is held back.
    pub(crate) fn send_ahead(&mut self, message: &Out) -> Result<()> {
        let mut held = self.outbox.split_off(self.gate.unwrap_or(0));
        self.send(message)?;
        self.park();
        self.outbox.append(&mut held);
        Ok(())
    }

    pub(crate) fn unpark(&mut self) {
        self.gate = None;
    }

    /// While parked, goes on over a new connection.
    pub(crate) fn reconnect(&mut self, link: OwnedFd) -> Result<()> {
        rustix::io::ioctl_fionbio(&link, true)?;
        self.outbox.drain(..self.gate.replace(0).unwrap_or(0));
        (self.link, self.inbox) = (link, Vec::new());
        Ok(())
    }

    pub(crate) fn hang_up(&self) {
        let _ = rustix::net::shutdown(&self.link, rustix::net::Shutdown::Both);
    }

    /// While parked, closes every stream and drops what is held back.
    pub(crate) fn forget(&mut self) {
        self.streams.clear();
        self.outbox.truncate(self.gate.unwrap_or(0));
    }

    /// Sends what can be read from `fd`, or writes to it what arrives, or both. It is closed when all that is over.
    pub(crate) fn add(&mut self, id: u32, fd: OwnedFd, sending: bool, receiving: bool) -> Result<()> {
        rustix::io::ioctl_fionbio(&fd, true)?;
        let received = VecDeque::new();
        let stream = Stream {
            fd,
            sending,
            draining: None,
            credit: WINDOW_BYTES,
            receiving,
            peer_ended: false,
            received,
        };
        self.streams.insert(id, stream).map_or(Ok(()), |_| Err(ChannelError::Malformed))
    }

    /// Tells the other side that a stream which it opened will carry nothing.
    pub(crate) fn reject(&mut self, id: u32) {
        push(&mut self.outbox, END, id, 0, &[]);
        push(&mut self.outbox, REFUSE, id, 0, &[]);
    }

    pub(crate) fn stream_count(&self) -> usize {
        self.streams.len()
    }

    pub(crate) fn drain(&mut self, ids: Range<u32>) {
        self.streams.range_mut(ids).for_each(|(_, stream)| stream.draining = Some(DRAIN_BYTES));
    }

    /// Whether these streams have sent all that they had.
    pub(crate) fn has_sent(&self, ids: impl std::ops::RangeBounds<u32>) -> bool {
        self.streams.range(ids).all(|(_, stream)| !stream.sending)
    }

    /// Whether these streams have written all that they were given.
    pub(crate) fn has_written(&self, ids: Range<u32>) -> bool {
        self.streams.range(ids).all(|(_, stream)| stream.received.is_empty())
    }

    /// Acts on the frames that have arrived, up to and including the next message.
    pub fn next_message(&mut self) -> Result<Option<In>> {
        while let Some(&[kind, a, b, c, d, e, f, g, h]) = self.inbox.first_chunk::<HEADER_BYTES>() {
            let (id, count) = (u32::from_le_bytes([a, b, c, d]), u32::from_le_bytes([e, f, g, h]) as usize);
            let (limit, size) = match kind {
                MESSAGE => (In::MAX_BYTES, count),
                DATA => (CHUNK_BYTES, count),
                CREDIT | END | REFUSE => (WINDOW_BYTES, 0),
                _ => return Err(ChannelError::Malformed),
            };
            if count > limit {
                return Err(ChannelError::TooLong { size: count, limit });
            }
            let Some(body) = self.inbox.get(HEADER_BYTES..HEADER_BYTES + size) else { break };
            let mut message = None;
            // A frame for an unknown stream crossed with its closing.
            match (kind, self.streams.get_mut(&id)) {
                (MESSAGE, _) => {
                    message = Some(postcard::from_bytes(body).map_err(|_| ChannelError::Malformed)?)
                }
                (DATA, Some(stream)) if stream.received.len() + size > WINDOW_BYTES => {
                    return Err(ChannelError::Malformed);
                }
                (DATA, Some(stream)) if stream.receiving => stream.received.extend(body),
                (CREDIT, Some(stream)) => stream.credit = WINDOW_BYTES.min(stream.credit + count),
                (END, Some(stream)) => stream.peer_ended = true,
                (REFUSE, Some(stream)) => stream.sending = false,
                _ => {}
            }
            self.inbox.drain(..HEADER_BYTES + size);
            if message.is_some() {
                return Ok(message);
            }
        }
        Ok(None)
    }

    /// Waits until something can move or `timeout` passes, moves it, and says which of `others` are readable.
    /// Call it once `next_message` has run dry. With `listen` off the link is left alone, as when it has closed.
    pub fn turn<const N: usize>(
        &mut self,
        others: [Option<BorrowedFd<'_>>; N],
        listen: bool,
        timeout: Duration,
    ) -> Result<[bool; N]> {
        let closed_any = self.close_finished();
        let has_room = self.outbox.len() < BACKLOG_BYTES && self.gate.is_none();
        let interest = |reads: bool, writes: bool| {
            let mut flags = PollFlags::empty();
            flags.set(PollFlags::IN, reads);
            flags.set(PollFlags::OUT, writes);
            flags
        };
        let link = interest(listen && self.sendable() < 4 * BACKLOG_BYTES, listen && self.sendable() > 0);
        let mut wanted = vec![(std::os::fd::AsFd::as_fd(&self.link), link)];
        wanted.extend(self.streams.values().map(|stream| {
            (
                std::os::fd::AsFd::as_fd(&stream.fd),
                interest(has_room && stream.can_send(), !stream.received.is_empty()),
            )
        }));
        let mut polled: Vec<_> = wanted
            .iter()
            .filter(|(_, flags)| !flags.is_empty())
            .map(|(fd, flags)| PollFd::new(fd, *flags))
            .collect();
        polled.extend(others.iter().flatten().map(|fd| PollFd::new(fd, PollFlags::IN)));
        let hurry = closed_any
            || has_room && self.streams.values().any(|stream| stream.draining.is_some() && stream.can_send());
        let timeout = Timespec::try_from(if hurry { Duration::ZERO } else { timeout })
            .map_err(std::io::Error::other)?;
        rustix::io::retry_on_intr(|| poll(&mut polled, Some(&timeout)))?;
        let mut results = polled.iter().map(|fd| !fd.revents().is_empty());
        let ready: Vec<_> =
            wanted.iter().map(|(_, flags)| !flags.is_empty() && results.next() == Some(true)).collect();
        let others = others.map(|fd| fd.is_some() && results.next() == Some(true));

        for ((id, stream), ready) in self.streams.iter_mut().zip(&ready[1..]) {
            if *ready || stream.draining.is_some() {
                stream.pump(*id, &mut self.outbox, has_room);
            }
        }
        if ready[0] && link.contains(PollFlags::IN) {
            self.inbox.reserve(4 * CHUNK_BYTES);
            if attempt(read(&self.link, spare_capacity(&mut self.inbox))).transpose()? == Some(0) {
                return Err(ChannelError::Closed);
            }
        }
        if listen && self.sendable() > 0 {
            let (front, _) = self.outbox.as_slices();
            let front = &front[..front.len().min(self.sendable()).min(4 * CHUNK_BYTES)];
            // A closed link shows at the next read, after what is still to be read from it.
            let sent = attempt(write(&self.link, front)).map_or(0, |sent| sent.unwrap_or(front.len()));
            self.outbox.drain(..sent);
            self.gate = self.gate.map(|open| open - sent);
        }
        Ok(others)
    }

    fn sendable(&self) -> usize {
        self.gate.unwrap_or(self.outbox.len())
    }

    fn close_finished(&mut self) -> bool {
        let before = self.streams.len();
        let finished = self.streams.extract_if(.., |_, stream| {
            if stream.receiving && stream.peer_ended && stream.received.is_empty() {
                stream.receiving = false;
                let _ = rustix::net::shutdown(&stream.fd, rustix::net::Shutdown::Write);
            }
            !stream.sending && !stream.receiving
        });
        finished
            .filter(|(_, stream)| stream.draining.is_some())
            .for_each(|(_, stream)| self.sinks.add(stream.fd));
        self.streams.len() < before
    }
}

impl Stream {
    fn can_send(&self) -> bool {
        self.sending && self.credit > 0
    }

    fn pump(&mut self, id: u32, outbox: &mut VecDeque<u8>, has_room: bool) {
        if !self.received.is_empty() {
            match attempt(write(&self.fd, self.received.as_slices().0)) {
                None => {}
                Some(Ok(count)) => {
                    self.received.drain(..count);
                    push(outbox, CREDIT, id, count, &[]);
                }
                Some(Err(_)) => {
                    (self.receiving, self.received) = (false, VecDeque::new());
                    push(outbox, REFUSE, id, 0, &[]);
                }
            }
        }
        if has_room && self.can_send() {
            let mut buffer = [std::mem::MaybeUninit::uninit(); CHUNK_BYTES];
            match read(&self.fd, &mut buffer[..self.credit.min(CHUNK_BYTES)]) {
                Err(Errno::AGAIN | Errno::INTR) if self.draining.is_none() => {}
                Ok((bytes @ [_, ..], _)) if self.draining != Some(0) => {
                    self.draining = self.draining.map(|left| left.saturating_sub(bytes.len()));
                    self.credit -= bytes.len();
                    push(outbox, DATA, id, bytes.len(), bytes);
                }
                _ => {
                    self.sending = false;
                    push(outbox, END, id, 0, &[]);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::os::unix::net::UnixStream;

    use super::*;
    use crate::{FromGuest, ToGuest};

    const TICK: Duration = Duration::from_millis(10);

    /// What the host makes of a guest that sends `frame` over and over, on a stream that nobody reads.
    fn verdict(frame: (u8, usize, &[u8])) -> ChannelError {
        let ((link, mut guest), (stream, _unread)) =
            (UnixStream::pair().unwrap(), UnixStream::pair().unwrap());
        let mut host = Mux::<ToGuest, FromGuest>::new(link.into()).unwrap();
        host.add(1, stream.into(), false, true).unwrap();
        let mut bytes = VecDeque::new();
        push(&mut bytes, frame.0, 1, frame.1, frame.2);
        let round = |_| {
            guest.write_all(bytes.make_contiguous()).unwrap();
            host.turn([], true, TICK).and_then(|[]| host.next_message()).err()
        };
        (0..1000).find_map(round).unwrap()
    }

    #[test]
    fn a_hostile_guest_ends_the_link() {
        assert!(matches!(verdict((MESSAGE, usize::MAX, &[])), ChannelError::TooLong { .. }));
        assert!(matches!(verdict((DATA, CHUNK_BYTES + 1, &[])), ChannelError::TooLong { .. }));
        assert!(matches!(verdict((MESSAGE, 1, &[99])), ChannelError::Malformed));
        assert!(matches!(verdict((99, 0, &[])), ChannelError::Malformed));
        assert!(
            matches!(verdict((DATA, CHUNK_BYTES, &[0; CHUNK_BYTES])), ChannelError::Malformed),
            "past its window"
        );
    }

    #[test]
    fn a_stalled_stream_holds_up_no_other() {
        let (left, right) = UnixStream::pair().unwrap();
        let [[mut stalled, mut sender], [_unread, mut receiver]] =
            [(left, true), (right, false)].map(|(link, sending)| {
                let mut mux = Mux::<FromGuest, FromGuest>::new(link.into()).unwrap();
                let ends = [1, 2].map(|id| {
                    let (inner, outer) = UnixStream::pair().unwrap();
                    mux.add(id, inner.into(), sending, !sending).unwrap();
                    outer
                });
                std::thread::spawn(
                    move || while mux.next_message().is_ok() && mux.turn([], true, TICK).is_ok() {},
                );
                ends
            });
        let data: Vec<u8> = (0..=250).cycle().take(8 * WINDOW_BYTES).collect();
        let (first, second) = (data.clone(), data.clone());
        std::thread::spawn(move || stalled.write_all(&first));
        std::thread::spawn(move || sender.write_all(&second));
        let mut arrived = Vec::new();
        receiver.read_to_end(&mut arrived).unwrap();
        assert!(arrived == data);
    }
}
