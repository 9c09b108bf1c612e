//! The guest's end of the link. To the agent it is the host.

use std::net::TcpListener;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use cofferdam_wire::agent::{Event, Limit, Purpose, Request};
use cofferdam_wire::{Channel, ChannelError};

use crate::{CHANGES, FIRST_CONNECTION, Flow, FromGuest, MAX_CONNECTIONS, Mux, ToGuest, flows};

const TICK: Duration = Duration::from_millis(500);

type Result<T> = std::result::Result<T, ChannelError>;

/// What the relay needs from the kind of guest that it runs in.
pub trait Machine {
    fn limits_hit(&mut self) -> Vec<Limit>;
    /// Ends the workload. Returns a stream of its changes to the host's files, if the host has yet to see them.
    fn finish(&mut self) -> std::io::Result<Option<OwnedFd>>;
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
    reported: Vec<Limit>,
    last_word: Instant,
    next_id: u32,
}

impl Relay {
    /// Waits for the host's first message, and returns it.
    pub fn connect(link: OwnedFd) -> Result<(Self, Vec<u8>)> {
        let mut mux = Mux::new(link)?;
        loop {
            match mux.next_message()? {
                Some(ToGuest::Setup(setup)) => {
                    return Ok((
                        Self {
                            mux,
                            reported: Vec::new(),
                            last_word: Instant::now(),
                            next_id: FIRST_CONNECTION,
                        },
                        setup,
                    ));
                }
                Some(ToGuest::Request(_)) => return Err(ChannelError::Malformed),
                None => drop(mux.turn([], true, TICK)?),
            }
        }
    }

    /// Serves the agent to its end, and returns the event to send last.
    pub fn serve(
        &mut self,
        agent: &Channel<Request, Event>,
        machine: &mut impl Machine,
        watcher: &mut impl Watcher,
    ) -> Result<Event> {
        let (mut streams, mut egress) = (None, None::<TcpListener>);
        let last = loop {
            while let Some(ToGuest::Request(request)) = self.mux.next_message()? {
                match &request {
                    Request::Start(command) => streams = Some(command.streams),
                    Request::Proceed => {
                        watcher.proceed();
                        continue;
                    }
                    _ => {}
                }
                // An agent that has gone says why below.
                let _ = agent.send(&request);
            }
            self.keep_alive(machine)?;
            let listener =
                egress.as_ref().filter(|_| self.mux.stream_count() < MAX_CONNECTIONS).map(AsFd::as_fd);
            let [calls, decoys] = watcher.sources();
            let [spoke, connected, called, touched] =
                self.mux.turn([Some(agent.as_fd()), listener, calls, decoys], true, TICK)?;
            if called || touched {
                self.report_attempts(watcher)?;
            }
            if let Some(Ok((connection, _))) = egress.as_ref().filter(|_| connected).map(TcpListener::accept)
            {
                let _ = connection.set_nodelay(true);
                self.carry(connection.into(), FromGuest::Connect)?;
            }
            match spoke.then(|| agent.receive_with()) {
                None => {}
                Some(Ok((Event::Ready, fds))) => {
                    let mut fds = fds.into_iter();
                    egress = fds.next().map(TcpListener::from);
                    egress.iter().try_for_each(|listener| listener.set_nonblocking(true))?;
                    for ((id, flow), fd) in flows(&streams.ok_or(ChannelError::Malformed)?).zip(fds) {
                        self.mux.add(id, fd, flow != Flow::In, flow != Flow::Out)?;
                    }
                    self.mux.send(&FromGuest::Event(Event::Ready))?;
                }
                Some(Ok((Event::Stream(purpose), mut fds))) => match (fds.pop(), purpose) {
                    (Some(fd), purpose) if self.mux.stream_count() < MAX_CONNECTIONS => {
                        self.carry(fd, |id| FromGuest::Stream(id, purpose))?
                    }
                    (_, Purpose::Inbound(ticket)) => {
                        self.mux.send(&FromGuest::Event(Event::Unanswered(ticket)))?
                    }
                    _ => {}
                },
                Some(Ok((last @ (Event::Ended(_) | Event::Failed(_)), _))) => break last,
                Some(Ok((event, _))) => self.mux.send(&FromGuest::Event(event))?,
                Some(Err(_)) if machine.limits_hit().contains(&Limit::Memory) => {
                    break Event::Ended(cofferdam_wire::agent::Ending::Signalled(9));
                }
                Some(Err(error)) => break Event::Failed(format!("the agent ended: {error}")),
            }
        };

        self.report_limits(machine)?;
        self.mux.send(&FromGuest::Event(Event::Finishing))?;
        let changes = machine.finish()?;
        self.report_attempts(watcher)?;
        self.mux.drain_below(CHANGES);
        changes.map_or(Ok(()), |changes| self.mux.add(CHANGES, changes, true, false))?;
        while !self.mux.is_quiet_below(FIRST_CONNECTION, true) {
            self.keep_alive(machine)?;
            self.idle()?;
        }
        Ok(last)
    }

    fn carry(&mut self, connection: OwnedFd, announce: impl FnOnce(u32) -> FromGuest) -> Result<()> {
        let id = self.next_id;
        self.next_id = id.checked_add(1).unwrap_or(FIRST_CONNECTION);
        self.mux.send(&announce(id))?;
        self.mux.add(id, connection, true, true)
    }

    /// Sends the last event, and waits for the host to end the guest.
    pub fn close(mut self, last: Event) -> ChannelError {
        let mut result = self.mux.send(&FromGuest::Event(last));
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
            self.mux.send(&FromGuest::Alive)?;
            self.report_limits(machine)?;
        }
        Ok(())
    }

    fn report_attempts(&mut self, watcher: &mut impl Watcher) -> Result<()> {
        watcher.events().into_iter().try_for_each(|event| self.mux.send(&FromGuest::Event(event)))
    }

    fn report_limits(&mut self, machine: &mut impl Machine) -> Result<()> {
        for limit in machine.limits_hit() {
            if !self.reported.contains(&limit) {
                self.reported.push(limit);
                self.mux.send(&FromGuest::Event(Event::LimitHit(limit)))?;
            }
        }
        Ok(())
    }
}
