//! The caller's terminal: raw while the sandbox's own does the work, and restored on any exit.

use std::io;
use std::io::{BufRead, Read, Write};
use std::os::fd::BorrowedFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdin, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cofferdam_sys::signal;
use cofferdam_sys::signal::Signal;
use cofferdam_terminal::Filter;
use cofferdam_wire::init::{Terminal, WindowSize};
use rustix::stdio::stderr;
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};

use crate::notes::Screen;

/// The first argument of the process that runs [`guard_terminal`].
pub const GUARD_ARGUMENT: &str = "__terminal-guard";

#[derive(Default)]
pub(super) struct Keys {
    pub suspend_typed: AtomicBool,
    pub interrupt_typed: AtomicBool,
}

pub struct CallerTerminal {
    screen: BorrowedFd<'static>,
    /// Whether it should be raw.
    pub(super) interactive: bool,
    /// The sandbox's terminal leaves output processing to this one.
    processes_output: bool,
    keys: Arc<Keys>,
    /// While the terminal is raw, the process that will restore it.
    guard: Option<Child>,
    using: Screen,
    reset: Arc<Mutex<Reset>>,
}

/// The sequences that put the terminal's modes back, which the guard writes if this process is killed.
#[derive(Default)]
struct Reset {
    sequences: Vec<u8>,
    guard: Option<ChildStdin>,
}

impl Reset {
    fn lock(shared: &Mutex<Self>) -> MutexGuard<'_, Self> {
        shared.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn tell_guard(&mut self) {
        if let Some(guard) = &mut self.guard {
            let _ = guard.write_all(&[&self.sequences[..], b"\n"].concat());
        }
    }
}

/// Filters output for the caller's terminal. Dropping it puts back the modes that the output has changed.
pub(super) struct ScreenFilter {
    filter: Filter,
    /// Everything passes, and the filter only follows the modes.
    is_raw: bool,
    using: Screen,
    passed: Vec<u8>,
    screen: BorrowedFd<'static>,
    reset: Arc<Mutex<Reset>>,
}

impl ScreenFilter {
    pub fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.filter.pass(bytes).clone_into(&mut self.passed);
        if !self.is_raw {
            self.set_reset(self.filter.reset());
        }
        let mut using = self.using.lock();
        using.drawing = self.filter.drawing();
        super::write_all(self.screen, if self.is_raw { bytes } else { &self.passed })
    }

    fn set_reset(&self, sequences: Vec<u8>) {
        let mut reset = Reset::lock(&self.reset);
        if reset.sequences != sequences {
            reset.sequences = sequences;
            reset.tell_guard();
        }
    }
}

impl Drop for ScreenFilter {
    fn drop(&mut self) {
        if !self.is_raw {
            let _ = super::write_all(self.screen, &self.filter.reset());
        }
        self.set_reset(Vec::new());
        self.using.lock().inner = None;
    }
}

pub(super) fn size_of(screen: BorrowedFd<'_>) -> WindowSize {
    let (rows, columns) = tcgetwinsize(screen).map_or((24, 80), |size| (size.ws_row, size.ws_col));
    WindowSize { rows, columns }
}

impl CallerTerminal {
    pub(super) fn new(screen: BorrowedFd<'static>, wanted: Terminal, using: Screen) -> io::Result<Self> {
        let mut terminal = Self {
            screen,
            interactive: wanted.interactive,
            processes_output: !wanted.interactive,
            keys: Arc::default(),
            guard: None,
            using,
            reset: Arc::default(),
        };
        terminal.take()?;
        Ok(terminal)
    }

    pub(super) fn keys(&self) -> Arc<Keys> {
        Arc::clone(&self.keys)
    }

    pub(super) fn filter(&self, mode: cofferdam_policy::Terminal) -> ScreenFilter {
        ScreenFilter {
            is_raw: mode == cofferdam_policy::Terminal::Raw,
            using: self.using.clone(),
            filter: Filter::default(),
            passed: Vec::new(),
            screen: self.screen,
            reset: Arc::clone(&self.reset),
        }
    }

    pub fn size(&self) -> WindowSize {
        size_of(self.screen)
    }

    /// Whether Ctrl-Z was typed since the last call. A workload alone must not be able to stop its supervisor.
    pub fn suspend_typed(&self) -> bool {
        self.keys.suspend_typed.swap(false, Ordering::SeqCst)
    }

    pub fn interrupt_typed(&self) -> bool {
        self.keys.interrupt_typed.load(Ordering::SeqCst)
    }

    pub(super) fn is_yet_to_take(&self) -> bool {
        self.interactive && self.guard.is_none()
    }

    /// Makes the terminal raw, if it should be and Cofferdam is in the foreground.
    pub fn take(&mut self) -> io::Result<()> {
        self.using.set_released(false);
        let Some(keyboard) = super::keyboard() else { return Ok(()) };
        if !self.interactive || self.guard.is_some() || cofferdam_sys::process::in_background(keyboard) {
            return Ok(());
        }
        let mut command = Command::new("/proc/self/exe");
        command
            .arg0("cofferdam")
            .arg(GUARD_ARGUMENT)
            .args(self.processes_output.then_some("keep-output-modes"))
            .env_clear()
            .process_group(0);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(keyboard.try_clone_to_owned()?);
        let guard = self.guard.insert(command.spawn()?);
        let mut reset = Reset::lock(&self.reset);
        reset.guard = guard.stdin.take();
        reset.tell_guard();
        guard.stdout.as_mut().map_or(Ok(()), |raw| raw.read_exact(&mut [0]))
    }

    pub fn release(&mut self) {
        self.using.set_released(true);
        // The empty line leaves the screen's modes to the filter, since the sandbox may go on.
        if let Some(mut guard) = Reset::lock(&self.reset).guard.take() {
            let _ = guard.write_all(b"\n");
        }
        let _ = self.guard.take().map(|mut guard| guard.wait());
    }
}

impl Drop for CallerTerminal {
    fn drop(&mut self) {
        self.release();
    }
}

/// Holds the terminal on standard error raw until standard input closes, and then writes that input's last line
/// to it. It is a process of its own so that the terminal comes back even when the supervisor is killed.
pub fn guard_terminal() -> io::Result<()> {
    signal::block(&[Signal::TTOU, Signal::TERM, Signal::INT, Signal::HUP])?;
    let saved = tcgetattr(stderr())?;
    let mut raw = saved.clone();
    raw.make_raw();
    if std::env::args_os().len() > 2 {
        raw.output_modes = saved.output_modes;
    }
    tcsetattr(stderr(), OptionalActions::Drain, &raw)?;
    let _ = rustix::io::write(rustix::stdio::stdout(), b"r");
    let reset = io::stdin().lock().split(b'\n').map_while(Result::ok).last();
    let _ = super::write_all(stderr(), &reset.unwrap_or_default());
    // After a kill, the shell may have set its own modes already.
    let modes = |termios: &Termios| (termios.input_modes, termios.output_modes, termios.local_modes);
    if modes(&tcgetattr(stderr())?) == modes(&raw) {
        tcsetattr(stderr(), OptionalActions::Now, &saved)?;
    }
    Ok(())
}
