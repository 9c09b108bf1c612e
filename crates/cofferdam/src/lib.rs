//! Long-lived sandboxes, from Rust.
//!
//! These are the sandboxes of the `cofferdam` command, in the same state directory, so either can reach what the
//! other has started. Your own executable plays the parts that the command's does, so call [`init`] first in `main`.
//!
//! ```no_run
//! use cofferdam::{Builder, Command};
//!
//! fn main() -> Result<(), cofferdam::Error> {
//!     cofferdam::init();
//!     let sandbox = Builder::new().policy("version = 1\nworkspace.mode = 'review'").create()?;
//!     sandbox.snapshot("clean")?;
//!     if sandbox.exec(&Command::new(["make", "test"]))?.status != 0 {
//!         sandbox.rollback("clean")?;
//!     }
//!     print!("{}", String::from_utf8_lossy(&sandbox.diff()?));
//!     sandbox.apply()?;
//!     sandbox.remove()
//! }
//! ```

#![warn(missing_docs)]

mod builder;
mod command;
mod sandbox;

use std::sync::atomic::{AtomicBool, Ordering};

pub use builder::Builder;
pub use cofferdam_wire::ErrorKind;
use cofferdam_wire::Failure;
pub use command::{Command, Output};
pub use sandbox::{Applied, Sandbox};

static IS_READY: AtomicBool = AtomicBool::new(false);

/// Call this first in `main`, before any thread starts or any argument is parsed.
///
/// A sandbox's supervisor, jails, proxy and agent are fresh executions of your program. In those, this plays the
/// part and exits. In your own process it returns at once. A gVisor or microVM guest can read your executable.
pub fn init() {
    if let Some(status) = cofferdam_supervisor::play_internal_role() {
        std::process::exit(status.into());
    }
    IS_READY.store(true, Ordering::Relaxed);
}

fn check_ready() -> Result<(), Error> {
    let failure = || {
        Error(
            Failure::new("use a sandbox", "`cofferdam::init` has not been called")
                .remedy("call it first in `main`"),
        )
    };
    IS_READY.load(Ordering::Relaxed).then_some(()).ok_or_else(failure)
}

/// What failed. Its text names the step, the cause and, where one is known, the remedy.
#[derive(Debug)]
pub struct Error(Failure);

impl Error {
    /// The sort of error, for a caller that acts on it.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind()
    }
}

impl std::fmt::Display for Error {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(formatter)
    }
}

impl std::error::Error for Error {}
