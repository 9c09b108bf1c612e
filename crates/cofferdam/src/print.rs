//! Output that survives a closed pipe, where `println!` would panic.

use std::fmt::Display;
use std::io::{self, Write};

use cofferdam_runtime::{Result, Step};

/// Writes a line of a report to standard output.
pub fn line(text: impl Display) -> Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => std::process::exit(141),
        result => result.step("write to standard output"),
    }
}

/// Writes a message from Cofferdam to standard error.
pub fn note(text: impl Display) {
    let _ = io::stderr().write_all(format!("cofferdam: {text}\n").as_bytes());
}
