//! What sandboxes count for against a quota.

use serde::{Deserialize, Serialize};

/// The sums of limits, and not of what is in use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    pub sandboxes: u64,
    pub memory: u64,
    pub disk: u64,
}

impl std::ops::Add for Usage {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            sandboxes: self.sandboxes.saturating_add(other.sandboxes),
            memory: self.memory.saturating_add(other.memory),
            disk: self.disk.saturating_add(other.disk),
        }
    }
}

impl std::ops::Sub for Usage {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self {
            sandboxes: self.sandboxes.saturating_sub(other.sandboxes),
            memory: self.memory.saturating_sub(other.memory),
            disk: self.disk.saturating_sub(other.disk),
        }
    }
}

impl std::iter::Sum for Usage {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), std::ops::Add::add)
    }
}

impl Usage {
    /// The first part of `limit` that this would pass with `more`, among the parts that `more` adds to.
    pub fn excess(self, more: Self, limit: Self) -> Option<String> {
        let sum = self + more;
        Some(match () {
            () if more.sandboxes > 0 && sum.sandboxes > limit.sandboxes => {
                format!("sandboxes, which is {}", limit.sandboxes)
            }
            () if more.memory > 0 && sum.memory > limit.memory => {
                format!("memory, which is {} MiB", limit.memory >> 20)
            }
            () if more.disk > 0 && sum.disk > limit.disk => {
                format!("disk, which is {} MiB", limit.disk >> 20)
            }
            () => return None,
        })
    }
}

/// The header in which a node gives its [`Tally`].
pub const TALLY: &str = "x-cofferdam-tally";

/// What a tenant has on a node after a request, so that a gateway need not wait for the next report.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Tally {
    pub sequence: u64,
    pub usage: Usage,
}
