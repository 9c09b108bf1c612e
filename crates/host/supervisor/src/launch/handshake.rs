//! Waits until a new sandbox's init is ready.

use std::os::fd::{AsFd, OwnedFd};
use std::time::Instant;

use cofferdam_jail::Notice;
use cofferdam_policy::printable;
use cofferdam_sys::wait::readable;
use cofferdam_tiers::{BootError, Guest};
use cofferdam_wire::init::{Event, Request};
use cofferdam_wire::{ChannelError, Failure, Result, Step};

use crate::journal::Hit;

/// A sandbox that is ready, and what it brought.
pub(crate) struct Ready {
    pub listener: OwnedFd,
    pub streams: Vec<OwnedFd>,
    pub hits: Vec<Hit>,
}

#[derive(Default)]
struct Noticed {
    hits: Vec<Hit>,
    malformed: Option<String>,
}

/// An init that comes from a snapshot has had its first requests. On failure the guest is gone.
pub(crate) fn await_ready(guest: &Guest, first: &[Request]) -> std::result::Result<Ready, BootError> {
    let mut noticed = Noticed::default();
    match prepare(guest, first, &mut noticed) {
        Ok(mut streams) if !streams.is_empty() => {
            Ok(Ready { listener: streams.remove(0), streams, hits: noticed.hits })
        }
        other => {
            let failure = guest
                .explain(other.err().unwrap_or_else(|| Failure::new("start init", "it sent no listener")));
            // A hostile image or snapshot can attack the guest's kernel and the VMM before any command runs.
            let escape = guest.end().map(|who| guest.escape(who));
            Err(BootError::new(failure, escape, noticed.malformed))
        }
    }
}

fn prepare(guest: &Guest, first: &[Request], noticed: &mut Noticed) -> Result<Vec<OwnedFd>> {
    let step = "start the sandbox";
    // If init has failed already, its reason is waiting to be read.
    let sent = first.iter().try_for_each(|request| guest.init.send(request));
    let deadline = Instant::now() + guest.boot_time;
    let mut init = Some(guest.init.as_fd());
    loop {
        let left = deadline.saturating_duration_since(Instant::now());
        let cause = match readable([init, Some(guest.jail.as_fd())], Some(left)).step(step)? {
            [true, _] => match guest.init.receive_with() {
                Ok((Event::Ready, fds)) => return sent.step(step).map(|()| fds),
                Ok((Event::Failed(cause), _)) => printable(cause.as_bytes(), 300),
                Ok((Event::LimitHit(limit), _)) if !noticed.hits.contains(&limit.into()) => {
                    noticed.hits.push(limit.into());
                    continue;
                }
                Ok((Event::Malformed(cause), _)) => {
                    noticed.malformed.insert(printable(cause.as_bytes(), 200)).clone()
                }
                Ok(_) => noticed.malformed.insert("its init answered out of turn".into()).clone(),
                // The jail's keeper is about to say why.
                Err(ChannelError::Closed) => {
                    init = None;
                    continue;
                }
                Err(error) => error.to_string(),
            },
            [_, true] => match guest.jail.next_notice()? {
                Notice::Ended(ending) => format!("it {ending} before it was ready"),
                Notice::LimitHit(cofferdam_jail::Resource::Cpu) => {
                    noticed.hits.push(Hit::Cpu);
                    continue;
                }
                Notice::LimitHit(resource) => format!("it hit a limit ({resource:?}) before it was ready"),
            },
            _ => format!("it was not ready after {} s", guest.boot_time.as_secs()),
        };
        return Err(Failure::new(step, cause));
    }
}
