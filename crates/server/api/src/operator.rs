//! Lines for the operator.

use std::io::Write;

use cofferdam_wire::{Failure, Result};

pub fn tell(line: impl std::fmt::Display) {
    let _ = writeln!(std::io::stderr(), "cofferdam: {line}");
}

/// Tells of a trouble when it starts or changes, and not each time that it is met.
#[derive(Default)]
pub struct RepeatedError(Option<String>);

impl RepeatedError {
    pub fn of<T>(&mut self, result: Result<T>) -> Option<T> {
        let now = result.as_ref().err().map(Failure::to_string);
        now.iter().filter(|now| self.0.as_ref() != Some(now)).for_each(tell);
        self.0 = now;
        result.ok()
    }
}
