//! Sees the workload's refused calls and its decoys, from inside the guest. To the host these are only claims.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use cofferdam_jail::{Listener, Waiting};
use cofferdam_link::relay::Watcher;
use cofferdam_wire::agent::Event;
use cofferdam_wire::{Result, Step};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

use crate::Setup;

/// Call it where the decoys are visible. A new instance numbers its watches from 1, so they follow the decoys.
pub(crate) fn watch_decoys(setup: &Setup) -> Result<OwnedFd> {
    let step = "watch the decoys";
    let queue = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).step(step)?;
    for path in &setup.decoys {
        inotify::add_watch(&queue, path, WatchFlags::OPEN | WatchFlags::ONESHOT).step(step)?;
    }
    Ok(queue)
}

pub(crate) struct Sensors {
    calls: Option<Listener>,
    /// While the host weighs one call, the others wait unheard.
    waiting: Option<Waiting>,
    decoys: Option<OwnedFd>,
}

impl Sensors {
    pub fn new(calls: Option<Listener>, decoys: Option<OwnedFd>) -> Self {
        Self { calls, waiting: None, decoys }
    }
}

impl Watcher for Sensors {
    fn sources(&self) -> [Option<BorrowedFd<'_>>; 2] {
        let calls = self.calls.as_ref().filter(|_| self.waiting.is_none());
        [calls.map(AsFd::as_fd), self.decoys.as_ref().map(AsFd::as_fd)]
    }

    fn events(&mut self) -> Vec<Event> {
        let (mut events, mut buffer) = (Vec::new(), [MaybeUninit::uninit(); 256]);
        if let Some(mut reader) = self.decoys.as_ref().map(|queue| inotify::Reader::new(queue, &mut buffer)) {
            while let Ok(event) = reader.next() {
                let index =
                    u8::try_from(event.wd() - 1).ok().filter(|_| event.events().contains(ReadFlags::OPEN));
                events.extend(index.map(Event::Touched));
            }
        }
        match self.calls.as_ref().filter(|_| self.waiting.is_none()).map(Listener::next_call) {
            Some(Ok(Some(waiting))) => events.push(Event::Refused(self.waiting.insert(waiting).call)),
            Some(Err(_)) => self.calls = None,
            _ => {}
        }
        events
    }

    fn proceed(&mut self) {
        if let (Some(calls), Some(waiting)) = (&self.calls, self.waiting.take()) {
            calls.refuse(waiting);
        }
    }
}
