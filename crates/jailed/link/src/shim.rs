//! The host's end of the link. It takes the guest to be hostile, and to the supervisor it is init.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use cofferdam_wire::init::{Event, MAX_LOOK_UPS, Purpose, Request};
use cofferdam_wire::job::{JobEvent, JobId};
use cofferdam_wire::{Channel, ChannelError, Message};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use serde::{Deserialize, Serialize};

use crate::jobs::Jobs;
use crate::{CHANGES, FIRST_CONNECTION, Flow, FromGuest, Greeting, MAX_CONNECTIONS, Mux, Present, ToGuest};

/// The name of this role.
pub const ROLE: &str = "shim";

/// A running guest speaks twice a second.
const SILENCE: Duration = Duration::from_secs(30);
const TICK: Duration = Duration::from_secs(1);
/// A connection that the guest makes just as a snapshot ends may be cut too.
const MAX_GREETINGS: usize = 8;

/// The supervisor's first message. It carries the link, the stream to the gate if `mirrors`, and the file for the guest's
/// changes, if any.
#[derive(Serialize, Deserialize)]
pub struct Configuration {
    /// With none, only report that the guest has parked.
    pub greeting: Option<Greeting>,
    /// The guest is booting, and so has yet to park.
    pub is_cold: bool,
    /// The descriptor is a listener, to which the VMM will connect.
    pub listens: bool,
    pub mirrors: bool,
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

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Running,
    /// The guest is yet to say that it has parked.
    Parking,
    Parked,
}

struct Shim<'a> {
    supervisor: &'a Channel<Event, Request>,
    mux: Mux<ToGuest, FromGuest>,
    /// Where the VMM connects anew after each snapshot.
    listener: Option<UnixListener>,
    phase: Phase,
    /// Known once the guest is ready.
    proxy: Option<SocketAddr>,
    /// Refused calls and look-ups. A guest may have only so many, so the answers cannot pile up.
    unanswered: usize,
    jobs: Jobs,
}

fn serve(
    supervisor: &Channel<Event, Request>,
    configuration: Configuration,
    fds: Vec<OwnedFd>,
) -> Result<Event> {
    let mut fds = fds.into_iter();
    let (link, listener) = match fds.next().ok_or(ChannelError::Malformed)? {
        fd if configuration.listens => {
            let listener = UnixListener::from(fd);
            (listener.accept()?.0.into(), Some(listener))
        }
        fd => (fd, None),
    };
    let mut shim = Shim {
        supervisor,
        mux: Mux::new(link)?,
        listener,
        phase: Phase::Parked,
        proxy: None,
        unanswered: 0,
        jobs: Jobs::default(),
    };
    shim.mux.park();
    if configuration.mirrors {
        shim.mux.add(crate::MIRROR, fds.next().ok_or(ChannelError::Malformed)?, true, true)?;
    }
    fds.try_for_each(|changes| shim.mux.add(CHANGES, changes, false, true))?;
    if configuration.is_cold && !matches!(shim.hear(None)?, FromGuest::Event(Event::Parked)) {
        return Err(ChannelError::Malformed);
    }
    let Some(greeting) = configuration.greeting else {
        // The link must stay open while the guest is saved.
        supervisor.send(&Event::Parked)?;
        return supervisor.receive().and(Err(ChannelError::Closed));
    };
    shim.greet(&greeting, false)?;
    let last = shim.attend();
    // What the guest wrote before its end still reaches the caller.
    while !shim.mux.has_written(0..FIRST_CONNECTION) {
        shim.mux.turn([], false, TICK)?;
    }
    last
}

impl Shim<'_> {
    /// The next message. With no deadline, the supervisor bounds the wait.
    fn hear(&mut self, deadline: Option<Instant>) -> Result<FromGuest> {
        loop {
            match self.mux.next_message()? {
                Some(message) => return Ok(message),
                None if deadline.is_some_and(|deadline| Instant::now() > deadline) => {
                    return Err(ChannelError::TimedOut);
                }
                None => drop(self.mux.turn([], true, TICK)?),
            }
        }
    }

    /// With `is_cut`, a snapshot may have cut a link that the VMM made, so the guest must make another.
    fn greet(&mut self, greeting: &Greeting, mut is_cut: bool) -> Result<()> {
        let deadline = matches!(greeting, Greeting::Wake).then(|| Instant::now() + SILENCE);
        for _ in 0..MAX_GREETINGS {
            if let Some(listener) = self.listener.as_ref().filter(|_| is_cut) {
                self.mux.hang_up();
                let patience = rustix::event::Timespec::try_from(SILENCE).map_err(io::Error::other)?;
                if poll(&mut [PollFd::new(listener, PollFlags::IN)], Some(&patience))? == 0 {
                    return Err(ChannelError::TimedOut);
                }
                self.mux.reconnect(listener.accept()?.0.into())?;
            }
            let mut present = Present {
                time: SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default(),
                seed: [0; 32],
            };
            rustix::rand::getrandom(&mut present.seed, rustix::rand::GetRandomFlags::empty())?;
            self.mux.send_ahead(&ToGuest::Greeting(greeting.clone(), present))?;
            match self.hear(deadline) {
                Ok(FromGuest::Awake) => {
                    self.mux.unpark();
                    self.phase = Phase::Running;
                    return Ok(());
                }
                Ok(_) => return Err(ChannelError::Malformed),
                Err(ChannelError::Closed) if self.listener.is_some() => is_cut = true,
                Err(error) => return Err(error),
            }
        }
        Err(ChannelError::Closed)
    }

    fn attend(&mut self) -> Result<Event> {
        let mut silence = Duration::ZERO;
        loop {
            while let Some(message) = self.mux.next_message()? {
                if let Some(last) = self.pass_on(message)? {
                    return Ok(last);
                }
                silence = Duration::ZERO;
            }
            self.jobs
                .take_due(|ids| self.mux.has_written(ids))
                .iter()
                .try_for_each(|event| self.supervisor.send(event))?;
            // The supervisor bounds the boot, and a snapshot.
            if self.proxy.is_none() || self.phase != Phase::Running {
                silence = Duration::ZERO;
            } else if silence > SILENCE {
                return Err(ChannelError::TimedOut);
            }
            let before = Instant::now();
            let [asked] =
                self.mux.turn([Some(self.supervisor.as_fd())], self.phase != Phase::Parked, TICK)?;
            // A longer turn means that the shim was frozen along with the guest.
            silence += before.elapsed().min(2 * TICK);
            if asked {
                self.obey(self.supervisor.receive()?)?;
            }
        }
    }

    fn obey(&mut self, request: Request) -> Result<()> {
        self.jobs.note(&request);
        match &request {
            Request::Proceed | Request::Ports(_) => self.unanswered = self.unanswered.saturating_sub(1),
            Request::Wake => {
                self.greet(&Greeting::Wake, true)?;
                return self.supervisor.send(&Event::Awake);
            }
            Request::Park => {
                self.mux.send(&ToGuest::Request(request))?;
                self.mux.park();
                self.phase = Phase::Parking;
                return Ok(());
            }
            _ => {}
        }
        self.mux.send(&ToGuest::Request(request))
    }

    /// Returns the guest's last event, if this is it.
    fn pass_on(&mut self, message: FromGuest) -> Result<Option<Event>> {
        match message {
            FromGuest::Event(Event::Ready) if self.proxy.is_none() => self.ready()?,
            FromGuest::Event(last @ (Event::Ended(_) | Event::Failed(_) | Event::Malformed(_))) => {
                return Ok(Some(last));
            }
            FromGuest::Event(question @ (Event::Refused(_) | Event::LookUp(_)))
                if self.unanswered <= MAX_LOOK_UPS =>
            {
                self.unanswered += 1;
                self.supervisor.send(&question)?;
            }
            FromGuest::Event(Event::Parked) if self.phase == Phase::Parking => {
                self.phase = Phase::Parked;
                self.supervisor.send(&Event::Parked)?;
            }
            FromGuest::Awake
            | FromGuest::Event(
                Event::Ready
                | Event::Parked
                | Event::Awake
                | Event::Refused(_)
                | Event::LookUp(_)
                | Event::Stream(_)
                | Event::Job(_, JobEvent::Started { .. }),
            ) => return Err(ChannelError::Malformed),
            FromGuest::Event(Event::Job(job, last)) => drop(self.jobs.end(job, last)),
            FromGuest::Started { job, pid, first } => self.start_job(job, pid, first)?,
            FromGuest::Stream(id, purpose) => self.pass_stream(id, purpose)?,
            FromGuest::Event(event) => self.supervisor.send(&event)?,
            FromGuest::Connect(id) => self.connect(id)?,
            FromGuest::Alive => {}
        }
        Ok(None)
    }

    fn ready(&mut self) -> Result<()> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        rustix::net::listen(&listener, 4096)?;
        self.proxy = Some(listener.local_addr()?);
        self.announce(&Event::Ready, vec![listener.into()], self.jobs.main.clone())
    }

    fn start_job(&mut self, job: JobId, pid: u32, first: u32) -> Result<()> {
        let streams = self
            .jobs
            .start(job, first)
            .filter(|_| first >= FIRST_CONNECTION)
            .ok_or(ChannelError::Malformed)?;
        self.announce(&Event::Job(job, JobEvent::Started { pid }), Vec::new(), streams)
    }

    /// Sends `event` with `outer`, and then the outer end of each of these standard streams.
    fn announce(&mut self, event: &Event, mut outer: Vec<OwnedFd>, streams: Vec<(u32, Flow)>) -> Result<()> {
        for (id, flow) in streams {
            let (ours, theirs): (OwnedFd, OwnedFd) = match flow {
                Flow::Both => UnixStream::pair().map(|(ours, theirs)| (ours.into(), theirs.into()))?,
                Flow::In => io::pipe().map(|(reader, writer)| (reader.into(), writer.into()))?,
                Flow::Out => io::pipe().map(|(reader, writer)| (writer.into(), reader.into()))?,
            };
            self.mux.add(id, ours, flow != Flow::Out, flow != Flow::In)?;
            outer.push(theirs);
        }
        self.supervisor.send_with(event, &outer.iter().map(AsFd::as_fd).collect::<Vec<_>>())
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
