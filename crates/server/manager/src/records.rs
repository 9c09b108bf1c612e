//! What the database holds of sandboxes and snapshots. Fields are only ever added.

use std::collections::BTreeMap;
use std::time::SystemTime;

use cofferdam_api::NetworkRequest;
use cofferdam_wire::{Result, random_hex};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum State {
    Running,
    /// Its processes are held still.
    Paused,
    /// Only a snapshot of its files is left.
    Stored,
}

/// What a sandbox passes on to its forks and snapshots. This and [`Facts`] are stored, so fields are only added.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Build {
    pub tenant: String,
    /// The template whose policy is its ceiling.
    pub origin: String,
    pub variables: BTreeMap<String, String>,
    pub cpus: u64,
    pub memory_bytes: u64,
    pub disk_bytes: u64,
    pub has_sudo: bool,
    /// These four come from a template's build.
    pub user: Option<String>,
    pub directory: Option<String>,
    pub start_command: Option<String>,
    pub ready_command: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Facts {
    pub id: String,
    pub build: Build,
    /// As it was asked for.
    pub template: String,
    pub metadata: BTreeMap<String, String>,
    #[serde(rename = "wishes")]
    pub network: NetworkRequest,
    pub tokens: Vec<Tokens>,
    pub started: SystemTime,
    pub ends: SystemTime,
    /// By the policy's timeout. No pause puts it off.
    pub expires: SystemTime,
    pub state: State,
    /// The state that it takes at its end, if it is not to be killed.
    pub rests_as: Option<State>,
    pub resumes_on_traffic: bool,
    /// How long it is kept once it is paused, if not until it expires.
    pub retention_seconds: Option<u32>,
    /// When that time began.
    pub retained_since: Option<SystemTime>,
}

/// It is stored, so fields are only added.
#[derive(Clone, Serialize, Deserialize)]
pub struct Tokens {
    /// The hashes of the keys that may have been given them. That is one, unless they are from a database of version 1.
    pub keys: Vec<String>,
    pub access: String,
    pub traffic: String,
}

impl Tokens {
    pub fn new(key: &str) -> Result<Self> {
        Ok(Self { keys: vec![key.into()], access: random_hex(16)?, traffic: random_hex(16)? })
    }
}

/// It is stored, so fields are only added.
#[derive(Clone, Serialize, Deserialize)]
pub struct Snapshot {
    pub id: String,
    pub sandbox: String,
    pub names: Vec<String>,
    pub build: Build,
    pub bytes: u64,
    pub created: SystemTime,
    /// A template's build made it.
    pub is_built: bool,
}

/// Whether a snapshot of this name was made for a tenant to keep.
pub(crate) fn is_tenants(name: &str) -> bool {
    name.starts_with("snapshot-") || name.starts_with("template-")
}

/// The snapshot of a sandbox that is paused without its memory.
pub(crate) const STORED: &str = "paused";
