//! Root filesystems: importing them, pulling them, and keeping them in a [`Store`].
//!
//! The caller's process reads files, talks to registries and checks digests. It never decompresses or parses a
//! layer: it streams each one to the *unpacker*, a role in a jail that holds only the directory to fill.

mod import;
mod manifest;
mod owners;
mod registry;
mod seal;
mod store;
mod unpack;

pub use cofferdam_unpacker::Limits;
use cofferdam_unpacker::{digest, invalid, pack, shown, walk};
pub use manifest::{Config, Platform};
pub use store::{Image, Store, Summary};

/// How to import or pull.
#[derive(Clone, Copy)]
pub struct Options<'a> {
    pub platform: &'a Platform,
    pub limits: Limits,
    pub progress: &'a dyn Progress,
    pub helpers: Helpers<'a>,
}

/// Finds one of Docker's credential helpers by its name.
pub type Helpers<'a> = &'a (dyn Fn(&str) -> Option<std::process::Command> + Sync);

/// Hears how far the reading of an image has come.
pub trait Progress: Sync {
    /// The next layer or archive begins. Its size is unknown if it comes from a directory or a pipe.
    fn begin(&self, label: &str, bytes: Option<u64>);
    fn advance(&self, bytes: u64);
    /// Says why nothing is happening.
    fn note(&self, line: &str);
}
