//! Failures, as Connect and as plain HTTP report them.

use std::fmt::Display;
use std::io;
use std::io::ErrorKind;

use hyper::StatusCode;
use serde_json::{Value, json};

pub(crate) type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Code {
    Invalid,
    Unauthenticated,
    Denied,
    NotFound,
    Exists,
    Precondition,
    Exhausted,
    Deadline,
    NoRoute,
    Internal,
}

#[derive(Debug)]
pub(crate) struct Error {
    pub code: Code,
    pub message: String,
}

impl Code {
    pub fn because(self, message: impl Display) -> Error {
        Error { code: self, message: message.to_string() }
    }

    fn describe(self) -> (&'static str, StatusCode) {
        match self {
            Self::Invalid => ("invalid_argument", StatusCode::BAD_REQUEST),
            Self::Unauthenticated => ("unauthenticated", StatusCode::UNAUTHORIZED),
            Self::Denied => ("permission_denied", StatusCode::FORBIDDEN),
            Self::NotFound => ("not_found", StatusCode::NOT_FOUND),
            Self::Exists => ("already_exists", StatusCode::CONFLICT),
            Self::Precondition => ("failed_precondition", StatusCode::BAD_REQUEST),
            // Connect's usual 429 would make the SDKs retry.
            Self::Exhausted => ("resource_exhausted", StatusCode::INSUFFICIENT_STORAGE),
            Self::Deadline => ("deadline_exceeded", StatusCode::GATEWAY_TIMEOUT),
            Self::NoRoute => ("unimplemented", StatusCode::NOT_FOUND),
            Self::Internal => ("internal", StatusCode::INTERNAL_SERVER_ERROR),
        }
    }
}

impl Error {
    pub fn status(&self) -> StatusCode {
        self.code.describe().1
    }

    pub fn for_connect(&self) -> Value {
        json!({"code": self.code.describe().0, "message": self.message})
    }

    pub fn for_http(&self) -> Value {
        json!({"code": self.status().as_u16(), "message": self.message})
    }
}

pub(crate) trait Context<T> {
    /// Names the step that failed, to follow "cannot".
    fn cannot(self, step: impl Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for std::result::Result<T, E> {
    fn cannot(self, step: impl Display) -> Result<T> {
        self.map_err(|error| {
            let error = error.into();
            let code = match error.kind() {
                ErrorKind::NotFound | ErrorKind::NotADirectory => Code::NotFound,
                ErrorKind::AlreadyExists => Code::Exists,
                ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => Code::Denied,
                ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge => {
                    Code::Exhausted
                }
                ErrorKind::BrokenPipe | ErrorKind::DirectoryNotEmpty => Code::Precondition,
                ErrorKind::InvalidInput
                | ErrorKind::InvalidData
                | ErrorKind::InvalidFilename
                | ErrorKind::IsADirectory
                | ErrorKind::ArgumentListTooLong
                | ErrorKind::UnexpectedEof => Code::Invalid,
                _ => Code::Internal,
            };
            code.because(format_args!("cannot {step}: {error}"))
        })
    }
}
