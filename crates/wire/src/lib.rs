//! Bounded, typed messages between Cofferdam's processes.
//!
//! Both ends of a channel are always the same binary, so the encoding has no version.

pub mod agent;
mod channel;
mod failure;
pub mod path_bytes;

pub use channel::{Channel, ChannelError, Message};
pub use failure::{Failure, Result, Step};
