//! The gate: every change that a sandbox makes to a shared directory is made here, or not at all.
//!
//! The sandbox has each such directory read-only, and its calls that would write wait for this process. An ordinary
//! change goes straight to the host. One to a protected path goes to the directory's *store*, and is mounted over that
//! path, so that only the sandbox sees it. Any other call goes on to the kernel, which is safe whatever its arguments
//! have become meanwhile, since the mount is the wall.

mod briefing;
mod caller;
mod calls;
mod closings;
mod connect;
mod files;
mod hold;
mod kept;
mod layers;
mod locate;
pub mod mirror;
#[cfg(test)]
mod mirror_tests;
mod open;
mod operations;
mod pending;
mod racy;
mod rename;
pub mod replay;
mod share;
pub mod store;
#[cfg(test)]
mod tests;
mod undo;
mod veil;
mod vet;
mod zone;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::rc::Rc;
use std::time::{Duration, Instant};

pub use briefing::{Briefing, Debriefing};
use cofferdam_jail::{Handover, Relayed};
use cofferdam_sys::confine::{Notification, continue_notification, fail_notification, receive_notification};
use cofferdam_sys::mediate;
use cofferdam_sys::signal::{Signal, Signals};
use cofferdam_wire::{Channel, ChannelError, Result, Step};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::FallocateFlags;
use rustix::io::Errno;

use crate::briefing::Owner;
use crate::caller::{Caller, Process};
use crate::calls::{Answer, Operation};
use crate::connect::Connections;
use crate::layers::Layers;
use crate::operations::perform;
use crate::share::Share;

/// How often the views of git's files are looked at, while there are any.
const TICK: Duration = Duration::from_millis(100);

/// After its first pause this long, the gate gives back the memory that only its start needed.
const IDLE_TIME: Duration = Duration::from_millis(250);

/// The role of a jail that is there only for its gate.
pub const IDLE_ROLE: &str = "idle";

pub fn idle(_: Vec<OwnedFd>) -> i32 {
    loop {
        let _ = poll(&mut [], None);
    }
}

struct Gate {
    shares: Vec<Share>,
    layers: Layers,
    connections: Connections,
    /// The most that one `fallocate` may take.
    reserved_bytes: u64,
    process: Process,
    /// It is readable when a veiled directory has changed.
    changes: Option<Signals>,
}

/// The role's entry point.
pub fn main(handover: Handover, say_ready: &dyn Fn()) -> Result<()> {
    let Handover {
        shares,
        layers,
        reserved_bytes,
        listener,
        first,
        ended,
        briefing,
        sorter,
        owner,
        shows_calls,
        proc,
        has_several_users,
        nests,
    } = handover;
    let process = Process::new(proc, has_several_users, nests).step("start the gate")?;
    let has_veils = shares.iter().any(|share| !share.plan.masked.is_empty());
    let changes = has_veils.then(|| Signals::watch(&[Signal::IO])).transpose().step("start the gate")?;
    let briefing = Rc::new(Owner::new(briefing));
    let open = |mounts: cofferdam_jail::GatedMounts| {
        let step = format!("show the changes that are held for {:?}", mounts.plan.source);
        Share::open(mounts, Some(Rc::clone(&briefing))).step(step)
    };
    let shares = shares.into_iter().map(open).collect::<Result<Vec<_>>>()?;
    let layers = Layers::find(&layers).step("start the gate")?;
    let mut gate =
        Gate { shares, layers, connections: Connections::new(first), process, changes, reserved_bytes };
    let listener = listener.as_ref().map(AsFd::as_fd);
    listener.into_iter().for_each(mediate::wake_in_turn);
    say_ready();

    let (owner, mut last_tick) = (owner.with_patience(TICK), Instant::now());
    let mut until_idle = Some(IDLE_TIME);
    loop {
        let has_views = gate.shares.iter().any(Share::has_views);
        if has_views && last_tick.elapsed() >= TICK {
            gate.process.act_as_self();
            gate.shares.iter_mut().for_each(Share::vet_views);
            last_tick = Instant::now();
        }
        for share in gate.shares.iter_mut().filter(|share| share.racy.next_due() == Some(Duration::ZERO)) {
            gate.process.act_as_self();
            share.racy.date(&share.host, &mut share.journal);
        }
        let looks = gate.shares.iter().flat_map(|share| {
            share
                .journal
                .next_look()
                .into_iter()
                .chain(share.closings.next_due())
                .chain(share.racy.next_due())
        });
        let wait =
            looks.chain(gate.connections.next_try()).chain(has_views.then_some(TICK)).chain(until_idle).min();
        // Each source costs every call some time, so a gate that has a listener hears of the end from that.
        let sources = [
            listener.or(Some(ended.as_fd())),
            gate.changes.as_ref().map(AsFd::as_fd),
            briefing.source().filter(|_| listener.is_none()),
        ];
        let closings = gate.shares.iter().filter_map(|share| share.closings.source());
        let mut polled: Vec<_> = sources
            .into_iter()
            .flatten()
            .chain(closings)
            .map(|source| PollFd::from_borrowed_fd(source, PollFlags::IN))
            .collect();
        let wait = wait.and_then(|wait| Timespec::try_from(wait).ok());
        let is_idle =
            rustix::io::retry_on_intr(|| poll(&mut polled, wait.as_ref())).step("wait for a call")? == 0;
        let (first, has_news) =
            (polled[0].revents(), polled[1..].iter().any(|source| !source.revents().is_empty()));
        if is_idle || has_news {
            gate.process.act_as_self();
            gate.shares.iter_mut().for_each(Share::hear_closings);
        }
        if is_idle && until_idle.take().is_some() {
            cofferdam_sys::process::release_memory();
        }
        gate.follow_changes();
        match listener {
            Some(listener) if first.contains(PollFlags::IN) => {
                let Some(call) = receive_notification(listener).step("receive a call")? else { continue };
                let is_ours = sorter.is_for_gate(&call);
                if is_ours {
                    gate.answer(listener, &call);
                }
                if !is_ours || shows_calls {
                    relay(&owner, &listener, &call);
                }
            }
            _ if !first.is_empty() => break,
            _ if is_idle => gate.shares.iter_mut().for_each(|share| share.look(nests)),
            None => match briefing.take_order() {
                Some((Briefing::Replay(order), _)) => {
                    let report = pending::replay_all(&mut gate.shares, &gate.process, &order);
                    briefing.answer(&Debriefing::Replayed(report.map_err(|error| error.to_string())));
                }
                Some((Briefing::Mirror(order), Some(stream))) => {
                    let tell = |report| briefing.answer(&Debriefing::Refused(report));
                    let ended = mirror::run(&mut gate.shares, &gate.process, order, stream, &tell);
                    briefing.answer(&Debriefing::Mirrored(ended.map_err(|error| error.to_string())));
                }
                _ => {}
            },
            Some(_) => {}
        }
        listener.into_iter().for_each(|listener| gate.connections.try_again(listener, &gate.process));
    }
    gate.process.act_as_self();
    Share::close_all(gate.shares).step("put away the changes that are held")
}

impl Gate {
    fn follow_changes(&mut self) {
        if self.changes.as_ref().is_some_and(|changes| changes.take().is_some()) {
            self.process.act_as_self();
            self.shares.iter_mut().for_each(Share::follow_veiled);
        }
    }

    fn reserve(&self, call: &Notification) -> std::io::Result<Answer> {
        let [_, mode, _, length, ..] = call.arguments;
        let frees = FallocateFlags::from_bits_retain(calls::low(mode)).contains(FallocateFlags::PUNCH_HOLE);
        if length > self.reserved_bytes && !frees { Err(Errno::DQUOT.into()) } else { Ok(Answer::GoOn) }
    }

    fn answer(&mut self, listener: BorrowedFd<'_>, call: &Notification) {
        let caller = Caller::new(&self.process, call.thread);
        let outcome = match calls::decode(&caller, call) {
            // A connection never goes on by itself, since its address could change meanwhile.
            _ if cofferdam_jail::call_name(call.number) == "connect" => {
                self.connections.connect(&self.shares, &caller, call)
            }
            _ if cofferdam_jail::call_name(call.number) == "fallocate" => self.reserve(call),
            Some(Operation::Rename(from, to, flags)) if self.layers.has_directory(&caller, &from) => {
                layers::rename(&caller, &from, &to, flags)
            }
            Some(operation) => perform(&mut self.shares, &caller, operation),
            None => Ok(Answer::GoOn),
        };
        self.follow_changes();
        let fail = |error: std::io::Error| {
            fail_notification(listener, call.id, error.raw_os_error().unwrap_or(Errno::IO.raw_os_error()))
        };
        // This fails only if the caller has been killed.
        let _ = match outcome {
            Ok(Answer::GoOn) => continue_notification(listener, call.id),
            Ok(Answer::Done) => mediate::succeed(listener, call.id),
            Ok(Answer::Later) => Ok(()),
            Ok(Answer::Opened { file, closes_on_exec }) => {
                mediate::return_descriptor(listener, call.id, file.as_fd(), closes_on_exec).or_else(fail)
            }
            Err(error) => fail(error),
        };
    }
}

/// The owner of a frozen sandbox reads nothing, so this waits for as long as the sandbox lives.
fn relay(owner: &Channel<Relayed, Relayed>, listener: &impl AsFd, call: &Notification) {
    let is_over = || {
        let mut polled = [PollFd::new(listener, PollFlags::empty())];
        poll(&mut polled, Some(&Timespec::default())).is_ok_and(|count| count > 0)
    };
    loop {
        match owner.send(&Relayed(call.id, call.thread, call.number, call.arguments)) {
            Ok(()) => return,
            Err(ChannelError::TimedOut) if !is_over() => {}
            Err(_) => return drop(fail_notification(listener.as_fd(), call.id, Errno::NOSYS.raw_os_error())),
        }
    }
}
