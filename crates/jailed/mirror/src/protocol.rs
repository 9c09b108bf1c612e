//! What the two sides say. The host speaks first, except for [`FromGuest::Bell`].

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::files::Name;
use crate::stamp::{Stamp, Time};

/// The error once the stream has ended.
pub const GONE: &str = "the other side has gone";
const BUFFER_BYTES: usize = 128 << 10;

#[derive(Serialize, Deserialize)]
pub(crate) enum ToGuest {
    /// The next look is to cover this name too.
    Doubt(Name),
    /// A new disk has only whole seconds. This is a file's exact modification time.
    Date(Name, Time),
    /// Answered by each `Seen`, and then `Looked`.
    Look(Extent),
    /// Answered by `Offer`, and a file's content.
    Get(Name),
    /// A file's content follows. It is answered by `Outcome`.
    Put(Box<Put>),
    /// The two sides agree on all that there was at the first look since the last rest.
    Rest,
    /// As `Rest`, once the workload is gone. It is answered by `Left`, when the guest's disk is in order.
    Leave,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Extent {
    /// What may have changed since the last look.
    News,
    Everything,
    /// Nothing, but each directory is watched from now on.
    Watch,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum FromGuest {
    /// The guest has something to be looked at.
    Bell(Urge),
    Seen(Seen),
    /// `newest` is the latest change time among all that was seen.
    Looked {
        urge: Urge,
        now: Time,
        newest: Time,
    },
    /// Each of these two has the guest's time.
    Offer(Option<(Stamp, Item)>, Time),
    Outcome(Outcome, Time),
    Left,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Urge {
    None,
    /// A command waits until the two sides agree.
    Waiting,
    /// The workload is gone.
    Last,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Seen {
    At(Name, Option<Stamp>),
    /// All that lies beneath this directory follows.
    Listing(Name),
    /// Nothing is known of this name, nor of what lies beneath it.
    Unreadable(Name),
}

/// What a path is to become.
#[derive(Clone, Serialize, Deserialize)]
pub enum Item {
    Absent,
    Directory { mode: u32 },
    Symlink(Vec<u8>),
    File { mode: u32, modified: i128, size: u64 },
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Put {
    pub name: Name,
    /// The change is made only if the path is still like this.
    pub expected: Option<Stamp>,
    pub how: How,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum How {
    Replace(Item),
    /// The other side's file was written in place. Doing the same keeps its other names, and its readers, in step.
    InPlace(Item),
    /// The path becomes another name of this file, if that is still like this.
    Link(Name, Stamp),
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Outcome {
    Done(Option<Stamp>),
    /// The source or the target has changed meanwhile.
    Stale,
    /// With this `errno`.
    Failed(i32),
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Chunk {
    /// This many bytes follow. What no chunk covers is a hole.
    Data { offset: u64, length: u32 },
    /// A file is torn if it changed while it was read.
    End { is_torn: bool },
}

pub(crate) fn malformed() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the stream of changes is malformed")
}

/// One end of the stream.
pub(crate) struct Line {
    pub input: BufReader<File>,
    pub output: BufWriter<File>,
}

impl Line {
    pub fn new(socket: OwnedFd) -> io::Result<Self> {
        Ok(Self {
            input: BufReader::with_capacity(BUFFER_BYTES, socket.try_clone()?.into()),
            output: BufWriter::with_capacity(BUFFER_BYTES, socket.into()),
        })
    }

    pub fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        cofferdam_tree::framing::write(&mut self.output, message)
    }

    /// Before it can wait, it sends what is buffered.
    pub fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        if !self.has_input() {
            self.output.flush()?;
        }
        if io::BufRead::fill_buf(&mut self.input)?.is_empty() {
            return Err(io::Error::other(GONE));
        }
        cofferdam_tree::framing::read(&mut self.input)?.ok_or_else(malformed)
    }

    pub fn has_input(&self) -> bool {
        !self.input.buffer().is_empty()
    }

    pub fn source(&self) -> BorrowedFd<'_> {
        self.input.get_ref().as_fd()
    }
}
