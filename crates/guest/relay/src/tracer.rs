//! gVisor's seccomp has no listener, so a process of its own traces the workload to hear of refused calls.
//! A workload that kills it is killed with it.

use std::io;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use cofferdam_jail::{Profile, Refusals};
use cofferdam_sys::trace;
use cofferdam_sys::trace::Stop;
use cofferdam_wire::init::{Event, Request};
use cofferdam_wire::{Channel, Result, Step};
use rustix::process::{Pid, Signal};

/// Lets one thread have its children traced.
pub(crate) struct Leash(UnixStream);

impl Leash {
    /// The next process that the calling thread starts is traced, with all its descendants. If the leash is
    /// lasting, so is every later one.
    pub fn put_on(mut self) -> io::Result<()> {
        self.0.write_all(&rustix::thread::gettid().as_raw_pid().to_ne_bytes())?;
        self.0.read_exact(&mut [0])
    }
}

/// Call it with one thread, and with the capability to trace. The channel speaks of refused calls, and the number is the tracer's pid.
pub(crate) fn start(profile: Profile) -> Result<(Channel<Request, Event>, Leash, i32)> {
    let step = "start the tracer";
    let ((channel, socket), (leash, theirs)) = (Channel::pair().step(step)?, UnixStream::pair().step(step)?);
    let pid = trace::fork_tracer(move || i32::from(follow(&Channel::new(socket), theirs, profile).is_err()))
        .step(step)?;
    Ok((channel, Leash(leash), pid))
}

fn follow(relay: &Channel<Event, Request>, mut leash: UnixStream, profile: Profile) -> io::Result<()> {
    // So that a `kill -1` of the workload's, short of SIGKILL, passes it by.
    cofferdam_sys::signal::block(&[Signal::HUP, Signal::INT, Signal::QUIT, Signal::TERM])?;
    let mut bytes = [0; 4];
    leash.read_exact(&mut bytes)?;
    let init = Pid::from_raw(i32::from_ne_bytes(bytes)).ok_or(io::ErrorKind::InvalidData)?;
    trace::seize(init)?;
    leash.write_all(&[1])?;

    let refusals = Refusals::new(profile);
    loop {
        let (thread, stop) = trace::next_stop()?;
        if matches!(stop, Stop::Call) {
            let explain = |number, arguments| refusals.explain(number, arguments);
            // A thread whose call cannot be cancelled has been killed, or else must never go on.
            let Ok(call) = trace::cancel_call(thread, explain) else { continue };
            relay.send(&Event::Refused(call)).and_then(|()| relay.receive()).map_err(io::Error::other)?;
        }
        let _ = trace::resume(thread, &stop);
    }
}
