//! The error of a failed step.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The step that failed, why, and what to do about it. It is text, so that it can cross a channel.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub struct Failure {
    step: String,
    cause: String,
    remedy: Option<String>,
    detail: String,
}

impl Failure {
    pub fn new(step: impl fmt::Display, cause: impl fmt::Display) -> Self {
        Self { step: step.to_string(), cause: cause.to_string(), remedy: None, detail: String::new() }
    }

    pub fn failed_step(&self) -> &str {
        &self.step
    }

    /// Whether a disk, or a quota on one, was full. The cause is text by now, so this goes by the error's number.
    pub fn is_out_of_space(&self) -> bool {
        ["(os error 28)", "(os error 122)"].iter().any(|number| self.cause.contains(number))
    }

    #[must_use]
    pub fn without_remedy(self) -> Self {
        Self { remedy: None, ..self }
    }

    /// Adds lines to show beneath the message, each with its leading newline.
    #[must_use]
    pub fn detail(mut self, lines: &str) -> Self {
        self.detail.push_str(lines);
        self
    }

    /// Adds a remedy, unless a more specific one is there already.
    #[must_use]
    pub fn remedy(mut self, remedy: impl Into<String>) -> Self {
        self.remedy.get_or_insert_with(|| remedy.into());
        self
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "cannot {}: {}", self.step, self.cause)?;
        self.remedy.as_ref().map_or(Ok(()), |remedy| write!(formatter, "; {remedy}"))?;
        formatter.write_str(&self.detail)
    }
}

pub type Result<T> = std::result::Result<T, Failure>;

/// Names the step that a result came from, in words that follow "cannot".
pub trait Step<T> {
    fn step(self, step: impl fmt::Display) -> Result<T>;
}

impl<T, E: fmt::Display> Step<T> for std::result::Result<T, E> {
    fn step(self, step: impl fmt::Display) -> Result<T> {
        self.map_err(|cause| Failure::new(step, cause))
    }
}
