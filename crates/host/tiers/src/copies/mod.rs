//! A microVM's copies of the host's files, and how its changes come back.

pub(crate) mod copy_back;
pub(crate) mod disks;
pub(crate) mod mirror;
pub(crate) mod mirrors;
