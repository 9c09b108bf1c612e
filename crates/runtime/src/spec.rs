//! What the caller asks for.

use std::ffi::OsString;
use std::path::PathBuf;

use cofferdam_policy::Policy;

/// One sandbox. All its paths, those in the policy too, are absolute.
#[derive(Clone, Debug)]
pub struct Spec {
    pub policy: Policy,
    /// The file that the policy came from, which the sandbox must not change.
    pub policy_file: Option<PathBuf>,
    /// `None` is the current directory, unless that would share too much.
    pub workspace: Option<PathBuf>,
    pub command: Vec<OsString>,
    pub name: Option<String>,
    /// A microVM runs without KVM.
    pub emulate: bool,
    /// Where to write a copy of the audit log.
    pub log_copy: Option<PathBuf>,
}

/// `$HOME`, if it is an absolute path.
pub fn caller_home() -> Option<PathBuf> {
    std::env::var_os("HOME").map(PathBuf::from).filter(|home| home.is_absolute())
}
