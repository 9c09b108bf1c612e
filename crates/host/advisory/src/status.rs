//! Whether a kernel has the fix for one advisory.

use serde::{Deserialize, Serialize};

/// In order of urgency.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Status {
    Vulnerable,
    RebootNeeded,
    Unknown,
    Fixed,
    NotAffected,
}

impl Status {
    pub fn is_safe(self) -> bool {
        matches!(self, Self::Fixed | Self::NotAffected)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Vulnerable => "vulnerable",
            Self::RebootNeeded => "reboot-needed",
            Self::Unknown => "unknown",
            Self::Fixed => "fixed",
            Self::NotAffected => "not-affected",
        }
    }
}
