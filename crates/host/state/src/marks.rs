//! The random values that a sandbox holds or trusts.

use std::collections::BTreeMap;

use cofferdam_proxy::Authority;
use serde::{Deserialize, Serialize};

/// The random values that a sandbox holds or trusts, and so its snapshots and forks too. No secret is among them.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Marks {
    /// What the decoys hold, by which the proxy knows them.
    pub decoy: String,
    /// By the secret's name.
    pub placeholders: BTreeMap<String, String>,
    pub authority: Option<Authority>,
}
