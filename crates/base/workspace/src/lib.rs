//! What a sandbox may not change in a directory that it shares with the host, and what it did change.
//!
//! Everything here reads trees that a sandbox has written, so no walk follows a symbolic link.

pub mod changes;
mod git;
pub mod git_config;
pub mod names;
pub mod place;
mod resolve;
mod survey;
pub mod tree;
mod usage;

pub use git::{git_directory, runs_commands, shared_repository};
pub use names::{IN_HOME, is_setting};
pub use resolve::{Resolved, resolve};
pub use survey::{Change, Finding, Protection, Survey};
pub use tree::{Time, last_change};
pub use usage::DiskWatch;
