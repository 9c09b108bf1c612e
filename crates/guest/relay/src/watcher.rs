//! Sees the workload's refused calls and its decoys, from inside the guest. To the host these are only claims.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use cofferdam_jail::{Listener, Waiting};
use cofferdam_link::relay::Watcher;
use cofferdam_sys::wait::readable;
use cofferdam_wire::init::{Event, Request};
use cofferdam_wire::{Channel, Result, Step};
use rustix::fs::inotify;
use rustix::fs::inotify::{CreateFlags, ReadFlags, WatchFlags};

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

/// Where refused calls are heard of. While the host weighs one, the others wait unheard.
pub(crate) enum Calls {
    Listener(Listener, Option<Waiting>),
    Tracer(Channel<Request, Event>),
}

pub(crate) struct Sensors {
    calls: Option<Calls>,
    decoys: Option<OwnedFd>,
}

impl Sensors {
    pub fn new(calls: Option<Calls>, decoys: Option<OwnedFd>) -> Self {
        Self { calls, decoys }
    }

    /// An error means that there is nothing more to hear.
    fn next_call(&mut self) -> io::Result<Option<Event>> {
        match &mut self.calls {
            Some(Calls::Listener(listener, waiting @ None)) => {
                Ok(listener.next_call()?.map(|next| Event::Refused(waiting.insert(next).call)))
            }
            Some(Calls::Tracer(tracer))
                if readable([Some(tracer.as_fd())], Some(Duration::ZERO))? == [true] =>
            {
                tracer.receive().map(Some).map_err(io::Error::other)
            }
            _ => Ok(None),
        }
    }
}

impl Watcher for Sensors {
    fn sources(&self) -> [Option<BorrowedFd<'_>>; 2] {
        let calls = match &self.calls {
            Some(Calls::Listener(listener, None)) => Some(listener.as_fd()),
            Some(Calls::Tracer(tracer)) => Some(tracer.as_fd()),
            _ => None,
        };
        [calls, self.decoys.as_ref().map(AsFd::as_fd)]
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
        match self.next_call() {
            Ok(event) => events.extend(event),
            Err(_) => self.calls = None,
        }
        events
    }

    fn proceed(&mut self) {
        match &mut self.calls {
            Some(Calls::Listener(listener, waiting)) => {
                waiting.take().into_iter().for_each(|call| listener.refuse(call))
            }
            Some(Calls::Tracer(tracer)) => drop(tracer.send(&Request::Proceed)),
            None => {}
        }
    }
}
