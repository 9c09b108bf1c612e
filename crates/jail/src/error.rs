//! The error of a failed set-up step.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The step that failed, why, and what to do about it. It is text, so that it can cross a channel.
#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
pub struct JailError {
    step: String,
    cause: String,
    remedy: Option<String>,
}

impl JailError {
    pub(crate) fn new(step: impl fmt::Display, cause: impl fmt::Display) -> Self {
        Self { step: step.to_string(), cause: cause.to_string(), remedy: None }
    }

    /// Adds a remedy, unless a more specific one is there already.
    #[must_use]
    pub(crate) fn remedy(mut self, remedy: impl Into<String>) -> Self {
        self.remedy.get_or_insert_with(|| remedy.into());
        self
    }
}

impl fmt::Display for JailError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "cannot {}: {}", self.step, self.cause)?;
        self.remedy.as_ref().map_or(Ok(()), |remedy| write!(formatter, "; {remedy}"))
    }
}

pub(crate) type Result<T> = std::result::Result<T, JailError>;

/// Names the step that a result came from, in words that follow "cannot".
pub(crate) trait Step<T> {
    fn step(self, step: impl fmt::Display) -> Result<T>;
}

impl<T, E: fmt::Display> Step<T> for std::result::Result<T, E> {
    fn step(self, step: impl fmt::Display) -> Result<T> {
        self.map_err(|cause| JailError::new(step, cause))
    }
}
