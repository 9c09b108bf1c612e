//! A command to start inside, its streams, and how it ends.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Command {
    pub arguments: Vec<OsString>,
    pub environment: Vec<(OsString, OsString)>,
    pub directory: OsString,
    pub streams: Streams,
    /// A further seccomp filter, for the command alone.
    pub filter: Option<Bpf>,
    /// If given, the only files and directories from which the command may execute.
    pub programs: Option<Vec<OsString>>,
}

/// Instructions, as `code`, `jt`, `jf` and `k`.
pub type Bpf = Vec<(u16, u8, u8, u32)>;

/// How the command's standard streams are connected.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Streams {
    pub input: Stream,
    pub output: Stream,
    /// `None` shares the output's stream, which keeps the two in order.
    pub error: Option<Stream>,
    pub terminal: Option<Terminal>,
}

impl Streams {
    pub const PIPES: Self =
        Self { input: Stream::Pipe, output: Stream::Pipe, error: Some(Stream::Pipe), terminal: None };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stream {
    Pipe,
    Terminal,
}

/// A further pipe of the command's, as a shell makes for `<(...)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pipe {
    pub descriptor: i32,
    /// The command reads it.
    pub is_input: bool,
}

/// As many as fit in one message beside the standard streams.
pub const MAX_PIPES: usize = 11;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Terminal {
    pub size: WindowSize,
    /// The caller's terminal is raw, so this one does the echoing and the output processing.
    pub interactive: bool,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct WindowSize {
    pub rows: u16,
    pub columns: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ending {
    Exited(u8),
    Signalled(u8),
    /// The command could not be executed, for this `errno`.
    NotStarted(i32),
}
