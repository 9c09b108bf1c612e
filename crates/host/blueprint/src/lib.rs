//! What a sandbox is to have: a [`Spec`], resolved against the host into a [`Blueprint`] that any tier can build.

mod account;
mod blueprint;
mod capabilities;
mod decoys;
pub mod environment;
mod git;
mod guards;
mod home;
mod inside;
pub mod installation;
pub mod narrowing;
mod opt;
mod owners;
mod packaged;
mod program;
mod rootfs;
mod secrets;
mod seed;
pub mod served;
mod spec;
mod ssh;
mod surroundings;
mod system;
mod trust;
mod view;

pub use account::open_in;
pub use blueprint::{Blueprint, HOSTNAME, Origin};
pub use capabilities::{Capabilities, OwnBinary, Owning};
pub use decoys::all_paths as decoy_paths;
pub use git::preferences::signs_commits;
pub use guards::{Change, Finding, Guards, fixed_paths, home_gate, protection};
pub use program::{GuestFiles, LOADER, Program, host_file, portable_program};
pub use rootfs::{entries, owners_in_guest};
pub use spec::Spec;
pub use system::is_program_path;
pub use view::{View, check_hidden, untrusted};
