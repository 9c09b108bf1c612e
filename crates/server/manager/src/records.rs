//! What the database holds of sandboxes and snapshots. Fields are only ever added.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};

use cofferdam_api::{NetworkRequest, hash};
use cofferdam_wire::{Result, random_hex};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum State {
    Running,
    /// Its processes are held still, since its memory cannot be saved. Its files are in a snapshot too.
    Paused,
    /// Only a snapshot is left, which has its memory if that was asked for and the tier can save it.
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
    /// How many ports the start command had opened when the build took it to be ready.
    pub listeners: Option<usize>,
    /// In a fleet, the uids of the other Nodes that its files have been on.
    #[serde(default)]
    pub hosts: BTreeSet<String>,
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
    /// Whether it is paused at its end, and not killed: `Paused` with its memory, or `Stored` without.
    pub rests_as: Option<State>,
    pub resumes_on_traffic: bool,
    /// How long it is kept once it is paused, if not until it expires.
    pub retention_seconds: Option<u32>,
    /// When that time began.
    pub retained_since: Option<SystemTime>,
    /// The operator has paused it, by a drain or a backup. Its time runs on, and any request for it resumes it.
    #[serde(default)]
    pub is_displaced: bool,
    /// The id that its tenant knows, if it has come from another node.
    pub public_id: Option<String>,
}

impl Facts {
    pub fn wakes_for_traffic(&self) -> bool {
        self.state != State::Running
            && (self.resumes_on_traffic || self.is_displaced && SystemTime::now() < self.ends)
    }

    /// When it is deleted, if it stays paused.
    pub(crate) fn kept_until(&self) -> SystemTime {
        match self.retained_since.zip(self.retention_seconds) {
            _ if self.is_displaced && self.rests_as.is_none() => self.ends,
            Some((since, seconds)) => self.expires.min(since + Duration::from_secs(seconds.into())),
            None => self.expires,
        }
    }
}

/// It is stored, so fields are only added.
#[derive(Clone, Serialize, Deserialize)]
pub struct Tokens {
    /// The hashes of the keys that may have been given them. That is one, unless they are from a database of version 1.
    pub keys: Vec<String>,
    pub access: String,
    pub traffic: String,
    /// They have come through the object store, so these are only their hashes. Those cannot check a signed URL.
    #[serde(default)]
    pub are_hashed: bool,
}

impl Tokens {
    pub fn new(key: &str) -> Result<Self> {
        Ok(Self {
            keys: vec![key.into()],
            access: random_hex(16)?,
            traffic: random_hex(16)?,
            are_hashed: false,
        })
    }

    pub(crate) fn hashed(&self) -> Self {
        let hide = |token: &String| if self.are_hashed { token.clone() } else { hash(token) };
        Self {
            keys: self.keys.clone(),
            access: hide(&self.access),
            traffic: hide(&self.traffic),
            are_hashed: true,
        }
    }

    /// Hashes are compared, so that the time that it takes says nothing of a token.
    pub fn admits(&self, access: Option<&str>, traffic: Option<&str>) -> bool {
        let own = self.hashed();
        access.is_some_and(|given| hash(given) == own.access)
            || traffic.is_some_and(|given| hash(given) == own.traffic)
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
    /// That template's name, which lasts when the build has lost its tags.
    pub template: Option<String>,
    /// The sandbox's public id, if this has come from another node.
    pub public_sandbox: Option<String>,
}

impl Snapshot {
    pub(crate) fn template_name(&self) -> Option<&str> {
        let named = || self.names.first().and_then(|name| name.split(':').next());
        self.template.as_deref().or_else(named).filter(|_| self.is_built)
    }
}

/// The files that a build had after one of its steps. It is stored, so fields are only added.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct CachedStep {
    /// The snapshot's name too.
    pub id: String,
    pub sandbox: String,
    /// The name that was being built.
    pub template: String,
    pub build: Build,
    pub bytes: u64,
    pub used: SystemTime,
    /// The `sandbox` of the cached step before it. If that has been run again since, this one is stale.
    pub parent: Option<String>,
}

/// What the name of a [`CachedStep`] starts with.
pub(crate) const STEP: &str = "step-";

/// Whether a snapshot of this name was made for a tenant to keep.
pub(crate) fn is_tenants(name: &str) -> bool {
    name.starts_with("snapshot-") || name.starts_with("template-")
}
