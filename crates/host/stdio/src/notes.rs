//! Cofferdam's own lines while a command runs. They wait while a full-screen program has the terminal.

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use cofferdam_terminal::Drawing;
use rustix::stdio::stderr;
use rustix::termios::{LocalModes, OutputModes, tcgetattr};

const LOOK_AGAIN: Duration = Duration::from_millis(100);

/// What the command is doing with the caller's terminal.
#[derive(Clone, Default)]
pub struct Screen {
    /// It is held during writes to the terminal, which may wait for ever.
    using: Arc<Mutex<Use>>,
    /// The caller has the terminal back for a while.
    is_released: Arc<AtomicBool>,
}

#[derive(Default)]
pub(crate) struct Use {
    pub drawing: Drawing,
    /// The sandbox's terminal, for as long as the command runs. A guest's has no modes to read.
    pub inner: Option<OwnedFd>,
}

impl Screen {
    pub(crate) fn lock(&self) -> MutexGuard<'_, Use> {
        self.using.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn set_released(&self, is_released: bool) {
        self.is_released.store(is_released, Ordering::SeqCst);
    }

    fn print(&self, text: &str) {
        let line = |modes: OutputModes| {
            format!("cofferdam: {text}{}\n", if modes.contains(OutputModes::OPOST) { "" } else { "\r" })
        };
        while let Ok(modes) = tcgetattr(stderr()) {
            // While this is held, no program's output can take the screen.
            let using = self.lock();
            if self.is_released.load(Ordering::SeqCst) || !using.is_taken() {
                return drop(super::write_all(stderr(), line(modes.output_modes).as_bytes()));
            }
            drop(using);
            std::thread::sleep(LOOK_AGAIN);
        }
        let _ = super::write_all(stderr(), line(OutputModes::OPOST).as_bytes());
    }
}

impl Use {
    fn is_taken(&self) -> bool {
        let Some(inner) = &self.inner else { return false };
        // A shell's prompt also reads single keys, but shows the cursor and leaves Ctrl-C to the terminal.
        let takes_keys = tcgetattr(inner).is_ok_and(|modes| {
            !modes.local_modes.contains(LocalModes::ICANON)
                && (self.drawing == Drawing::WithoutCursor || !modes.local_modes.contains(LocalModes::ISIG))
        });
        self.drawing == Drawing::FullScreen || takes_keys
    }
}

/// Prints on a thread, so that a slow reader delays nothing. End the [`crate::Relays`] before it is flushed or dropped.
#[derive(Default)]
pub struct Notes {
    screen: Screen,
    printer: Option<(Sender<String>, JoinHandle<()>)>,
}

impl Notes {
    pub fn screen(&self) -> Screen {
        self.screen.clone()
    }

    /// As [`Self::say`], and if the line has to wait, the terminal's bell rings meanwhile.
    pub fn alarm(&mut self, text: String) {
        let screen = self.screen();
        let _ = super::spawn(move || {
            let using = screen.lock();
            if using.is_taken() && rustix::termios::isatty(stderr()) {
                let _ = super::write_all(stderr(), b"\x07");
            }
        });
        self.say(text);
    }

    pub fn say(&mut self, text: String) {
        self.printer = self.printer.take().or_else(|| {
            let ((queue, lines), screen) = (channel::<String>(), self.screen());
            Some((queue, super::spawn(move || lines.iter().for_each(|line| screen.print(&line))).ok()?))
        });
        match &self.printer {
            Some((queue, _)) => drop(queue.send(text)),
            None => Screen::default().print(&text),
        }
    }

    /// Returns once every line is out.
    pub fn flush(&mut self) {
        self.screen.lock().inner = None;
        if let Some((queue, thread)) = self.printer.take() {
            drop(queue);
            let _ = thread.join();
        }
    }
}

impl Drop for Notes {
    fn drop(&mut self) {
        self.flush();
    }
}
