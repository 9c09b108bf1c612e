//! Process 1 of a sandbox. It starts commands, passes signals to them, reaps orphans, and reports how they ended.
//! It also answers look-ups. When it returns, the kernel kills whatever is left.

mod dns;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod jobs;
mod narrowing;
mod network;
mod pipes;
mod process;
mod streams;
mod transfer;

use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use cofferdam_sys::signal::{Signal, Signals};
use cofferdam_sys::wait::readable;
use cofferdam_wire::init::{Addresses, Command, Ending, Event, LOOPBACK, PROXY_PORT, Pipe, Purpose, Request};
use cofferdam_wire::job::{ALL_JOBS, JobEvent, JobRequest, TERMINATE};
use cofferdam_wire::{Channel, ChannelError};
use rustix::process::Pid;

use crate::jobs::Jobs;
use crate::narrowing::Narrowing;
use crate::network::Network;
use crate::pipes::Pipes;
use crate::streams::Opened;

/// The name of this role.
pub const ROLE: &str = "init";

/// A process that is no child of init's ends without a signal.
const LOOK_AGAIN: Duration = Duration::from_millis(20);

type Host = Channel<Event, Request>;

/// The role's entry point. Its one descriptor is the channel to the host.
pub fn main(mut fds: Vec<OwnedFd>) -> i32 {
    fds.pop().map_or(1, |socket| serve(socket, LOOPBACK))
}

/// Returns init's exit status.
pub fn serve(socket: OwnedFd, addresses: Addresses) -> i32 {
    let host = Host::new(socket);
    let last = attend(&host, addresses).map_or_else(|error| Event::Failed(error.to_string()), Event::Ended);
    i32::from(host.send(&last).is_err())
}

fn failed(step: &'static str) -> impl FnOnce(io::Error) -> io::Error {
    move |cause| io::Error::other(format!("cannot {step}: {cause}"))
}

/// The one command of a sandbox that ends with it.
struct Main {
    pid: Pid,
    terminal: Option<OwnedFd>,
}

fn attend(host: &Host, addresses: Addresses) -> Result<Ending, ChannelError> {
    let children = Signals::watch(&[Signal::CHILD]).map_err(failed("watch for exits"))?;
    let egress = TcpListener::bind((Ipv4Addr::LOCALHOST, PROXY_PORT)).map_err(failed("listen for egress"))?;
    let mut network = Network::start(addresses).map_err(failed("start the resolver"))?;
    let (first, pipes) = match receive(host)? {
        (Request::ListenForSsh, _) => {
            network.listen_for_ssh().map_err(failed("listen for SSH"))?;
            receive(host)?
        }
        other => other,
    };
    let main = match first {
        Request::Start(command) => match start(host, command, &pipes, egress.into())? {
            Ok(main) => Some(main),
            Err(ending) => return Ok(ending),
        },
        Request::Stay => host.send_with(&Event::Ready, &[{ egress }.as_fd()]).map(|()| None)?,
        _ => return Err(ChannelError::Malformed),
    };

    let (mut jobs, mut until_idle) = (Jobs::default(), Some(Duration::from_millis(250)));
    // While the workload is terminating, the command's end waits for that of the processes that it started.
    let (mut is_terminating, mut main_ending) = (false, None);
    loop {
        let patience = if is_terminating || jobs.is_any_lingering() { Some(LOOK_AGAIN) } else { until_idle };
        let [child_changed, asked, called] =
            readable([Some(children.as_fd()), Some(host.as_fd()), network.source()], patience)?;
        if called {
            network.serve(host)?;
        }
        if !child_changed && !asked && !called && until_idle.take().is_some() {
            cofferdam_sys::process::release_memory();
        }
        if child_changed {
            children.take();
            while let Some((pid, ending)) = process::reap() {
                match (main.as_ref().is_some_and(|main| main.pid == pid), ending) {
                    (true, Some(ending)) if is_terminating => main_ending = Some(ending),
                    (true, Some(ending)) => return Ok(ending),
                    (true, None) => host.send(&Event::Suspended)?,
                    (false, Some(ending)) => jobs.ended(host, pid, ending)?,
                    (false, None) => {}
                }
            }
        }
        jobs.end_those_gone(host)?;
        if is_terminating && !process::any_left() {
            if let Some(ending) = main_ending {
                return Ok(ending);
            } else if main.is_none() {
                is_terminating = false;
                host.send(&Event::Terminated)?;
            }
        }
        if asked {
            let (request, pipes) = receive(host)?;
            match (request, &main) {
                (Request::Job(ALL_JOBS, JobRequest::Signal(TERMINATE)), _) => {
                    is_terminating = true;
                    process::terminate_all();
                }
                (Request::Signal(number), Some(main)) => {
                    process::signal(main.pid, Signal::from_named_raw(number).ok_or(ChannelError::Malformed)?);
                }
                (Request::Resize(size), Some(Main { terminal: Some(terminal), pid })) => {
                    streams::resize_running(terminal, size, *pid);
                }
                (Request::Ports(ports), _) => network.answer(&ports),
                (Request::Dial { ticket, port }, _) => network::dial(host, ticket, port)?,
                (Request::Job(id, request), _) => jobs.obey(host, id, request, &pipes)?,
                (Request::Transfer(id, transfer), _) => match transfer::start(transfer) {
                    Ok(stream) => host.send_with(&Event::Stream(Purpose::Transfer(id)), &[stream.as_fd()])?,
                    Err(error) => host.send(&Event::Job(id, JobEvent::Failed(error.to_string())))?,
                },
                (Request::Finish, None) => return Ok(Ending::Exited(0)),
                (Request::Finish, Some(_)) => return Ok(main_ending.unwrap_or(Ending::Signalled(9))),
                _ => return Err(ChannelError::Malformed),
            }
        }
    }
}

/// The next request, with any pipes that were announced for its command.
fn receive(host: &Host) -> Result<(Request, Vec<Pipe>), ChannelError> {
    match host.receive()? {
        Request::Pipes(pipes) => Ok((host.receive()?, pipes)),
        request => Ok((request, Vec::new())),
    }
}

fn start(
    host: &Host,
    command: Command,
    pipes: &[Pipe],
    egress: OwnedFd,
) -> Result<Result<Main, Ending>, ChannelError> {
    let mut pipes = Pipes::open(pipes).map_err(failed("open the command's pipes"))?;
    std::env::set_current_dir(&command.directory).map_err(failed("enter the working directory"))?;
    let narrowing = Narrowing::prepare(&command).map_err(failed("narrow the programs"))?;
    let Opened { inside, mut outside, terminal } =
        streams::open(&command.streams).map_err(failed("open the standard streams"))?;
    outside.append(&mut pipes.outside);
    // init's session has the terminal, so that the command's group is no orphan and can be suspended.
    terminal.iter().try_for_each(rustix::process::ioctl_tiocsctty)?;
    let fds: Vec<_> = std::iter::once(egress.as_fd()).chain(outside.iter().map(AsFd::as_fd)).collect();
    host.send_with(&Event::Ready, &fds)?;
    drop((egress, outside));

    let Request::Go = host.receive()? else { return Err(ChannelError::Malformed) };
    let foreground = terminal.as_ref().map(OwnedFd::try_clone).transpose()?;
    let place = |process: &mut _| cofferdam_sys::process::start_as_job(process, foreground);
    Ok(process::spawn(command, narrowing, inside, pipes, place)?.map(|pid| Main { pid, terminal }))
}
