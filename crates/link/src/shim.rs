//! The host's end of the link. It takes the guest to be hostile, and to the supervisor it is the agent.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::{Duration, Instant};

use cofferdam_wire::agent::{Event, MAX_LOOK_UPS, Purpose, Request, Streams};
use cofferdam_wire::{Channel, ChannelError, Message};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use serde::{Deserialize, Serialize};

use crate::{CHANGES, FIRST_CONNECTION, Flow, FromGuest, MAX_CONNECTIONS, Mux, ToGuest, flows};

/// The name of this role.
pub const ROLE: &str = "shim";

/// A running guest speaks twice a second.
const SILENCE: Duration = Duration::from_secs(30);
const TICK: Duration = Duration::from_secs(1);

/// The supervisor's first message. It carries the link, and then the file for the guest's changes, if any.
#[derive(Serialize, Deserialize)]
pub struct Configuration {
    pub setup: Vec<u8>,
    /// The descriptor is a listener, to which the VMM will connect.
    pub listens: bool,
}

impl Message for Configuration {
    const MAX_BYTES: usize = ToGuest::MAX_BYTES;
}

type Result<T> = std::result::Result<T, ChannelError>;

/// The role's entry point. Its one descriptor is the channel to the supervisor.
pub fn main(mut fds: Vec<OwnedFd>) -> i32 {
    let Some(supervisor) = fds.pop().map(Channel::<Event, Configuration>::new) else { return 1 };
    let Ok((configuration, fds)) = supervisor.receive_with() else { return 1 };
    let supervisor = supervisor.retype();
    let last = match serve(&supervisor, configuration, fds) {
        Ok(last) => last,
        Err(ChannelError::Closed) => return 0,
        Err(ChannelError::TimedOut) => {
            Event::Failed(format!("the guest has been silent for {} s", SILENCE.as_secs()))
        }
        Err(error @ (ChannelError::Malformed | ChannelError::TooLong { .. })) => {
            Event::Malformed(error.to_string())
        }
        Err(error) => Event::Failed(format!("the guest's channel failed: {error}")),
    };
    i32::from(supervisor.send(&last).is_err())
}

struct Shim<'a> {
    supervisor: &'a Channel<Event, Request>,
    mux: Mux<ToGuest, FromGuest>,
    /// Known from the start of the command until the guest is ready.
    streams: Option<Streams>,
    /// Known once the guest is ready.
    proxy: Option<SocketAddr>,
    /// Refused calls and look-ups. A guest may have only so many, so the answers cannot pile up.
    unanswered: usize,
}

fn serve(
    supervisor: &Channel<Event, Request>,
    configuration: Configuration,
    fds: Vec<OwnedFd>,
) -> Result<Event> {
    let mut fds = fds.into_iter();
    let mut link = fds.next().ok_or(ChannelError::Malformed)?;
    if configuration.listens {
        link = UnixListener::from(link).accept()?.0.into();
    }
    let mut shim = Shim { supervisor, mux: Mux::new(link)?, streams: None, proxy: None, unanswered: 0 };
    fds.try_for_each(|changes| shim.mux.add(CHANGES, changes, false, true))?;
    shim.mux.send(&ToGuest::Setup(configuration.setup))?;
    let last = shim.attend();
    // What the guest wrote before its end still reaches the caller.
    while !shim.mux.is_quiet_below(FIRST_CONNECTION, false) {
        shim.mux.turn([], false, TICK)?;
    }
    last
}

impl Shim<'_> {
    fn attend(&mut self) -> Result<Event> {
        let mut silence = Duration::ZERO;
        loop {
            let before = Instant::now();
            let [asked] = self.mux.turn([Some(self.supervisor.as_fd())], true, TICK)?;
            // A longer turn means that the shim was frozen along with the guest.
            silence += before.elapsed().min(2 * TICK);
            if asked {
                let request = self.supervisor.receive()?;
                if let Request::Start(command) = &request {
                    self.streams = Some(command.streams);
                }
                self.unanswered = self
                    .unanswered
                    .saturating_sub(matches!(request, Request::Proceed | Request::Ports(_)).into());
                self.mux.send(&ToGuest::Request(request))?;
            }
            while let Some(message) = self.mux.next_message()? {
                match message {
                    FromGuest::Event(Event::Ready) => self.ready()?,
                    FromGuest::Event(last @ (Event::Ended(_) | Event::Failed(_) | Event::Malformed(_))) => {
                        return Ok(last);
                    }
                    FromGuest::Event(question @ (Event::Refused(_) | Event::LookUp(_)))
                        if self.unanswered <= MAX_LOOK_UPS =>
                    {
                        self.unanswered += 1;
                        self.supervisor.send(&question)?;
                    }
                    FromGuest::Event(Event::Refused(_) | Event::LookUp(_) | Event::Stream(_)) => {
                        return Err(ChannelError::Malformed);
                    }
                    FromGuest::Stream(id, purpose) => self.pass_stream(id, purpose)?,
                    FromGuest::Event(event) => self.supervisor.send(&event)?,
                    FromGuest::Connect(id) => self.connect(id)?,
                    FromGuest::Alive => {}
                }
                silence = Duration::ZERO;
            }
            // The supervisor bounds the boot.
            if self.proxy.is_some() && silence > SILENCE {
                return Err(ChannelError::TimedOut);
            }
        }
    }

    fn ready(&mut self) -> Result<()> {
        let streams = self.streams.take().ok_or(ChannelError::Malformed)?;
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        rustix::net::listen(&listener, 4096)?;
        self.proxy = Some(listener.local_addr()?);
        let mut outer = vec![OwnedFd::from(listener)];
        for (id, flow) in flows(&streams) {
            let (ours, theirs): (OwnedFd, OwnedFd) = match flow {
                Flow::Both => UnixStream::pair().map(|(ours, theirs)| (ours.into(), theirs.into()))?,
                Flow::In => io::pipe().map(|(reader, writer)| (reader.into(), writer.into()))?,
                Flow::Out => io::pipe().map(|(reader, writer)| (writer.into(), reader.into()))?,
            };
            self.mux.add(id, ours, flow != Flow::Out, flow != Flow::In)?;
            outer.push(theirs);
        }
        self.supervisor.send_with(&Event::Ready, &outer.iter().map(AsFd::as_fd).collect::<Vec<_>>())
    }

    fn pass_stream(&mut self, id: u32, purpose: Purpose) -> Result<()> {
        self.proxy.filter(|_| id >= FIRST_CONNECTION).ok_or(ChannelError::Malformed)?;
        let Some(Ok((ours, theirs))) = (self.mux.stream_count() < 2 * MAX_CONNECTIONS).then(UnixStream::pair)
        else {
            self.mux.reject(id);
            return Ok(());
        };
        self.mux.add(id, ours.into(), true, true)?;
        self.supervisor.send_with(&Event::Stream(purpose), &[theirs.as_fd()])
    }

    fn connect(&mut self, id: u32) -> Result<()> {
        let proxy = self.proxy.filter(|_| id >= FIRST_CONNECTION).ok_or(ChannelError::Malformed)?;
        let dial = || {
            let socket = rustix::net::socket_with(
                AddressFamily::INET,
                SocketType::STREAM,
                SocketFlags::NONBLOCK,
                None,
            )?;
            rustix::net::sockopt::set_tcp_nodelay(&socket, true)?;
            match rustix::net::connect(&socket, &proxy) {
                Ok(()) | Err(Errno::INPROGRESS) => Ok(socket),
                Err(errno) => Err(errno),
            }
        };
        // The guest may have closed streams that are still draining here.
        match (self.mux.stream_count() < 2 * MAX_CONNECTIONS).then(dial) {
            Some(Ok(socket)) => self.mux.add(id, socket, true, true)?,
            _ => self.mux.reject(id),
        }
        Ok(())
    }
}
