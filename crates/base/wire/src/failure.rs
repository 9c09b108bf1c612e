//! The error of a failed step.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The sorts of error that a caller can act on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// Any other. The text says more.
    #[default]
    Other,
    /// No sandbox or snapshot has that name.
    NotFound,
    /// A sandbox or a snapshot has that name already.
    AlreadyExists,
    /// The sandbox has ended, or is ending.
    Stopped,
    /// The sandbox is paused, or an alert has frozen it.
    Paused,
    /// A disk, or a quota on one, is full.
    StorageFull,
    /// A snapshot's files can be restored, but its memory is corrupt or cannot run here.
    MemoryUnusable,
}

/// The step that failed, why, and what to do about it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub struct Failure {
    step: String,
    cause: String,
    remedy: Option<String>,
    detail: String,
    /// The first release's messages have no room for it, so one that needs it carries it alongside.
    #[serde(skip)]
    kind: ErrorKind,
}

impl Failure {
    pub fn new(step: impl fmt::Display, cause: impl fmt::Display) -> Self {
        Self {
            step: step.to_string(),
            cause: cause.to_string(),
            remedy: None,
            detail: String::new(),
            kind: ErrorKind::Other,
        }
    }

    pub fn failed_step(&self) -> &str {
        &self.step
    }

    /// A full disk is told by the error's number, since it may have come from another process as text.
    pub fn kind(&self) -> ErrorKind {
        let is_full = ["(os error 28)", "(os error 122)"].iter().any(|number| self.cause.contains(number));
        if is_full { ErrorKind::StorageFull } else { self.kind }
    }

    #[must_use]
    pub fn of_kind(self, kind: ErrorKind) -> Self {
        Self { kind, ..self }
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
