//! A terminal for the caller, with a person's keys and eyes.

use std::fs::File;
use std::io::{Read, Write};
use std::process::{Child, Command};
use std::sync::{Arc, Mutex};

use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{Winsize, tcgetattr, tcsetwinsize};

use super::{PATIENCE, eventually};

pub struct Pty {
    keyboard: File,
    device: File,
    screen: Arc<Mutex<String>>,
}

impl Pty {
    /// The wrapper that makes this the command's controlling terminal.
    pub const SESSION: &[&str] = &["setsid", "--ctty"];

    pub fn open() -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let keyboard = File::from(openpt(flags).unwrap());
        unlockpt(&keyboard).unwrap();
        let pty = Self {
            device: ioctl_tiocgptpeer(&keyboard, flags).unwrap().into(),
            keyboard,
            screen: Arc::default(),
        };
        pty.resize(24, 80);
        let (mut output, screen) = (pty.keyboard.try_clone().unwrap(), Arc::clone(&pty.screen));
        std::thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(count @ 1..) = output.read(&mut buffer) {
                screen.lock().unwrap().push_str(&String::from_utf8_lossy(&buffer[..count]));
            }
        });
        pty
    }

    pub fn spawn(&self, command: &mut Command) -> Child {
        let device = || self.device.try_clone().unwrap();
        command.env("TERM", "dumb").stdin(device()).stdout(device()).stderr(device()).spawn().unwrap()
    }

    pub fn press(&self, keys: &str) {
        (&self.keyboard).write_all(keys.as_bytes()).unwrap();
    }

    /// Waits for `text`, and forgets the screen up to its end.
    #[track_caller]
    pub fn expect(&self, text: &str) {
        let deadline = std::time::Instant::now() + PATIENCE / 6;
        eventually(text, || {
            let mut screen = self.screen.lock().unwrap();
            assert!(std::time::Instant::now() < deadline, "expected {text:?} on the screen: {screen:?}");
            let end = screen.find(text)? + text.len();
            screen.drain(..end);
            Some(())
        });
    }

    pub fn resize(&self, ws_row: u16, ws_col: u16) {
        tcsetwinsize(&self.keyboard, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
    }

    pub fn modes(&self) -> String {
        format!("{:?}", tcgetattr(&self.device).unwrap())
    }
}
