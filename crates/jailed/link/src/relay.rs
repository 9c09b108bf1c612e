//! The guest's end of the link. To init it is the host.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::net::TcpListener;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use cofferdam_wire::init::{Ending, Event, Limit, Purpose, Request};
use cofferdam_wire::job::{JobEvent, JobId, JobRequest, Transfer};
use cofferdam_wire::{Channel, ChannelError};

use crate::jobs::Jobs;
use crate::{CHANGES, FIRST_CONNECTION, Flow, FromGuest, Greeting, MAX_CONNECTIONS, Mux, Present, ToGuest};

const TICK: Duration = Duration::from_millis(500);

/// How many connections may wait for a stream.
const MAX_WAITING: usize = 3072;
/// What a relay needs with all those open.
pub const DESCRIPTORS: u64 = 4096;

/// The longest that a command waits for the two sides' files to agree. They still come to, afterwards.
const SETTLING_TIME: Duration = Duration::from_mins(4);

type Result<T> = std::result::Result<T, ChannelError>;
type Init = Channel<Request, Event>;
/// Makes the link anew, where a snapshot cuts it.
pub type Redial = fn() -> io::Result<OwnedFd>;

/// What the relay needs from the kind of guest that it runs in.
pub trait Machine {
    fn limits_hit(&mut self) -> Vec<Limit>;
    /// Ends the workload.
    fn finish(&mut self) -> io::Result<()>;

    /// A stream of the changes that await review, if the host has yet to see them.
    fn changes(&mut self) -> io::Result<Option<OwnedFd>> {
        Ok(None)
    }

    /// A job has ended, and what it wrote should outlast a crash.
    fn flush(&mut self) {}

    /// Holds the workload still for a snapshot.
    fn sleep(&mut self) -> io::Result<()> {
        Ok(())
    }

    /// Brings the machine up to date, and only then lets the workload go on.
    fn wake(&mut self, _: Present) -> io::Result<()> {
        Ok(())
    }
}

/// A guest's view of its workload's attempts.
pub trait Watcher {
    /// One of these is readable when there may be events.
    fn sources(&self) -> [Option<BorrowedFd<'_>>; 2];
    /// Never waits.
    fn events(&mut self) -> Vec<Event>;
    /// Lets the call of the last [`Event::Refused`] return.
    fn proceed(&mut self);
}

pub struct Relay {
    mux: Mux<FromGuest, ToGuest>,
    redial: Option<Redial>,
    reported: Vec<Limit>,
    last_word: Instant,
    next_id: u32,
    waiting: VecDeque<(OwnedFd, Purpose)>,
    egress: Option<TcpListener>,
    jobs: Jobs,
    /// What the host has yet to answer.
    look_ups: usize,
    has_refusal: bool,
    mirror: Option<Mirror>,
    /// What the host asked while the relay waited for the mirror.
    postponed: VecDeque<Request>,
}

/// The guest's mirror, as the relay asks things of it. It answers each request with a byte.
struct Mirror {
    requests: UnixStream,
    /// The request that waits until the two sides' files agree, and the one that ends the mirror then.
    words: [u8; 2],
    unanswered: usize,
}

fn mirror_ended() -> io::Error {
    io::Error::other("the guest's files no longer reach the host")
}

impl Mirror {
    fn hear(&mut self) -> io::Result<()> {
        let count @ 1.. = self.requests.read(&mut [0; 64]).unwrap_or(0) else { return Err(mirror_ended()) };
        self.unanswered = self.unanswered.saturating_sub(count);
        Ok(())
    }
}

impl Relay {
    /// Waits for the host's greeting, and returns the guest's description.
    pub fn connect(link: OwnedFd, redial: Option<Redial>) -> Result<(Self, Vec<u8>, Present)> {
        let mut relay = Self {
            mux: Mux::new(link)?,
            redial,
            reported: Vec::new(),
            last_word: Instant::now(),
            next_id: FIRST_CONNECTION,
            waiting: VecDeque::new(),
            egress: None,
            jobs: Jobs::default(),
            look_ups: 0,
            has_refusal: false,
            mirror: None,
            postponed: VecDeque::new(),
        };
        let (Greeting::Setup(setup), present) = relay.park()? else { return Err(ChannelError::Malformed) };
        Ok((relay, setup, present))
    }

    fn park(&mut self) -> Result<(Greeting, Present)> {
        self.tell(Event::Parked)?;
        self.mux.park();
        loop {
            match self.mux.next_message()? {
                Some(ToGuest::Greeting(greeting, present)) => {
                    if matches!(greeting, Greeting::Restored) {
                        self.mux.forget();
                    }
                    self.mux.send_ahead(&FromGuest::Awake)?;
                    self.mux.unpark();
                    return Ok((greeting, present));
                }
                Some(ToGuest::Request(_)) => return Err(ChannelError::Malformed),
                None => match (self.mux.turn([], true, TICK), self.redial) {
                    (Err(_), Some(redial)) => self.mux.reconnect(redial()?)?,
                    (turned, _) => drop(turned?),
                },
            }
        }
    }

    /// Carries `stream` to the gate, and returns once the guest's files are up to date.
    pub fn start_mirror(&mut self, stream: OwnedFd, requests: UnixStream, words: [u8; 2]) -> Result<()> {
        self.mux.add(crate::MIRROR, stream, true, true)?;
        self.mirror = Some(Mirror { requests, words, unanswered: 0 });
        self.ask_mirror(false, None)
    }

    /// Returns once the host has all of the guest's changes.
    pub fn finish_mirror(&mut self) -> Result<()> {
        self.ask_mirror(true, None)?;
        self.mirror = None;
        while !self.mux.has_sent(crate::MIRROR..) {
            self.idle()?;
        }
        Ok(())
    }

    fn ask_mirror(&mut self, is_last: bool, patience: Option<Duration>) -> Result<()> {
        let Some(mirror) = &mut self.mirror else { return Ok(()) };
        mirror.requests.write_all(&[mirror.words[usize::from(is_last)]]).map_err(|_| mirror_ended())?;
        mirror.unanswered += 1;
        let start = Instant::now();
        while mirror.unanswered > 0 && patience.is_none_or(|patience| start.elapsed() < patience) {
            while let Some(ToGuest::Request(request)) = self.mux.next_message()? {
                self.postponed.push_back(request);
            }
            if self.last_word.elapsed() >= TICK {
                self.last_word = Instant::now();
                self.mux.send(&FromGuest::Alive)?;
            }
            if self.mux.turn([Some(mirror.requests.as_fd())], true, TICK)? == [true] {
                mirror.hear()?;
            }
        }
        Ok(())
    }

    fn next_request(&mut self) -> Result<Option<Request>> {
        Ok(match self.postponed.pop_front() {
            Some(request) => Some(request),
            None => match self.mux.next_message()? {
                Some(ToGuest::Request(request)) => Some(request),
                _ => None,
            },
        })
    }

    /// Serves init to its end, and returns the event to send last.
    pub fn serve(
        &mut self,
        init: &Init,
        machine: &mut impl Machine,
        watcher: &mut impl Watcher,
    ) -> Result<Event> {
        let last = loop {
            while let Some(request) = self.next_request()? {
                self.obey(request, init, machine, watcher)?;
            }
            self.jobs
                .take_due(|ids| self.mux.has_sent(ids))
                .into_iter()
                .try_for_each(|event| self.tell(event))?;
            self.keep_alive(machine)?;
            while self.has_room()
                && let Some((connection, purpose)) = self.waiting.pop_front()
            {
                self.carry_for(purpose, Some(connection))?;
            }
            let listener = self.egress.as_ref().filter(|_| self.has_room()).map(AsFd::as_fd);
            let [calls, decoys] = watcher.sources();
            let mirror = self.mirror.as_ref().map(|mirror| mirror.requests.as_fd());
            let [spoke, connected, called, touched, is_answered] =
                self.mux.turn([Some(init.as_fd()), listener, calls, decoys, mirror], true, TICK)?;
            if let Some(mirror) = self.mirror.as_mut().filter(|_| is_answered) {
                mirror.hear()?;
            }
            if called || touched {
                self.report_attempts(watcher)?;
            }
            if let Some(Ok((connection, _))) =
                self.egress.as_ref().filter(|_| connected).map(TcpListener::accept)
            {
                let _ = connection.set_nodelay(true);
                self.carry(connection.into(), FromGuest::Connect)?;
            }
            match spoke.then(|| init.receive_with()) {
                None => {}
                Some(Ok((last @ (Event::Ended(_) | Event::Failed(_)), _))) => break last,
                Some(Ok((event, fds))) => self.pass_on(event, fds, machine)?,
                Some(Err(_)) if machine.limits_hit().contains(&Limit::Memory) => {
                    break Event::Ended(Ending::Signalled(9));
                }
                Some(Err(error)) => break Event::Failed(format!("init ended: {error}")),
            }
        };
        self.report_limits(machine)?;
        self.tell(Event::Finishing)?;
        machine.finish()?;
        self.report_attempts(watcher)?;
        self.mux.drain(0..FIRST_CONNECTION);
        self.finish_mirror()?;
        machine.changes()?.map_or(Ok(()), |changes| self.mux.add(CHANGES, changes, true, false))?;
        while !self.mux.has_sent(0..FIRST_CONNECTION) {
            self.keep_alive(machine)?;
            self.idle()?;
        }
        Ok(last)
    }

    fn obey(
        &mut self,
        request: Request,
        init: &Init,
        machine: &mut impl Machine,
        watcher: &mut impl Watcher,
    ) -> Result<()> {
        self.jobs.note(&request);
        match request {
            // A command sees what the host wrote before it.
            Request::Job(_, JobRequest::Start(_) | JobRequest::Detach(_))
            | Request::Transfer(_, Transfer::Pack(_)) => self.ask_mirror(false, Some(SETTLING_TIME))?,
            Request::Ports(_) => self.look_ups = self.look_ups.saturating_sub(1),
            Request::Proceed => {
                self.has_refusal = false;
                watcher.proceed();
                return Ok(());
            }
            Request::Transfer(id, Transfer::Changes) => {
                return self.carry_for(Purpose::Transfer(id), machine.changes().ok().flatten());
            }
            Request::Park => {
                machine.sleep()?;
                let (greeting, present) = self.park()?;
                machine.wake(present)?;
                if matches!(greeting, Greeting::Restored) {
                    (self.jobs, self.reported, self.waiting) = Default::default();
                    (0..std::mem::take(&mut self.look_ups))
                        .for_each(|_| drop(init.send(&Request::Ports(Vec::new()))));
                    std::mem::take(&mut self.has_refusal).then(|| watcher.proceed());
                    self.tell(Event::Ready)?;
                }
                return Ok(());
            }
            _ => {}
        }
        // An init that has gone says why when it is next read.
        let _ = init.send(&request);
        Ok(())
    }

    fn pass_on(&mut self, event: Event, mut fds: Vec<OwnedFd>, machine: &mut impl Machine) -> Result<()> {
        match event {
            Event::Ready => {
                let mut fds = fds.into_iter();
                self.egress = fds.next().map(TcpListener::from);
                self.egress.iter().try_for_each(|listener| listener.set_nonblocking(true))?;
                self.add_standard(self.jobs.main.clone(), fds)?;
            }
            Event::Stream(purpose) => return self.carry_for(purpose, fds.pop()),
            Event::Job(job, JobEvent::Started { pid }) => return self.start_job(job, pid, fds),
            Event::Job(job, last) => {
                machine.flush();
                self.ask_mirror(false, Some(SETTLING_TIME))?;
                self.report_limits(machine)?;
                self.jobs.end(job, last).into_iter().for_each(|ids| self.mux.drain(ids));
                return Ok(());
            }
            Event::LookUp(_) => self.look_ups += 1,
            _ => {}
        }
        self.tell(event)
    }

    fn start_job(&mut self, job: JobId, pid: u32, fds: Vec<OwnedFd>) -> Result<()> {
        let first = self.take_ids(FIRST_CONNECTION);
        let Some(streams) = self.jobs.start(job, first) else { return Ok(()) };
        self.mux.send(&FromGuest::Started { job, pid, first })?;
        self.add_standard(streams, fds)
    }

    fn add_standard(
        &mut self,
        streams: Vec<(u32, Flow)>,
        fds: impl IntoIterator<Item = OwnedFd>,
    ) -> Result<()> {
        streams
            .into_iter()
            .zip(fds)
            .try_for_each(|((id, flow), fd)| self.mux.add(id, fd, flow != Flow::In, flow != Flow::Out))
    }

    fn take_ids(&mut self, count: u32) -> u32 {
        let first = if self.next_id.checked_add(count).is_some() { self.next_id } else { FIRST_CONNECTION };
        self.next_id = first + count;
        first
    }

    fn has_room(&self) -> bool {
        self.mux.stream_count() < MAX_CONNECTIONS
    }

    fn carry_for(&mut self, purpose: Purpose, stream: Option<OwnedFd>) -> Result<()> {
        match (stream, purpose) {
            (Some(fd), purpose) if self.has_room() || matches!(purpose, Purpose::Transfer(_)) => {
                self.carry(fd, |id| FromGuest::Stream(id, purpose))
            }
            (Some(fd), purpose) if self.waiting.len() < MAX_WAITING => {
                self.waiting.push_back((fd, purpose));
                Ok(())
            }
            (_, Purpose::Inbound(ticket)) => self.tell(Event::Unanswered(ticket)),
            _ => Ok(()),
        }
    }

    fn carry(&mut self, connection: OwnedFd, announce: impl FnOnce(u32) -> FromGuest) -> Result<()> {
        let id = self.take_ids(1);
        self.mux.send(&announce(id))?;
        self.mux.add(id, connection, true, true)
    }

    fn tell(&mut self, event: Event) -> Result<()> {
        self.mux.send(&FromGuest::Event(event))
    }

    /// Sends the last event, and waits for the host to end the guest.
    pub fn close(mut self, last: Event) -> ChannelError {
        let mut result = self.tell(last);
        loop {
            match result {
                Ok(()) => result = self.idle(),
                Err(error) => return error,
            }
        }
    }

    fn idle(&mut self) -> Result<()> {
        self.mux.turn([], true, TICK)?;
        while self.mux.next_message()?.is_some() {}
        Ok(())
    }

    fn keep_alive(&mut self, machine: &mut impl Machine) -> Result<()> {
        if self.last_word.elapsed() >= TICK {
            self.last_word = Instant::now();
            self.mux.sinks.drain();
            self.mux.send(&FromGuest::Alive)?;
            self.report_limits(machine)?;
        }
        Ok(())
    }

    fn report_attempts(&mut self, watcher: &mut impl Watcher) -> Result<()> {
        watcher.events().into_iter().try_for_each(|event| {
            self.has_refusal |= matches!(event, Event::Refused(_));
            self.tell(event)
        })
    }

    fn report_limits(&mut self, machine: &mut impl Machine) -> Result<()> {
        for limit in machine.limits_hit() {
            if !self.reported.contains(&limit) {
                self.reported.push(limit);
                self.tell(Event::LimitHit(limit))?;
            }
        }
        Ok(())
    }
}
