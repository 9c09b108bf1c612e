//! Gives a new sandbox's agent its command, and waits until it is ready.

use std::os::fd::{AsFd, OwnedFd};
use std::time::Instant;

use cofferdam_jail::Notice;
use cofferdam_policy::printable;
use cofferdam_sys::wait::readable;
use cofferdam_wire::agent::{Command, Event, Request};
use cofferdam_wire::{ChannelError, Failure, Result, Step};

use crate::backend::Guest;
use crate::journal::Hit;

/// What happened meanwhile, for the log.
#[derive(Default)]
pub(crate) struct Noticed {
    pub hits: Vec<Hit>,
    /// How the guest broke its channel's protocol.
    pub malformed: Option<String>,
}

/// Returns the descriptors that come with `Ready`.
pub(crate) fn prepare(guest: &Guest, command: Command, noticed: &mut Noticed) -> Result<Vec<OwnedFd>> {
    let step = "start the sandbox";
    // If the agent has failed already, its reason is waiting to be read.
    let sent = guest.agent.send(&Request::Start(command));
    let deadline = Instant::now() + guest.boot_time;
    let mut agent = Some(guest.agent.as_fd());
    loop {
        let left = deadline.saturating_duration_since(Instant::now());
        let cause = match readable([agent, Some(guest.jail.as_fd())], Some(left)).step(step)? {
            [true, _] => match guest.agent.receive_with() {
                Ok((Event::Ready, fds)) => return sent.step(step).map(|()| fds),
                Ok((Event::Failed(cause), _)) => printable(cause.as_bytes(), 300),
                Ok((Event::LimitHit(limit), _)) if !noticed.hits.contains(&limit.into()) => {
                    noticed.hits.push(limit.into());
                    continue;
                }
                Ok((Event::Malformed(cause), _)) => {
                    noticed.malformed.insert(printable(cause.as_bytes(), 200)).clone()
                }
                Ok(_) => noticed.malformed.insert("its agent answered out of turn".into()).clone(),
                // The jail's keeper is about to say why.
                Err(ChannelError::Closed) => {
                    agent = None;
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
