//! What a sandbox may not change in a directory that it shares with the host, and the one walker of such directories.
//!
//! Everything here reads trees that a sandbox has written, so no walk follows a symbolic link.

mod git;
pub mod git_config;
pub mod git_credential;
pub mod names;
mod resolve;
mod survey;
pub mod tree;
mod usage;

pub use git::{git_directory, named_by_configuration, runs_commands, shared_repository};
pub use names::{IN_HOME, is_setting};
pub use resolve::{Resolved, resolve};
pub use survey::{Protection, Survey};
pub use tree::{Time, last_change};
pub use usage::DiskWatch;
