//! What stays the same for all reviews of one sandbox.

use std::path::PathBuf;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::encoding;

/// Its paths are absolute. Those outside `top` are ignored.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Scope {
    /// The host's workspace, free of symbolic links.
    #[serde(with = "encoding::one")]
    pub top: PathBuf,
    /// When the sandbox got its view. What the host changed from then on is the host's edit.
    pub since: SystemTime,
    #[serde(with = "encoding::list")]
    pub protect: Vec<PathBuf>,
    #[serde(with = "encoding::list")]
    pub release: Vec<PathBuf>,
    /// Never applied, and their content on the host is never shown.
    #[serde(with = "encoding::list")]
    pub fixed: Vec<PathBuf>,
    /// The most content that a source may hold.
    pub max_bytes: u64,
}
