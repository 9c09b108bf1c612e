//! What a sandbox needs for a service of Cofferdam's to run in it.

/// The sandbox's way out, which is no port of the workload's.
pub const PROXY_PORT: u16 = cofferdam_wire::init::PROXY_PORT;
pub const USER: &str = "user";
pub const HOME: &str = "/home/user";
/// Where the binary is.
pub const PROGRAM: &str = "/.cofferdam";
/// A directory that the service can write programs to.
pub const TOOLS: &str = "/run/cofferdam";
