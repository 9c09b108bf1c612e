//! What the supervisor and a sandbox's init say to each other.
//!
//! The order is fixed: [`Request::Start`] once, answered by [`Event::Ready`]; then [`Request::Go`] once;
//! then signals and resizes until a final event. The command does not exist before `Go`.
//!
//! A long-lived sandbox gets [`Request::Stay`] in place of both, and then any number of jobs and errands.
//!
//! Snapshots hold inits of earlier releases. So a variant is only ever appended, and no field changes.

use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};

use crate::Message;
pub use crate::command::{Bpf, Command, Ending, MAX_PIPES, Pipe, Stream, Streams, Terminal, WindowSize};
use crate::job::{JobEvent, JobId, JobRequest, Transfer};

/// The port on the sandbox's loopback that leads to the proxy. It is above Linux's ephemeral range, and far
/// from the ports that development servers pick.
pub const PROXY_PORT: u16 = 61080;

/// Where init answers DNS queries, and the first and last of the addresses that it gives to names.
#[derive(Clone, Copy)]
pub struct Addresses {
    pub resolver: Ipv4Addr,
    pub names: [Ipv4Addr; 2],
}

pub const LOOPBACK: Addresses = Addresses {
    resolver: Ipv4Addr::new(127, 0, 0, 53),
    names: [Ipv4Addr::new(127, 128, 0, 1), Ipv4Addr::new(127, 255, 255, 254)],
};
/// A container has a loopback of its own, so a guest that runs containers uses the range for benchmarks (RFC 2544).
pub const NESTED: Addresses = Addresses {
    resolver: Ipv4Addr::new(198, 18, 0, 53),
    names: [Ipv4Addr::new(198, 18, 1, 1), Ipv4Addr::new(198, 19, 255, 254)],
};
pub const SSH_SOCKET: &str = "/dev/shm/.ssh-agent";
/// How many look-ups may await their answers.
pub const MAX_LOOK_UPS: usize = 32;

/// Unless a rule allows it, such a name is the sandbox's own loopback (RFC 6761).
pub fn is_local_name(name: &str) -> bool {
    name == "localhost" || name.ends_with(".localhost")
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    Start(Command),
    Go,
    /// Send this signal to the command's process group.
    Signal(i32),
    Resize(WindowSize),
    /// To a guest: the call of the last [`Event::Refused`] may now return its error.
    Proceed,
    /// Answers the oldest [`Event::LookUp`]: the ports on which that name may be reached, if any.
    Ports(Vec<u16>),
    /// Connect to this port inside, and answer with a [`Purpose::Inbound`] stream or [`Event::Unanswered`].
    Dial {
        ticket: u32,
        port: u16,
    },
    /// Answer with [`Event::Ready`], and run until told to finish.
    Stay,
    Job(JobId, JobRequest),
    /// Answer with a [`Purpose::Transfer`] stream, and do this over it.
    Transfer(JobId, Transfer),
    Finish,
    /// To a guest's shim: bring the link to rest, so that the guest can be saved, and answer [`Event::Parked`].
    Park,
    /// To that shim: carry on, and answer [`Event::Awake`].
    Wake,
    /// The next command has these too. Their outer ends come after those of its standard streams.
    Pipes(Vec<Pipe>),
    /// Before `Start` or `Stay`: listen at [`SSH_SOCKET`], and send each connection as a [`Purpose::SshAgent`] stream.
    ListenForSsh,
}

impl Message for Request {
    const MAX_BYTES: usize = 8 << 20;
}

/// A claim by init. The host bounds it, and escapes its text before showing it.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Event {
    /// Carries, in order: the listener for egress, the terminal if there is one, and the host's end of each
    /// of input, output and error that is a pipe.
    Ready,
    /// The command was suspended from its terminal.
    Suspended,
    LimitHit(Limit),
    /// In a guest: the command is over, and what remains is to send its output and changes.
    Finishing,
    Ended(Ending),
    /// init could not do what was asked.
    Failed(String),
    /// In a guest: a system call was refused, and waits for [`Request::Proceed`].
    Refused(Call),
    /// In a guest: the decoy with this index was opened.
    Touched(u8),
    /// From the shim, and its last: the guest broke the link's protocol.
    Malformed(String),
    /// The workload asks for the address of this name.
    LookUp(String),
    /// Carries a connection inside the sandbox.
    Stream(Purpose),
    /// Nothing listens on the port of the [`Request::Dial`] with this ticket.
    Unanswered(u32),
    Job(JobId, JobEvent),
    /// From the shim: the link is at rest.
    Parked,
    /// From the shim: it is in use again.
    Awake,
    /// In a long-lived sandbox that was told to terminate: none of the workload's processes is left.
    Terminated,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Purpose {
    /// The workload has connected to the address that it was given for this name.
    Outbound {
        name: String,
        port: u16,
    },
    /// For the [`Request::Dial`] with this ticket.
    Inbound(u32),
    Transfer(JobId),
    SshAgent,
}

/// A system call that the workload's filter refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Call {
    pub number: u32,
    pub class: Class,
}

/// What a refused call is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Class {
    RawSocket,
    Mount,
    Namespace,
    Trace,
    Privilege,
    Admin,
    /// Runtimes try it to see whether it is there.
    Probe,
    Other,
}

/// A limit that a guest's own kernel enforces.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Limit {
    Memory,
    Pids,
    Disk,
}

impl Message for Event {
    const MAX_BYTES: usize = 16 << 10;
}
