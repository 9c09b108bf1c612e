//! Carries init's messages and descriptors over one byte stream, the *link*, into a guest.
//!
//! The [`relay`] in the guest turns init's descriptors into streams. The [`shim`] on the host, in a jail of
//! its own, turns them back. So the supervisor sees the same channel in every tier, and never decodes the link.
//!
//! A guest starts *parked*: it has said so, and neither end sends more until the host greets it. It is parked again
//! for each snapshot, so no frame is ever caught half-way. Snapshots hold this protocol, so it only ever grows.

#[cfg(feature = "fuzz")]
pub mod fuzz;
mod jobs;
mod mux;
pub mod relay;
pub mod shim;

use std::time::Duration;

use cofferdam_wire::Message;
use cofferdam_wire::init::{Event, Pipe, Purpose, Request, Stream, Streams};
use cofferdam_wire::job::JobId;
pub use mux::Mux;
use serde::{Deserialize, Serialize};

/// The stream of a microVM's changes that await review. The command's own have the other numbers below the connections'.
const CHANGES: u32 = 8;
/// The stream between a microVM's mirror and the gate.
const MIRROR: u32 = u32::MAX;
const FIRST_CONNECTION: u32 = 16;
const MAX_CONNECTIONS: usize = 512;

#[derive(Serialize, Deserialize)]
pub enum ToGuest {
    /// The only message for a parked guest, which answers [`FromGuest::Awake`].
    Greeting(Greeting, Present),
    Request(Request),
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Greeting {
    /// The guest has only booted. This describes it, and is opaque to the shim.
    Setup(Vec<u8>),
    /// The same shim is still there, with its streams.
    Wake,
    /// The guest was restored from a snapshot, and all that it knew of the host is gone.
    Restored,
}

/// What a guest that has been asleep, or cloned, cannot know.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Present {
    /// Since 1970.
    pub time: Duration,
    pub seed: [u8; 32],
}

impl Message for ToGuest {
    const MAX_BYTES: usize = Request::MAX_BYTES;
}

#[derive(Serialize, Deserialize)]
pub enum FromGuest {
    Event(Event),
    /// The workload has connected to the proxy's port, and this new stream is that connection.
    Connect(u32),
    Alive,
    /// This new stream is the connection of an `Event::Stream`.
    Stream(u32, Purpose),
    Awake,
    /// A job's streams have the numbers from `first` on.
    Started {
        job: JobId,
        pid: u32,
        first: u32,
    },
}

impl Message for FromGuest {
    const MAX_BYTES: usize = Event::MAX_BYTES;
}

/// Which way a stream's bytes go.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Flow {
    In,
    Out,
    Both,
}

/// A command's streams, in the order of `Event::Ready`.
fn flows(streams: &Streams, pipes: &[Pipe]) -> Vec<Flow> {
    let piped = |stream, flow| (stream == Some(Stream::Pipe)).then_some(flow);
    let all = [
        streams.terminal.map(|_| Flow::Both),
        piped(Some(streams.input), Flow::In),
        piped(Some(streams.output), Flow::Out),
        piped(streams.error, Flow::Out),
    ];
    let further = pipes.iter().map(|pipe| if pipe.is_input { Flow::In } else { Flow::Out });
    all.into_iter().flatten().chain(further).collect()
}
