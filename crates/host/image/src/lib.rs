//! Root filesystems: importing them, pulling them, and keeping them in a [`Store`].
//!
//! The caller's process reads files, talks to registries and checks digests. It never decompresses or parses a
//! layer: it streams each one to the *unpacker*, a role in a jail that holds only the directory to fill.

mod digest;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod import;
mod manifest;
mod pack;
mod registry;
mod seal;
mod store;
mod unpack;
mod walk;

pub use manifest::{Config, Platform};
pub use store::{Image, Store, Summary};
pub use unpack::{Limits, ROLE, main};

/// How to import or pull.
#[derive(Clone, Copy)]
pub struct Options<'a> {
    pub platform: &'a Platform,
    pub limits: Limits,
    pub progress: &'a dyn Progress,
}

/// Hears how far the reading of an image has come.
pub trait Progress {
    /// The next layer or archive begins. Its size is unknown if it comes from a directory or a pipe.
    fn begin(&self, label: &str, bytes: Option<u64>);
    fn advance(&self, bytes: u64);
}

/// Untrusted bytes as one short line that cannot drive a terminal.
fn shown(bytes: impl AsRef<[u8]>) -> String {
    cofferdam_policy::printable(bytes.as_ref(), 400)
}

fn invalid(problem: impl Into<String>) -> std::io::Error {
    std::io::Error::new(std::io::ErrorKind::InvalidData, problem.into())
}
