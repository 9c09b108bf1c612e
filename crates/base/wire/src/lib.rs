//! Bounded, typed messages between Cofferdam's processes.
//!
//! Both ends of a channel are the same binary, so the encoding has no version. The exception is [`init`], which a
//! guest that was restored from a snapshot speaks as it did then.

mod bytes;
mod channel;
mod command;
mod failure;
pub mod init;
pub mod job;
mod owner;
pub mod path_bytes;
mod sinks;

pub use bytes::{hex, random_hex, read_within};
pub use channel::{Channel, ChannelError, Message};
pub use failure::{ErrorKind, Failure, Result, Step};
pub use owner::Owner;
pub use sinks::Sinks;
