//! The gate: every change that a sandbox makes to a shared directory is made here, or not at all.
//!
//! The sandbox has each such directory read-only, and its calls that would write wait for this process. An ordinary
//! change goes straight to the host. One to a protected path goes to the directory's *store*, and is mounted over that
//! path, so that only the sandbox sees it. Any other call goes on to the kernel, which is safe whatever its arguments
//! have become meanwhile, since the mount is the wall.

mod caller;
mod calls;
mod files;
mod hold;
mod locate;
mod operations;
mod rename;
mod share;
pub mod store;
mod vet;
mod zone;

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use cofferdam_jail::{Handover, Relayed};
use cofferdam_sys::confine::{Notification, continue_notification, fail_notification, receive_notification};
use cofferdam_sys::mediate;
use cofferdam_wire::{Channel, ChannelError, Result, Step};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use crate::caller::{Caller, Process};
use crate::operations::{Answer, perform};
use crate::share::Share;

/// How often the views of git's files are looked at, while there are any.
const TICK: Duration = Duration::from_millis(100);

/// The role's entry point.
pub fn main(handover: Handover, say_ready: &dyn Fn()) -> Result<()> {
    let Handover { shares, listener, sorter, owner, shows_calls, proc, has_several_users, nests } = handover;
    let process = Process::new(proc, has_several_users, nests).step("start the gate")?;
    let open = |mounts: cofferdam_jail::GatedMounts| {
        let step = format!("show the changes that are held for {:?}", mounts.plan.source);
        Share::open(mounts).step(step)
    };
    let mut shares = shares.into_iter().map(open).collect::<Result<Vec<_>>>()?;
    mediate::wake_in_turn(listener.as_fd());
    say_ready();

    let (owner, mut last_tick) = (owner.with_patience(TICK), Instant::now());
    loop {
        let has_views = shares.iter().any(Share::has_views);
        if has_views && last_tick.elapsed() >= TICK {
            process.act_as_self();
            shares.iter_mut().for_each(Share::vet_views);
            last_tick = Instant::now();
        }
        let mut polled = [PollFd::new(&listener, PollFlags::IN)];
        let wait = Timespec::try_from(TICK).ok().filter(|_| has_views);
        if rustix::io::retry_on_intr(|| poll(&mut polled, wait.as_ref())).step("wait for a call")? == 0 {
            continue;
        } else if !polled[0].revents().contains(PollFlags::IN) {
            break;
        }
        let Some(call) = receive_notification(listener.as_fd()).step("receive a call")? else { continue };
        let is_ours = sorter.is_for_gate(&call);
        if is_ours {
            answer(&listener, &call, &mut shares, &process);
        }
        if !is_ours || shows_calls {
            relay(&owner, &listener, &call);
        }
    }
    process.act_as_self();
    let close = |share: Share| {
        let step = format!("put away the changes that are held for {:?}", share.plan.source);
        share.close().step(step)
    };
    shares.into_iter().map(close).fold(Ok(()), Result::and)
}

fn answer(listener: &impl AsFd, call: &Notification, shares: &mut [Share], process: &Process) {
    let (listener, caller) = (listener.as_fd(), Caller::new(process, call.thread));
    let outcome = calls::decode(&caller, call)
        .map_or(Ok(Answer::GoOn), |operation| perform(shares, &caller, operation));
    let fail = |error: std::io::Error| {
        fail_notification(listener, call.id, error.raw_os_error().unwrap_or(Errno::IO.raw_os_error()))
    };
    // This fails only if the caller has been killed.
    let _ = match outcome {
        Ok(Answer::GoOn) => continue_notification(listener, call.id),
        Ok(Answer::Done) => mediate::succeed(listener, call.id),
        Ok(Answer::Opened { file, closes_on_exec }) => {
            mediate::return_descriptor(listener, call.id, file.as_fd(), closes_on_exec).or_else(fail)
        }
        Err(error) => fail(error),
    };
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
