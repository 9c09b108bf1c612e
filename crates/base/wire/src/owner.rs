//! What an image says of a file, and the host's copy of it does not show.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

/// The image store has these, so a field is only ever appended in a new version of that file.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owner {
    /// From the image's top, as `./etc/shadow`.
    pub path: OsString,
    pub uid: u32,
    pub gid: u32,
    /// With the kind of file.
    pub mode: u32,
    /// The value of `security.capability`, if it has one.
    pub capability: Vec<u8>,
}

impl Owner {
    pub fn kind(&self) -> rustix::fs::FileType {
        rustix::fs::FileType::from_raw_mode(self.mode)
    }

    /// Whether it is a program that runs with more rights than its caller.
    pub fn is_privileged(&self) -> bool {
        self.kind().is_file() && (self.mode & 0o6000 != 0 || !self.capability.is_empty())
    }
}
