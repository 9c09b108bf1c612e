//! What the commands `cofferdam` and `cofferdam-server` share: flags, typed paths, and printing.

pub mod load;
pub mod options;
pub mod paths;
pub mod print;
pub mod profiles;
pub mod server;

/// A command's exit status, or the error that makes it 125.
pub type Status = Result<u8, Box<dyn std::error::Error>>;
