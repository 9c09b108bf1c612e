//! Connects the caller's standard streams to the command's.
//!
//! Bytes are always copied. Handed the caller's own descriptors, a workload could reopen a pipe from its other
//! end, change a file's mode, or point a socket somewhere else.

mod input;
mod notes;
mod output;
mod pipes;
mod terminal;

use std::io;
use std::io::{PipeReader, PipeWriter};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::thread::{Builder, JoinHandle};

use cofferdam_sys::signal;
use cofferdam_sys::signal::Signal;
use cofferdam_sys::wait::ready;
use cofferdam_wire::init::{Stream, Streams, Terminal};
pub use notes::{Notes, Screen};
pub use output::LAST_BYTES;
pub use pipes::NamedPipes;
use rustix::event::PollFlags;
use rustix::fs::{FileType, fstat};
use rustix::io::Errno;
use rustix::stdio::{stderr, stdin, stdout};
use rustix::termios::{LocalModes, isatty, tcgetattr};
pub use terminal::{CallerTerminal, GUARD_ARGUMENT, guard_terminal};

/// Mirrors the caller's streams: a terminal for each that is one, and a pipe for each that is not.
pub fn plan() -> Streams {
    let kind = |fd| if isatty(fd) { Stream::Terminal } else { Stream::Pipe };
    let identity = |fd| fstat(fd).ok().map(|stat| (stat.st_dev, stat.st_ino));
    let input = kind(stdin());
    // The next program in a pipeline, such as a pager, may want the terminal for itself.
    let in_pipeline = matches!(file_type(stdout()), FileType::Fifo | FileType::Socket);
    Streams {
        input,
        output: kind(stdout()),
        error: (identity(stdout()) != identity(stderr())).then(|| kind(stderr())),
        terminal: screen().map(|screen| Terminal {
            size: terminal::size_of(screen),
            interactive: input == Stream::Terminal && !in_pipeline,
        }),
    }
}

/// Where what is written to the sandbox's terminal goes.
fn screen() -> Option<BorrowedFd<'static>> {
    [stdout(), stderr(), stdin()].into_iter().find(|fd| isatty(fd))
}

fn keyboard() -> Option<BorrowedFd<'static>> {
    [stdin(), stdout()].into_iter().find(|fd| isatty(fd))
}

fn file_type(fd: BorrowedFd<'_>) -> FileType {
    fstat(fd).map_or(FileType::Unknown, |stat| FileType::from_raw_mode(stat.st_mode))
}

/// Tells the threads that the command is over. End of file cannot: a workload can leave a descriptor in flight.
#[derive(Clone)]
struct Done(Arc<PipeReader>);

impl Done {
    fn is_set(&self) -> bool {
        ready([Some((self.0.as_fd(), PollFlags::IN))], Some(std::time::Duration::ZERO))
            .is_ok_and(|[done]| done)
    }

    /// Waits until `fd` is ready for `events`, and returns false if the command is over.
    fn wait(&self, fd: impl AsFd, events: PollFlags) -> bool {
        ready([Some((fd.as_fd(), events)), Some((self.0.as_fd(), PollFlags::IN))], None)
            .is_ok_and(|[_, done]| !done)
    }
}

pub fn write_all(to: impl AsFd, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match rustix::io::write(&to, bytes) {
            Ok(written) => bytes = &bytes[written..],
            Err(Errno::AGAIN | Errno::INTR) => drop(ready([Some((to.as_fd(), PollFlags::OUT))], None)?),
            Err(errno) => return Err(errno.into()),
        }
    }
    Ok(())
}

/// The threads that copy the streams.
pub struct Relays {
    done: PipeWriter,
    input: Option<JoinHandle<()>>,
    /// The last one carries the command's errors.
    outputs: Vec<JoinHandle<io::Result<output::Copied>>>,
    pub terminal: Option<CallerTerminal>,
    /// The sandbox's terminal, while no keys are copied to it.
    without_keys: Option<(OwnedFd, Done)>,
}

impl Relays {
    /// `fds` are the ends that init sent for `streams`, and then for `pipes`.
    pub fn start(
        streams: &Streams,
        pipes: NamedPipes,
        mode: cofferdam_policy::Terminal,
        using: Screen,
        mut fds: impl Iterator<Item = OwnedFd>,
    ) -> io::Result<Self> {
        let mut next = || {
            let fd = fds.next().ok_or_else(|| io::Error::other("init sent too few descriptors"))?;
            rustix::io::ioctl_fionbio(&fd, true)?;
            io::Result::Ok(fd)
        };
        let (reader, writer) = io::pipe()?;
        let done = Done(Arc::new(reader));
        let mut relays =
            Self { done: writer, input: None, outputs: Vec::new(), terminal: None, without_keys: None };
        let mut outputs = Vec::new();

        if let (Some(wanted), Some(screen)) = (streams.terminal, screen()) {
            let inner = next()?;
            using.lock().inner = Some(inner.try_clone()?);
            let caller = CallerTerminal::new(screen, wanted, using)?;
            let screen_filter = Some(caller.filter(mode));
            (relays.terminal, relays.without_keys) = (Some(caller), Some((inner.try_clone()?, done.clone())));
            if streams.input == Stream::Terminal {
                relays.copy_keys()?;
            }
            outputs.push((inner, screen, screen_filter));
        }
        if streams.input == Stream::Pipe {
            let (pipe, done) = (next()?, done.clone());
            match input::Source::of_stdin() {
                Some(source) => relays.input = Some(spawn(move || source.copy_as_read(&pipe, &done))?),
                // Not joined, because it may be stuck reading a device.
                None => drop(spawn(move || input::copy_all(stdin(), &pipe, &done))?),
            }
        }
        if streams.output == Stream::Pipe {
            outputs.insert(
                if streams.error == Some(Stream::Terminal) { 0 } else { outputs.len() },
                (next()?, stdout(), None),
            );
        }
        if streams.error == Some(Stream::Pipe) {
            outputs.push((next()?, stderr(), None));
        }
        for (pipe, callers) in pipes.0 {
            let (inner, done) = (next()?, done.clone());
            if pipe.is_input {
                spawn(move || input::copy_all(callers.as_fd(), &inner, &done))?;
            } else {
                relays.outputs.push(spawn(move || output::copy(inner, callers.as_fd(), None, &done))?);
            }
        }
        for (from, to, screen_filter) in outputs {
            let done = done.clone();
            relays.outputs.push(spawn(move || output::copy(from, to, screen_filter, &done))?);
        }
        Ok(relays)
    }

    fn copy_keys(&mut self) -> io::Result<()> {
        if let (Some((inner, done)), Some(keyboard), Some(caller)) =
            (self.without_keys.take(), keyboard(), &mut self.terminal)
        {
            let keys = caller.keys();
            caller.interactive |= !isatty(stdin());
            spawn(move || input::copy_keys(keyboard, &inner, &done, &keys))?;
        }
        Ok(())
    }

    /// Whether [`Self::attend_terminal`] could yet find anything to do. No event tells of that.
    pub fn awaits_terminal(&self) -> bool {
        (self.without_keys.is_some() || self.terminal.as_ref().is_some_and(CallerTerminal::is_yet_to_take))
            && keyboard().is_some()
    }

    /// Makes the caller's terminal raw if it has come to need it: Cofferdam has been brought to the foreground,
    /// or a program with other input, such as a pager, has started to wait for single keys or a password.
    pub fn attend_terminal(&mut self) -> io::Result<()> {
        let modes = self.without_keys.as_ref().and_then(|(inner, _)| tcgetattr(inner).ok());
        if modes.is_some_and(|modes| !modes.local_modes.contains(LocalModes::ICANON | LocalModes::ECHO)) {
            self.copy_keys()?;
        }
        self.terminal.as_mut().map_or(Ok(()), CallerTerminal::take)
    }

    /// Stops this process by `raise`, with the terminal as the caller had it, until the shell resumes it.
    pub fn suspend(&mut self, raise: impl FnOnce() -> rustix::io::Result<()>) -> io::Result<()> {
        self.terminal.iter_mut().for_each(CallerTerminal::release);
        raise()?;
        signal::unblock(&[Signal::TSTP])?;
        signal::block(&[Signal::TSTP])?;
        self.attend_terminal()
    }

    /// Once the command is over, delivers the rest of its output, and returns the end of its errors, and the outputs that are still open.
    pub fn finish(self) -> io::Result<(Vec<u8>, Vec<OwnedFd>)> {
        drop(self.done);
        let _ = self.input.map(JoinHandle::join);
        let joined: Vec<_> = self.outputs.into_iter().map(JoinHandle::join).collect();
        joined.into_iter().try_fold((Vec::new(), Vec::new()), |(_, mut open), copied| {
            let (tail, output) = copied.map_err(|_| io::Error::other("a thread panicked"))??;
            open.extend(output);
            Ok((tail, open))
        })
    }
}

fn spawn<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> io::Result<JoinHandle<T>> {
    Builder::new().stack_size(256 << 10).spawn(work)
}
