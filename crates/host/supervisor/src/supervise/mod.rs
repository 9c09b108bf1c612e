//! What attending a running sandbox takes, whether it has one command or is long-lived.

mod network;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use cofferdam_jail::Notice;
use cofferdam_policy::{Action, printable};
use cofferdam_stdio::Relays;
use cofferdam_sys::signal;
use cofferdam_sys::signal::{Signal, Signals};
use cofferdam_sys::wait::readable;
use cofferdam_tiers::{Escape, Guest};
use cofferdam_wire::init::{Event, Purpose, Request};
use cofferdam_wire::job::{ALL_JOBS, JobRequest, TERMINATE};
use cofferdam_wire::{ChannelError, Failure, Result, Step};
use cofferdam_workspace::DiskWatch;

use crate::egress::{Egress, OWNERS_TICKETS};
use crate::journal::{Hit, Journal};
use crate::watch::{Attempt, Coverage, Sensors};

pub(crate) const TICK: Duration = Duration::from_millis(250);

/// How fast a sandbox is taken to write. Its disk is measured again before it could have reached the limit at this rate.
const BYTES_PER_MILLISECOND: u64 = 2 << 20;
/// The rate for a pause of more than a tick, which must hold for the fastest disks.
const MOST_BYTES_PER_MILLISECOND: u64 = 8 << 20;
const SHORTEST_PAUSE: Duration = Duration::from_millis(10);
/// No timer counts the time that the host is suspended, so a timeout is noticed this long after a resume at the latest.
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

const FORWARDED: [Signal; 7] =
    [Signal::INT, Signal::TERM, Signal::QUIT, Signal::USR1, Signal::USR2, Signal::ALARM, Signal::HUP];

/// SIGIO says that a decoy is being opened.
const OWN: [Signal; 3] = [Signal::WINCH, Signal::TSTP, Signal::IO];

pub(crate) fn watch_signals() -> std::io::Result<Signals> {
    // Reading or setting the terminal from the background then fails or proceeds, and does not stop us.
    signal::block(&[Signal::TTIN, Signal::TTOU])?;
    let forwarded =
        FORWARDED.into_iter().filter(|signal| *signal != Signal::HUP || !signal::is_ignored(*signal));
    Signals::watch(&forwarded.chain(OWN).collect::<Vec<_>>())
}

/// Delivers the rest of the output, as [`Relays::finish`] does. That waits for the caller's reader, so
/// signals act again first.
pub(crate) fn deliver(relays: Relays) -> Result<(Vec<u8>, Vec<OwnedFd>)> {
    let _ = signal::unblock(&FORWARDED);
    relays.finish().step("pass on the command's output")
}

pub(crate) struct Supervisor {
    pub guest: Guest,
    pub signals: Signals,
    pub egress: Option<Egress>,
    pub disks: Vec<DiskWatch>,
    pub journal: Journal,
    pub sensors: Sensors,
    pub coverage: Coverage,
    pub decoys: Vec<String>,
    /// A process on the host's side that has broken its filter, and is gone.
    pub escape: Option<Escape>,
    pub progress: Progress,
}

/// What starts anew with each guest.
#[derive(Default)]
pub(crate) struct Progress {
    /// A refused call in a guest waits for its answer.
    guest_waits: bool,
    is_mute: bool,
    pub is_over: bool,
    pub is_frozen: bool,
    last_tick: Option<Instant>,
    disk_due: Option<Instant>,
    has_idled: bool,
    /// Nothing has happened since the last tick.
    is_resting: bool,
}

/// What a turn leaves to its caller.
#[derive(Default)]
pub(crate) struct Turn {
    pub signals: Vec<Signal>,
    /// The caller's own source is readable.
    pub is_called: bool,
    pub event: Option<(Event, Vec<OwnedFd>)>,
    pub has_ticked: bool,
}

impl Supervisor {
    pub fn is_alive(&self) -> bool {
        !self.progress.is_over
            && !self.journal.has_failed()
            && self.journal.verdict() != Action::Kill
            && self.escape.is_none()
    }

    /// Whether anything waits for the next tick.
    fn needs_ticks(&self) -> bool {
        !(self.progress.is_resting && self.progress.has_idled)
            || self.journal.needs_ticks()
            || self.guest.mirror.is_some()
            || self.egress.as_ref().is_some_and(|egress| !egress.logins.is_empty())
    }

    /// Waits for something to happen, and deals with it. A frozen sandbox is not heard.
    ///
    /// A tick follows whatever happens, and `chore` is when the caller next needs one.
    pub fn turn(
        &mut self,
        own: Option<BorrowedFd<'_>>,
        deadline: Option<Instant>,
        chore: Option<Instant>,
    ) -> Result<Turn> {
        let is_awake = !self.progress.is_frozen;
        let ([calls, denials], egress) = (self.sensors.sources(), self.egress.as_ref().filter(|_| is_awake));
        let sources = [
            own,
            Some(self.signals.as_fd()),
            (is_awake && !self.progress.is_mute).then(|| self.guest.init.as_fd()),
            Some(self.guest.jail.as_fd()),
            egress.map(AsFd::as_fd),
            calls.filter(|_| is_awake),
            denials,
            egress.and_then(|egress| egress.published.source()),
        ];
        let next_tick = *self.progress.last_tick.get_or_insert_with(Instant::now) + TICK;
        let disk_due = *self.progress.disk_due.get_or_insert_with(|| Instant::now() + SHORTEST_PAUSE);
        let tick_due = if self.needs_ticks() { Some(next_tick) } else { chore.map(|due| due.max(next_tick)) };
        let until = deadline.into_iter().chain(tick_due).fold(disk_due, Instant::min);
        let news = readable(sources, Some(until.saturating_duration_since(Instant::now())))
            .step("watch the sandbox")?;
        let [is_called, signalled, init, jail, egress, called, denied, knocked] = news;
        let has_news = news.contains(&true);
        if has_news && std::mem::take(&mut self.progress.is_resting) {
            self.guest.jail.stir();
        }
        let mut turn = Turn { is_called, ..Turn::default() };
        if signalled {
            turn.signals =
                std::iter::from_fn(|| self.signals.take()).filter(|signal| *signal != Signal::IO).collect();
        }
        if signalled || called || denied {
            self.sense();
        }
        // Before init, whose stream may start the proxy and so change what is readable.
        if egress {
            self.on_egress()?;
        }
        if knocked {
            self.on_published();
        }
        if init {
            turn.event = self.on_init()?;
        }
        if jail {
            self.on_jail()?;
        }
        if Instant::now() >= disk_due.min(next_tick) {
            self.check_disks();
        }
        if Instant::now() >= next_tick {
            self.on_tick();
            self.egress.iter_mut().try_for_each(Egress::tick)?;
            self.record_logins();
            // The caller has yet to act on any news.
            (turn.has_ticked, self.progress.is_resting) = (true, !has_news);
        }
        self.follow_log();
        Ok(turn)
    }

    /// Closes egress, and then sends SIGTERM to all of the workload.
    pub fn time_out(&mut self) {
        self.journal.hit(Hit::Time);
        self.close_egress();
        self.tell(&Request::Job(ALL_JOBS, JobRequest::Signal(TERMINATE)));
    }

    /// Hears what the proxy and the keeper have to say about a command that has ended.
    pub fn catch_up(&mut self) -> Result<()> {
        self.guest.jail.check_limits();
        for _ in 0..1000 {
            let sources = [self.egress.as_ref().map(AsFd::as_fd), Some(self.guest.jail.as_fd())];
            match readable(sources, Some(Duration::ZERO)).step("watch the sandbox")? {
                [true, _] => self.on_egress()?,
                [_, true] if !self.progress.is_over => self.on_jail()?,
                _ => break,
            }
        }
        Ok(())
    }

    /// Records the attempts of a frozen guest that is about to be replaced.
    pub fn hear_last(&mut self) {
        self.sense();
        for _ in 0..1000 {
            let speaks =
                readable([Some(self.guest.init.as_fd())], Some(Duration::ZERO)).is_ok_and(|[speaks]| speaks);
            match speaks.then(|| self.guest.init.receive()) {
                Some(Ok(attempt @ (Event::Refused(_) | Event::Touched(_)))) => {
                    drop(self.on_event(attempt, Vec::new()))
                }
                Some(Ok(_)) => {}
                _ => break,
            }
        }
    }

    /// Returns once nothing of the sandbox is left. Signals are still held.
    pub fn end(mut self, attended: Result<()>) -> (Journal, Option<Escape>) {
        if let Err(failure) = attended {
            self.journal.fail(self.guest.explain(failure));
        }
        self.guest.jail.stop();
        self.close_egress();
        let escape = self.guest.end().map(|who| self.guest.escape(who)).or(self.escape.take());
        self.sense();
        // These were meant for the sandbox, and must not end this process before the log is closed.
        while self.signals.take().is_some() {}
        // It is too late to freeze or to roll back.
        self.journal.settle(Action::Kill);
        (self.journal, escape)
    }

    fn sense(&mut self) {
        self.sensors.attempts().into_iter().for_each(|attempt| self.journal.attempt(attempt));
    }

    /// Lets the attempts that have been weighed return to the workload.
    pub fn release(&mut self) {
        self.sensors.release();
        if std::mem::take(&mut self.progress.guest_waits) {
            self.tell(&Request::Proceed);
        }
    }

    pub fn set_frozen(&mut self, frozen: bool) {
        self.progress.is_frozen = frozen;
        self.guest.jail.set_frozen(frozen);
        // These hold what was already on its way out, and the shim times the guest.
        self.egress.iter_mut().for_each(|egress| egress.set_frozen(frozen));
        self.guest.virtualizer.iter().for_each(|virtualizer| virtualizer.shim.set_frozen(frozen));
    }

    /// A request fails only when init has died or hangs. Either way the sandbox ends, and a turn sees why.
    pub fn tell(&self, request: &Request) {
        if self.guest.init.send(request).is_err() {
            self.guest.jail.stop();
        }
    }

    fn on_jail(&mut self) -> Result<()> {
        match self.guest.jail.next_notice()? {
            Notice::LimitHit(resource) => self.journal.hit(resource.into()),
            Notice::Ended(ending) => {
                self.progress.is_over = true;
                // init is dead, so what it said last is all there to read. A frozen shim would never say it.
                while !self.progress.is_mute && !self.progress.is_frozen {
                    self.on_init()?;
                }
                if !self.journal.is_explained() {
                    return Err(Failure::new(
                        "keep the sandbox and its init running",
                        format_args!("it {ending}"),
                    ));
                }
            }
        }
        Ok(())
    }

    /// Returns an event that is the caller's business.
    fn on_init(&mut self) -> Result<Option<(Event, Vec<OwnedFd>)>> {
        let last = match self.guest.init.receive_with() {
            Ok((last @ (Event::Ended(_) | Event::Failed(_) | Event::Malformed(_)), _)) => Ok(last),
            Ok((event, fds)) => return self.on_event(event, fds),
            Err(error) => Err(error),
        };
        self.progress.is_mute = true;
        match last {
            Ok(Event::Ended(ending)) => self.journal.command_ended(ending),
            Ok(Event::Failed(cause)) => {
                return Err(Failure::new("run the command", printable(cause.as_bytes(), 300)));
            }
            Ok(Event::Malformed(cause)) => self.journal.malformed(&cause),
            Err(error @ (ChannelError::Malformed | ChannelError::TooLong { .. })) => {
                self.journal.malformed(&error.to_string())
            }
            // A guest's kernel or VMM has ended, or will now, and the jail's keeper says how.
            Err(ChannelError::Closed) if self.guest.virtualizer.is_some() && !self.progress.is_over => {
                drop(readable([Some(self.guest.jail.as_fd())], Some(20 * TICK)));
            }
            Ok(_) | Err(ChannelError::Closed) => {}
            Err(error) => return Err(Failure::new("hear from init", error)),
        }
        self.guest.jail.stop();
        Ok(None)
    }

    fn on_event(&mut self, event: Event, mut fds: Vec<OwnedFd>) -> Result<Option<(Event, Vec<OwnedFd>)>> {
        match event {
            Event::Stream(Purpose::Inbound(OWNERS_TICKETS..)) | Event::Unanswered(OWNERS_TICKETS..) => {
                return Ok(Some((event, fds)));
            }
            Event::LookUp(name) => self.on_look_up(&name),
            Event::Stream(purpose @ (Purpose::Inbound(_) | Purpose::Outbound { .. } | Purpose::SshAgent)) => {
                self.on_stream(purpose, fds.pop())?
            }
            Event::Unanswered(ticket) => {
                self.egress.iter_mut().for_each(|egress| drop(egress.published.take(ticket)))
            }
            Event::LimitHit(limit) => self.journal.hit(limit.into()),
            Event::Refused(call) => {
                self.progress.guest_waits = self.guest.virtualizer.is_some();
                self.journal.attempt(Attempt::Call(call));
            }
            Event::Touched(index) if usize::from(index) < self.decoys.len() => {
                self.journal.attempt(Attempt::Decoy(self.decoys[usize::from(index)].clone()));
            }
            Event::Ready | Event::Touched(_) => self.journal.malformed("it spoke out of turn"),
            Event::Finishing => {
                self.close_egress();
                return Ok(Some((event, fds)));
            }
            event => return Ok(Some((event, fds))),
        }
        Ok(None)
    }

    fn check_disks(&mut self) {
        let limit = self.journal.disk_limit();
        // What a VMM has open with no name is its own disk, which has a fixed size.
        let is_vmm = self.guest.mirror.is_some() || self.guest.copy_back.is_some();
        let deleted =
            || if is_vmm { 0 } else { self.guest.jail.measure().map_or(0, |usage| usage.deleted_bytes) };
        if self.disks.iter_mut().any(|disk| disk.exceeds(limit, deleted)) {
            self.disks.clear();
            self.journal.hit(Hit::SharedDisk);
            self.guest.jail.stop();
        }
        let headroom = self.disks.iter().map(|disk| disk.headroom(limit)).min().unwrap_or(u64::MAX);
        let [near, far] = [BYTES_PER_MILLISECOND, MOST_BYTES_PER_MILLISECOND]
            .map(|rate| Duration::from_millis(headroom / rate));
        let pause = near.clamp(SHORTEST_PAUSE, TICK).max(far.min(LONGEST_PAUSE));
        self.progress.disk_due = Some(Instant::now() + pause);
    }

    fn on_tick(&mut self) {
        self.sense();
        self.journal.tick();
        if let Some(mirror) = &self.guest.mirror {
            for (path, refusal) in mirror.hear(Duration::ZERO) {
                self.journal.tell_of_refusal(path.as_ref(), &refusal, &mirror.kept);
            }
        }
        // By the first rest, a `run` has been listed too.
        if self.progress.is_resting && !std::mem::replace(&mut self.progress.has_idled, true) {
            cofferdam_sys::process::release_memory();
        }
        self.progress.last_tick = Some(Instant::now());
    }
}
