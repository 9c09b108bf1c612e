//! What can be done with a sandbox.

use std::path::{Path, PathBuf};
use std::time::Duration;

use cofferdam_state::Depth;
use cofferdam_supervisor::Handle;
use cofferdam_wire::{Failure, Step};

use crate::{Command, Error, Output, check_ready};

type Result<T> = std::result::Result<T, Error>;

/// A long-lived sandbox. Threads may share it. It outlives this value and this process, until it is
/// [removed](Self::remove) or its policy's `timeout` passes.
pub struct Sandbox(pub(crate) Handle);

/// What [`Sandbox::apply`] did. The paths are relative to the workspace.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Applied {
    /// These are now on the host as they were reviewed.
    pub applied: Vec<PathBuf>,
    /// These were held back, each with its reason and remedy.
    pub held: Vec<(PathBuf, String)>,
    /// How many paths the sandbox has changed since a diff showed them.
    pub unreviewed: usize,
}

impl std::fmt::Debug for Sandbox {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_tuple("Sandbox").field(&self.id()).finish()
    }
}

impl Sandbox {
    /// Finds one by its name or its id.
    pub fn open(name: &str) -> Result<Self> {
        check_ready()?;
        Handle::find(name).map(Self).map_err(Error)
    }

    /// All of this user's, oldest first. Stopped ones are among them while they have snapshots or changes.
    pub fn list() -> Result<Vec<Self>> {
        check_ready()?;
        Ok(Handle::list().map_err(Error)?.0.into_iter().map(Self).collect())
    }

    /// Twelve hexadecimal digits.
    pub fn id(&self) -> &str {
        self.0.id()
    }

    /// The name that it was given, if any.
    pub fn name(&self) -> Option<&str> {
        self.0.name()
    }

    /// The JSON of `cofferdam inspect --json`.
    pub fn inspect(&self) -> Result<String> {
        self.0.inspect().map(|facts| facts.to_string()).map_err(Error)
    }

    /// Runs a command to its end. One that fails, or is not found, is no error: see its status.
    pub fn exec(&self, command: &Command) -> Result<Output> {
        let ran = self.0.output(command.exec.clone(), &command.input, command.max_output).map_err(Error)?;
        Ok(Output {
            status: ran.finished.status,
            stdout: ran.stdout,
            stderr: ran.stderr,
            truncated: ran.is_truncated,
            notes: ran.finished.lines,
        })
    }

    /// Leaves a command running, with no streams. It may have no timeout. Returns its pid inside.
    pub fn detach(&self, command: &Command) -> Result<u32> {
        let started = self.0.detach(command.exec.clone()).map_err(Error)?;
        started.map_err(|ended| Error(Failure::new("start the command", ended.lines.join("; "))))
    }

    /// Copies a file or a tree in, as `cp -r` would.
    pub fn copy_in(&self, from: impl AsRef<Path>, to: impl AsRef<Path>) -> Result<()> {
        self.0.copy_in(from.as_ref(), to.as_ref()).map_err(Error)
    }

    /// Copies a file or a tree out. Returns a line for each special file or outward link that was left out.
    pub fn copy_out(&self, from: impl AsRef<Path>, to: impl AsRef<Path>) -> Result<Vec<String>> {
        self.0.copy_out(from.as_ref(), to.as_ref()).map_err(Error)
    }

    /// Holds every process still.
    pub fn pause(&self) -> Result<()> {
        self.0.set_paused(true).map_err(Error)
    }

    /// Ends a pause, or an alert's freeze.
    pub fn resume(&self) -> Result<()> {
        self.0.set_paused(false).map_err(Error)
    }

    /// Puts off its timeout, and returns its new end.
    pub fn extend(&self, by: Duration) -> Result<std::time::SystemTime> {
        self.0.extend(by).map_err(Error)
    }

    /// Opens egress to `HOST[:PORT]` for a time, after which its connections are closed.
    pub fn grant(&self, host: &str, time: Duration) -> Result<()> {
        host.parse().step("grant it").and_then(|rule| self.0.grant(&rule, time)).map(drop).map_err(Error)
    }

    /// Takes back a grant, or a rule of the policy's, and closes its connections.
    pub fn revoke(&self, host: &str) -> Result<()> {
        host.parse().step("revoke it").and_then(|rule| self.0.revoke(&rule)).map(drop).map_err(Error)
    }

    /// Saves all that the sandbox can write, and on gVisor and in a microVM, its processes. It is refused where
    /// the sandbox writes to the host's own files.
    pub fn snapshot(&self, name: &str) -> Result<()> {
        self.0.snapshot(name, Depth::Whole).map_err(Error)
    }

    /// The snapshots' names, oldest first.
    pub fn snapshots(&self) -> Vec<String> {
        self.0.snapshots().into_iter().map(|snapshot| snapshot.name).collect()
    }

    /// Removes a snapshot.
    pub fn remove_snapshot(&self, name: &str) -> Result<()> {
        self.0.remove_snapshot(name).map_err(Error)
    }

    /// Returns to a snapshot. After an error the sandbox is as it was.
    pub fn rollback(&self, name: &str) -> Result<()> {
        self.0.roll_back(name, Depth::Whole).map(drop).map_err(Error)
    }

    /// Starts a copy of the sandbox as it is now, with its own jail, log and id.
    pub fn fork(&self) -> Result<Self> {
        let fork = self
            .0
            .fork(None, Depth::Whole, vec![None], None)
            .and_then(|mut forks| forks.pop().ok_or("none started").step("fork"));
        fork.map(Self).map_err(Error)
    }

    /// In review mode, the changes as a patch for `git apply`. Its control characters are not escaped.
    pub fn diff(&self) -> Result<Vec<u8>> {
        let request = cofferdam_tree::Request { shows_ignored: true, ..Default::default() };
        let (mut diff, mut patch) = (self.0.diff(request, true).map_err(Error)?, Vec::new());
        diff.write(&mut patch).step("write the patch").map(|()| patch).map_err(Error)
    }

    /// Writes to the workspace what the last diff showed, or if there was none, the changes as they are now.
    pub fn apply(&self) -> Result<Applied> {
        self.apply_paths(&[])
    }

    /// As [`Self::apply`], at and beneath these paths of the workspace's. With none, it is that.
    pub fn apply_paths(&self, paths: &[PathBuf]) -> Result<Applied> {
        let report = self.0.apply(paths, false).map_err(Error)?;
        let held = report.held.into_iter().map(|(path, hold)| (path, hold.to_string())).collect();
        Ok(Applied { applied: report.applied, held, unreviewed: report.unreviewed })
    }

    /// Ends the sandbox, and removes its snapshots and unapplied changes.
    pub fn remove(self) -> Result<()> {
        match self.0.remove(false).map_err(Error)? {
            (cofferdam_supervisor::status::FAILED_AFTER_START, lines) => {
                Err(Error(Failure::new("end the sandbox in order", lines.join("; "))))
            }
            _ => Ok(()),
        }
    }
}
