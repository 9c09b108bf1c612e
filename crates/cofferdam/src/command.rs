//! A command for a sandbox, and what came of it.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use cofferdam_supervisor::Exec;

/// A command for [`crate::Sandbox::exec`] or [`crate::Sandbox::detach`].
#[derive(Clone, Debug)]
#[must_use]
pub struct Command {
    pub(crate) exec: Exec,
    pub(crate) input: Vec<u8>,
    pub(crate) max_output: usize,
}

impl Command {
    /// The program, and then its arguments. No shell is involved.
    pub fn new(words: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        let exec = Exec { arguments: words.into_iter().map(Into::into).collect(), ..Exec::default() };
        Self { exec, input: Vec::new(), max_output: 16 << 20 }
    }

    /// Sets a variable, on top of the sandbox's own.
    pub fn env(mut self, name: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        self.exec.environment.push((name.into(), value.into()));
        self
    }

    /// Where it starts. A relative path starts where the sandbox's other commands do.
    pub fn directory(mut self, directory: impl Into<PathBuf>) -> Self {
        self.exec.directory = Some(directory.into().into());
        self
    }

    /// Its standard input, which is otherwise empty.
    pub fn input(self, bytes: impl Into<Vec<u8>>) -> Self {
        Self { input: bytes.into(), ..self }
    }

    /// Kills it after this time, with status 124.
    pub fn timeout(mut self, time: Duration) -> Self {
        self.exec.timeout = Some(time);
        self
    }

    /// How many bytes of each output to keep. The default is 16 MiB.
    pub fn max_output(self, bytes: usize) -> Self {
        Self { max_output: bytes, ..self }
    }
}

/// A command that has ended.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Output {
    /// As `cofferdam exec` would exit.
    pub status: u8,
    /// The start of its standard output.
    pub stdout: Vec<u8>,
    /// The start of its standard error.
    pub stderr: Vec<u8>,
    /// Whether it wrote more than [`Command::max_output`] to either.
    pub truncated: bool,
    /// Cofferdam's own lines: what was refused and how to permit it, alerts, and limits that were hit.
    pub notes: Vec<String>,
}
