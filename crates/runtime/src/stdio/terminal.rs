//! The caller's terminal: raw while the sandbox's own does the work, and restored on any exit.

use std::io::{self, Read};
use std::os::fd::BorrowedFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use cofferdam_sys::signal::{self, Signal};
use cofferdam_wire::agent::{Terminal, WindowSize};
use rustix::stdio::stderr;
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};

/// The first argument of the process that runs [`guard_terminal`].
pub(crate) const GUARD_ARGUMENT: &str = "__terminal-guard";

#[derive(Default)]
pub(super) struct Keys {
    pub suspend_typed: AtomicBool,
    pub interrupt_typed: AtomicBool,
}

pub(crate) struct CallerTerminal {
    screen: BorrowedFd<'static>,
    /// Whether it should be raw.
    pub(super) interactive: bool,
    /// The sandbox's terminal leaves output processing to this one.
    processes_output: bool,
    keys: Arc<Keys>,
    /// While the terminal is raw, the process that will restore it.
    guard: Option<Child>,
}

pub(super) fn size_of(screen: BorrowedFd<'_>) -> WindowSize {
    let (rows, columns) = tcgetwinsize(screen).map_or((24, 80), |size| (size.ws_row, size.ws_col));
    WindowSize { rows, columns }
}

impl CallerTerminal {
    pub(super) fn new(screen: BorrowedFd<'static>, wanted: Terminal) -> io::Result<Self> {
        let mut terminal = Self {
            screen,
            interactive: wanted.interactive,
            processes_output: !wanted.interactive,
            keys: Arc::default(),
            guard: None,
        };
        terminal.take()?;
        Ok(terminal)
    }

    pub(super) fn keys(&self) -> Arc<Keys> {
        Arc::clone(&self.keys)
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

    /// Makes the terminal raw, if it should be and Cofferdam is in the foreground.
    pub fn take(&mut self) -> io::Result<()> {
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
        guard.stdout.as_mut().map_or(Ok(()), |raw| raw.read_exact(&mut [0]))
    }

    pub fn release(&mut self) {
        // Waiting closes the guard's input first.
        let _ = self.guard.take().map(|mut guard| guard.wait());
    }
}

impl Drop for CallerTerminal {
    fn drop(&mut self) {
        self.release();
    }
}

/// Holds the terminal on standard error raw until standard input closes. It is a process of its own so that
/// the terminal comes back even when the supervisor is killed.
pub(crate) fn guard_terminal() -> io::Result<()> {
    signal::block(&[Signal::TTOU, Signal::TERM, Signal::INT, Signal::HUP])?;
    let saved = tcgetattr(stderr())?;
    let mut raw = saved.clone();
    raw.make_raw();
    if std::env::args_os().len() > 2 {
        raw.output_modes = saved.output_modes;
    }
    tcsetattr(stderr(), OptionalActions::Drain, &raw)?;
    let _ = rustix::io::write(rustix::stdio::stdout(), b"r");
    let _ = io::stdin().read(&mut [0]);
    // After a kill, the shell may have set its own modes already.
    let modes = |termios: &Termios| (termios.input_modes, termios.output_modes, termios.local_modes);
    if modes(&tcgetattr(stderr())?) == modes(&raw) {
        tcsetattr(stderr(), OptionalActions::Now, &saved)?;
    }
    Ok(())
}
