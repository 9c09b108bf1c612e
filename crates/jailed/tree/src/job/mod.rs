//! Has a confined process do one piece of work on a tree.
//!
//! The process is a fresh execution of this binary. Before it reads anything, Landlock leaves it only the job's own
//! directories, and a filter leaves it no socket and no way to start a program.

mod worker;

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use cofferdam_wire::{Channel, Message, path_bytes};
use serde::{Deserialize, Serialize};
pub use worker::main;

use crate::{Applied, Change, Ignored, Request, Scope, encoding};

/// The first argument with which the binary must call [`main`], before it does anything else.
pub const ARGUMENT: &str = "__tree";

/// Where the changes of a sandbox under review are.
#[derive(Serialize, Deserialize)]
pub enum Origin {
    /// The upper directory of an overlay. It need not exist.
    Layer(#[serde(with = "path_bytes")] PathBuf),
    /// A guest's stream, which is the job's descriptor.
    Stream,
}

#[derive(Serialize, Deserialize)]
pub enum Subject {
    Review {
        /// The review's own state.
        #[serde(with = "path_bytes")]
        directory: PathBuf,
        scope: Scope,
        /// The name of the layer, if it can be replaced by a rollback.
        layer: Option<String>,
        origin: Origin,
        /// The sandbox may still be writing.
        is_live: bool,
    },
    Journal {
        #[serde(with = "path_bytes")]
        top: PathBuf,
        #[serde(with = "path_bytes")]
        journal: PathBuf,
        /// For the journal of what an undo replaces.
        undo_id: String,
    },
}

#[derive(Serialize, Deserialize)]
enum Action {
    Count,
    /// With `is_review`, what is shown is what an apply will write.
    Diff {
        request: Request,
        is_review: bool,
    },
    Apply {
        #[serde(with = "encoding::list")]
        paths: Vec<PathBuf>,
        overwrite: bool,
    },
    CopyShown,
}

#[derive(Serialize, Deserialize)]
enum Job {
    /// The list has what else it may read.
    Changes(Box<Subject>, Action, #[serde(with = "encoding::list")] Vec<PathBuf>),
    /// Writes an archive of this path to the descriptor, under the label if one is given.
    Pack(OsString, Option<OsString>),
    /// Unpacks the descriptor's archive at this path, as `cp -r` would the one thing with this label.
    Unpack { target: OsString, label: OsString, max_bytes: u64 },
}

#[derive(Serialize, Deserialize)]
enum Answer {
    Done,
    Count(usize),
    /// The text follows on the pipe, and then another answer.
    Shown(Vec<Change>, #[serde(with = "encoding::pairs")] Vec<(PathBuf, Ignored)>),
    Applied(Applied),
    Skipped(#[serde(with = "encoding::list")] Vec<PathBuf>),
    Failed(String),
}

impl Message for Job {
    const MAX_BYTES: usize = 16 << 20;
}

impl Message for Answer {
    const MAX_BYTES: usize = 512 << 20;
}

/// Dropping it ends the process.
struct Worker {
    process: Child,
    channel: Channel<Job, Answer>,
}

impl Worker {
    fn start(job: &Job, fds: &[BorrowedFd<'_>]) -> io::Result<Self> {
        let (channel, socket) = Channel::pair()?;
        let mut command = Command::new("/proc/self/exe");
        // Git's configuration may name a path in the home directory.
        command
            .arg0("cofferdam")
            .arg(ARGUMENT)
            .env_clear()
            .envs(std::env::var_os("HOME").map(|home| ("HOME", home)));
        let process =
            command.current_dir("/").stdin(socket).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        drop(command);
        let worker = Self { process, channel };
        worker.channel.send_with(job, fds).map_err(io::Error::other).map(|()| worker)
    }

    fn hear(&mut self) -> io::Result<Answer> {
        match self.channel.receive() {
            Ok(Answer::Failed(cause)) => Err(io::Error::other(cause)),
            Ok(answer) => Ok(answer),
            Err(_) => {
                let _ = self.process.kill();
                Err(io::Error::other(format!(
                    "the process that reads the files ended early, with {}",
                    self.process.wait()?
                )))
            }
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let _ = (self.process.kill(), self.process.wait());
    }
}

fn out_of_turn() -> io::Error {
    io::Error::other("the process that reads the files answered out of turn")
}

/// A diff whose text is yet to be written. It holds no lock meanwhile.
pub struct Shown {
    pub changes: Vec<Change>,
    pub ignored: Vec<(PathBuf, Ignored)>,
    /// It is written after the text.
    pub appendix: Vec<u8>,
    text: io::PipeReader,
    worker: Worker,
}

impl Shown {
    pub fn write(&mut self, out: &mut dyn Write) -> io::Result<()> {
        io::copy(&mut self.text, out)?;
        self.worker.hear().and_then(|_| out.write_all(&self.appendix))
    }
}

/// The changes of one sandbox to one directory.
pub struct Changes {
    pub subject: Subject,
    /// For [`Origin::Stream`].
    pub stream: Option<OwnedFd>,
}

impl Changes {
    fn start(mut self, action: Action, text: Option<BorrowedFd<'_>>) -> io::Result<Worker> {
        let top = match &mut self.subject {
            // The worker cannot follow git's configuration out of the tree, to what that names within it.
            Subject::Review { scope, .. } => {
                scope.protect.extend(cofferdam_workspace::named_by_configuration(&scope.top));
                scope.top.clone()
            }
            Subject::Journal { top, .. } => top.clone(),
        };
        // A linked worktree's index lies outside it.
        let readable = cofferdam_workspace::shared_repository(&top).into_iter().collect();
        let spool = self.stream.as_ref().and_then(|_| tempfile::tempfile().ok());
        let fds = [text, self.stream.as_ref().map(AsFd::as_fd), spool.as_ref().map(AsFd::as_fd)];
        Worker::start(
            &Job::Changes(self.subject.into(), action, readable),
            &fds.into_iter().flatten().collect::<Vec<_>>(),
        )
    }

    /// How many paths differ, held or not.
    pub fn count(self) -> io::Result<usize> {
        let Answer::Count(count) = self.start(Action::Count, None)?.hear()? else {
            return Err(out_of_turn());
        };
        Ok(count)
    }

    /// Without `is_review`, what an apply would write stays as it was.
    pub fn diff(self, request: Request, is_review: bool) -> io::Result<Shown> {
        let (text, writer) = io::pipe()?;
        let mut worker = self.start(Action::Diff { request, is_review }, Some({ writer }.as_fd()))?;
        let Answer::Shown(changes, ignored) = worker.hear()? else { return Err(out_of_turn()) };
        Ok(Shown { changes, ignored, appendix: Vec::new(), text, worker })
    }

    /// Applies a review's changes, or undoes a journal's.
    pub fn apply(self, paths: &[PathBuf], overwrite: bool) -> io::Result<Applied> {
        let mut worker = self.start(Action::Apply { paths: paths.into(), overwrite }, None)?;
        let Answer::Applied(applied) = worker.hear()? else { return Err(out_of_turn()) };
        Ok(applied)
    }

    /// As [`crate::Review::copy_shown`].
    pub fn copy_shown(self) -> io::Result<()> {
        self.start(Action::CopyShown, None)?.hear().map(drop)
    }
}

/// Sends an archive of `source`, which has no link in it, as `cp -r` would take that.
pub fn pack(source: &Path, label: Option<OsString>, to: BorrowedFd<'_>) -> io::Result<()> {
    Worker::start(&Job::Pack(source.into(), label), &[to])?.hear().map(drop)
}

/// Unpacks an archive as `cp -r` would put what has this label at `target`. Returns the first of the entries that were left out.
pub fn unpack(
    from: BorrowedFd<'_>,
    target: &Path,
    label: OsString,
    max_bytes: u64,
) -> io::Result<Vec<PathBuf>> {
    let mut worker = Worker::start(&Job::Unpack { target: target.into(), label, max_bytes }, &[from])?;
    let Answer::Skipped(skipped) = worker.hear()? else { return Err(out_of_turn()) };
    Ok(skipped)
}
