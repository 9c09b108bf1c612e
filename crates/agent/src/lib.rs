//! Process 1 of a sandbox. It starts the command, passes signals to it, reaps orphans, and reports how it ended.
//! It also answers look-ups. When it returns, the kernel kills whatever is left.

mod dns;
mod narrowing;
mod network;
mod streams;

use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::time::Duration;

use cofferdam_sys::signal::{Signal, Signals};
use cofferdam_sys::wait::readable;
use cofferdam_wire::agent::{Command, Ending, Event, PROXY_PORT, Request};
use cofferdam_wire::{Channel, ChannelError};
use rustix::process::{Pid, WaitOptions, getpgid, kill_process, kill_process_group, wait};

use crate::narrowing::Narrowing;
use crate::network::Network;
use crate::streams::Opened;

/// The name of this role.
pub const ROLE: &str = "agent";

type Host = Channel<Event, Request>;

/// The role's entry point. Its one descriptor is the channel to the host.
pub fn main(mut fds: Vec<OwnedFd>) -> i32 {
    let Some(host) = fds.pop().map(Host::new) else { return 1 };
    let last = serve(&host).map_or_else(|error| Event::Failed(error.to_string()), Event::Ended);
    i32::from(host.send(&last).is_err())
}

fn failed(step: &'static str) -> impl FnOnce(io::Error) -> io::Error {
    move |cause| io::Error::other(format!("cannot {step}: {cause}"))
}

fn serve(host: &Host) -> Result<Ending, ChannelError> {
    let children = Signals::watch(&[Signal::CHILD]).map_err(failed("watch for exits"))?;
    let egress = TcpListener::bind((Ipv4Addr::LOCALHOST, PROXY_PORT)).map_err(failed("listen for egress"))?;
    let mut network = Network::start().map_err(failed("start the resolver"))?;
    let Request::Start(command) = host.receive()? else { return Err(ChannelError::Malformed) };
    std::env::set_current_dir(&command.directory).map_err(failed("enter the working directory"))?;
    let narrowing = Narrowing::prepare(&command).map_err(failed("narrow the programs"))?;
    let Opened { inside, outside, terminal } =
        streams::open(&command.streams).map_err(failed("open the standard streams"))?;

    let fds: Vec<_> = std::iter::once(egress.as_fd()).chain(outside.iter().map(AsFd::as_fd)).collect();
    host.send_with(&Event::Ready, &fds)?;
    drop((egress, outside));
    let Request::Go = host.receive()? else { return Err(ChannelError::Malformed) };

    let foreground = terminal.as_ref().map(OwnedFd::try_clone).transpose()?;
    let job = match spawn(command, narrowing, inside, foreground) {
        Ok(job) => job,
        Err(error) => return Ok(Ending::NotStarted(error.raw_os_error().ok_or(error)?)),
    };
    let mut until_idle = Some(Duration::from_millis(250));
    loop {
        let [child_changed, asked, called] =
            readable([Some(children.as_fd()), Some(host.as_fd()), network.source()], until_idle)?;
        if called {
            network.serve(host)?;
        }
        if !child_changed && !asked && !called {
            until_idle = None;
            cofferdam_sys::process::release_code();
        }
        if child_changed {
            children.take();
            if let Some(ending) = reap(host, job)? {
                return Ok(ending);
            }
        }
        if asked {
            match (host.receive()?, &terminal) {
                (Request::Signal(number), _) => {
                    signal(job, Signal::from_named_raw(number).ok_or(ChannelError::Malformed)?)
                }
                (Request::Resize(size), Some(terminal)) => {
                    let _ = streams::resize(terminal, size);
                    // Linux has sent this already, but gVisor has not.
                    let _ = rustix::termios::tcgetpgrp(terminal)
                        .and_then(|group| kill_process_group(group, Signal::WINCH));
                }
                (Request::Ports(ports), _) => network.answer(&ports),
                (Request::Dial { ticket, port }, _) => network::dial(host, ticket, port)?,
                _ => return Err(ChannelError::Malformed),
            }
        }
    }
}

fn spawn(
    command: Command,
    narrowing: Narrowing,
    [input, output, error]: [OwnedFd; 3],
    terminal: Option<OwnedFd>,
) -> io::Result<Pid> {
    let (program, arguments) = command.arguments.split_first().ok_or(io::ErrorKind::InvalidInput)?;
    let mut process = std::process::Command::new(program);
    process.arg0(program).args(arguments).env_clear().envs(command.environment);
    process.stdin(input).stdout(output).stderr(error);
    cofferdam_sys::process::start_as_job(&mut process, terminal);
    narrowing.apply_to(&mut process);
    Ok(Pid::from_child(&process.spawn()?))
}

/// Collects every child that has changed state, and returns the job's ending if it is one of them.
fn reap(host: &Host, job: Pid) -> Result<Option<Ending>, ChannelError> {
    while let Some((pid, status)) = wait(WaitOptions::NOHANG | WaitOptions::UNTRACED)? {
        let byte = |number: i32| u8::try_from(number).unwrap_or(u8::MAX);
        match (pid == job, status.exit_status(), status.terminating_signal()) {
            (false, ..) => {}
            (true, Some(code), _) => return Ok(Some(Ending::Exited(byte(code)))),
            (true, _, Some(signal)) => return Ok(Some(Ending::Signalled(byte(signal)))),
            (true, None, None) => host.send(&Event::Suspended)?,
        }
    }
    Ok(None)
}

/// Signals that end or resume a job go to its whole group, as they would from a terminal or from `timeout`.
fn signal(job: Pid, signal: Signal) {
    let whole_group = !matches!(signal, Signal::USR1 | Signal::USR2) && getpgid(Some(job)) == Ok(job);
    // It fails only if the job has just ended, which `reap` is about to see.
    let _ = if whole_group { kill_process_group(job, signal) } else { kill_process(job, signal) };
}
