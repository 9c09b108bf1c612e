//! Length-prefixed messages, with descriptors, over a Unix stream socket.

use std::io;
use std::io::{IoSlice, IoSliceMut};
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

const MAX_DESCRIPTORS: usize = 16;
const CONTROL_BYTES: usize = rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS));

/// A type that may cross a [`Channel`].
pub trait Message: Serialize + DeserializeOwned {
    /// The longest encoding that a receiver allocates for.
    const MAX_BYTES: usize;
}

#[derive(Debug, thiserror::Error)]
pub enum ChannelError {
    #[error("the other process has gone")]
    Closed,
    #[error("the other process did not answer in time")]
    TimedOut,
    #[error("a message of {size} bytes is over the limit of {limit}")]
    TooLong { size: usize, limit: usize },
    #[error("a message is malformed")]
    Malformed,
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl From<Errno> for ChannelError {
    fn from(errno: Errno) -> Self {
        match errno {
            Errno::PIPE | Errno::CONNRESET => Self::Closed,
            other => Self::Io(other.into()),
        }
    }
}

/// One end of a connection that sends `Out` and receives `In`. After an error it is unusable.
pub struct Channel<Out, In> {
    socket: OwnedFd,
    patience: Option<Duration>,
    types: PhantomData<fn(Out) -> In>,
}

impl<Out: Message, In: Message> Channel<Out, In> {
    /// A channel that waits for its peer without limit, as suits the less trusted end.
    pub fn new(socket: OwnedFd) -> Self {
        Self { socket, patience: None, types: PhantomData }
    }

    /// A new channel, and the socket for its other end.
    pub fn pair() -> io::Result<(Self, OwnedFd)> {
        let (ours, theirs) = UnixStream::pair()?;
        Ok((Self::new(ours.into()), theirs.into()))
    }

    /// The same connection, for the messages of its next phase.
    pub fn retype<NewOut, NewIn>(self) -> Channel<NewOut, NewIn> {
        Channel { socket: self.socket, patience: self.patience, types: PhantomData }
    }

    /// Limits how long any one message may take to send or to arrive.
    #[must_use]
    pub fn with_patience(self, patience: Duration) -> Self {
        Self { patience: Some(patience), ..self }
    }

    pub fn send(&self, message: &Out) -> Result<(), ChannelError> {
        self.send_with(message, &[])
    }

    pub fn send_with(&self, message: &Out, fds: &[BorrowedFd<'_>]) -> Result<(), ChannelError> {
        let mut frame = postcard::to_extend(message, vec![0; 4]).map_err(io::Error::other)?;
        let size = frame.len() - 4;
        let length = u32::try_from(size).ok().filter(|_| size <= Out::MAX_BYTES);
        let length = length.ok_or(ChannelError::TooLong { size, limit: Out::MAX_BYTES })?;
        frame[..4].copy_from_slice(&length.to_le_bytes());

        let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !fds.is_empty() && !control.push(SendAncillaryMessage::ScmRights(fds)) {
            return Err(ChannelError::Malformed);
        }
        let deadline = self.deadline();
        let mut rest = frame.as_slice();
        while !rest.is_empty() {
            let flags = SendFlags::NOSIGNAL | SendFlags::DONTWAIT;
            match sendmsg(&self.socket, &[IoSlice::new(rest)], &mut control, flags) {
                Ok(sent) => {
                    rest = &rest[sent..];
                    control.clear();
                }
                Err(Errno::AGAIN | Errno::INTR) => self.wait(PollFlags::OUT, deadline)?,
                Err(errno) => return Err(errno.into()),
            }
        }
        Ok(())
    }

    /// Receives a message, and closes any descriptors that came with it.
    pub fn receive(&self) -> Result<In, ChannelError> {
        self.receive_with().map(|(message, _)| message)
    }

    pub fn receive_with(&self) -> Result<(In, Vec<OwnedFd>), ChannelError> {
        let deadline = self.deadline();
        let mut fds = Vec::new();
        let mut header = [0; 4];
        self.fill(&mut header, &mut fds, deadline)?;
        let size = u32::from_le_bytes(header) as usize;
        if size > In::MAX_BYTES {
            return Err(ChannelError::TooLong { size, limit: In::MAX_BYTES });
        }
        let mut body = vec![0; size];
        self.fill(&mut body, &mut fds, deadline)?;
        match postcard::take_from_bytes(&body) {
            Ok((message, [])) => Ok((message, fds)),
            _ => Err(ChannelError::Malformed),
        }
    }

    fn fill(
        &self,
        mut buffer: &mut [u8],
        fds: &mut Vec<OwnedFd>,
        deadline: Option<Instant>,
    ) -> Result<(), ChannelError> {
        while !buffer.is_empty() {
            let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
            let mut control = RecvAncillaryBuffer::new(&mut space);
            let flags = RecvFlags::CMSG_CLOEXEC | RecvFlags::DONTWAIT;
            let received = match recvmsg(&self.socket, &mut [IoSliceMut::new(buffer)], &mut control, flags) {
                Ok(received) => received,
                Err(Errno::AGAIN | Errno::INTR) => {
                    self.wait(PollFlags::IN, deadline)?;
                    continue;
                }
                Err(errno) => return Err(errno.into()),
            };
            for message in control.drain() {
                if let RecvAncillaryMessage::ScmRights(rights) = message {
                    fds.extend(rights);
                }
            }
            if fds.len() > MAX_DESCRIPTORS || received.flags.contains(ReturnFlags::CTRUNC) {
                return Err(ChannelError::Malformed);
            }
            if received.bytes == 0 {
                return Err(ChannelError::Closed);
            }
            buffer = &mut buffer[received.bytes..];
        }
        Ok(())
    }

    fn deadline(&self) -> Option<Instant> {
        self.patience.map(|patience| Instant::now() + patience)
    }

    fn wait(&self, events: PollFlags, deadline: Option<Instant>) -> Result<(), ChannelError> {
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let left = left.map(Timespec::try_from).transpose().map_err(io::Error::other)?;
        match poll(&mut [PollFd::new(&self.socket, events)], left.as_ref()) {
            Ok(0) => Err(ChannelError::TimedOut),
            Ok(_) | Err(Errno::INTR) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }
}

impl<Out, In> AsFd for Channel<Out, In> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::init::{Event, Request};

    fn host_and_raw_peer() -> (Channel<Request, Event>, UnixStream) {
        let (host, peer) = Channel::pair().unwrap();
        (host.with_patience(Duration::from_millis(50)), peer.into())
    }

    #[test]
    fn carries_messages_and_descriptors() {
        let (host, peer) = host_and_raw_peer();
        let init = Channel::<Event, Request>::new(peer.into());
        let (mut reader, writer) = io::pipe().unwrap();
        init.send_with(&Event::Ready, &[writer.as_fd()]).unwrap();
        init.send(&Event::Suspended).unwrap();
        drop((init, writer));

        let (event, mut fds) = host.receive_with().unwrap();
        assert_eq!((event, fds.len()), (Event::Ready, 1));
        std::fs::File::from(fds.remove(0)).write_all(b"hello").unwrap();
        let mut text = String::new();
        reader.read_to_string(&mut text).unwrap();
        assert_eq!(text, "hello");
        assert_eq!(host.receive().unwrap(), Event::Suspended);
        assert!(matches!(host.receive(), Err(ChannelError::Closed)));
    }

    #[test]
    fn refuses_an_oversized_message_before_reading_it() {
        let (host, mut peer) = host_and_raw_peer();
        peer.write_all(&u32::MAX.to_le_bytes()).unwrap();
        assert!(matches!(host.receive(), Err(ChannelError::TooLong { .. })));
    }

    #[test]
    fn gives_up_on_half_a_message() {
        let (host, mut peer) = host_and_raw_peer();
        peer.write_all(&[9, 0, 0, 0, 1]).unwrap();
        assert!(matches!(host.receive(), Err(ChannelError::TimedOut)));
    }

    #[test]
    fn gives_up_on_a_peer_that_does_not_read() {
        let (host, _peer) = host_and_raw_peer();
        let error = (0..100_000).find_map(|_| host.send(&Request::Go).err());
        assert!(matches!(error, Some(ChannelError::TimedOut)));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn any_body_decodes_or_is_malformed(body in prop::collection::vec(prop_oneof![0..4u8, any::<u8>()], 0..12)) {
            let (host, mut peer) = host_and_raw_peer();
            peer.write_all(&u32::try_from(body.len()).unwrap().to_le_bytes()).unwrap();
            peer.write_all(&body).unwrap();
            prop_assert!(matches!(host.receive(), Ok(_) | Err(ChannelError::Malformed)));
        }
    }
}
