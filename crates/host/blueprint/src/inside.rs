//! What a sandbox gets in place of its secrets. Nothing here is secret.

use std::path::PathBuf;

use cofferdam_jail::Entry;

/// A file by its path in the home, and whether it takes the place of one that is there.
pub(crate) type HomeFile = (PathBuf, Vec<u8>, bool);

#[derive(Default)]
pub struct Inside {
    pub files: Vec<Entry>,
    /// These give way to the policy's own.
    pub variables: Vec<(&'static str, String)>,
    /// These do not.
    pub placeholders: Vec<(String, String)>,
    pub(crate) home_files: Vec<HomeFile>,
}
