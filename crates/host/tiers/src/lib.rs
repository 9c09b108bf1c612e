//! The tiers. Each turns a blueprint into a jail, and a channel to the init inside it.
//!
//! A tier is a folder here and a line in `list.rs`.

mod console;
mod container;
mod copies;
mod error;
mod guest;
mod gvisor;
mod helper;
mod list;
mod microvm;
pub mod program;
mod replay;
mod resources;
mod shim;
mod staging;
mod stand_in;
mod tier;

pub use copies::mirror::{Ended, Left, Mirror};
pub use copies::mirrors::prune as prune_mirrors;
pub use error::{BootError, BootResult, Escape};
pub use guest::Guest;
pub use list::{capabilities, check_tier, choose};
pub use microvm::recover::{left_for, recover};
pub use microvm::warm::{CachedBoot, cached_boots, remove_cached_boots};
pub use replay::replay_pending;
pub use resources::COPY_BACK_TIME;
pub use stand_in::StandIn;
pub use tier::Tier;
