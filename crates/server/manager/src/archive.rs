//! An archive that was uploaded for a build, and the room that it takes.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use cofferdam_api::lock;
use cofferdam_api::reply::{Answer, Refusal};
use cofferdam_state::state_directory;
use cofferdam_wire::{Result, random_hex};

/// Of all of one tenant's builds.
pub(crate) const MAX_BYTES: u64 = 4 << 30;

/// By tenant, the sizes of the archives that exist.
pub(crate) static HELD: Mutex<BTreeMap<String, u64>> = Mutex::new(BTreeMap::new());

/// The file, and the room that it takes, go with the last of its holders.
pub struct Archive {
    pub path: PathBuf,
    pub tenant: String,
    pub bytes: u64,
}

impl Archive {
    pub(crate) fn reserve(tenant: &str, bytes: u64) -> Answer<Self> {
        let (path, mut held) = (directory()?.join(random_hex(16)?), lock(&HELD));
        let held = held.entry(tenant.into()).or_default();
        *held = held.checked_add(bytes).filter(|sum| *sum <= MAX_BYTES).ok_or_else(|| {
            Refusal(
                413,
                format!(
                    "an upload needs a Content-Length, and your builds' may have {} GiB in all",
                    MAX_BYTES >> 30
                ),
            )
        })?;
        Ok(Self { path, tenant: tenant.into(), bytes })
    }
}

impl Drop for Archive {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
        lock(&HELD).get_mut(&self.tenant).into_iter().for_each(|held| *held -= self.bytes);
    }
}

#[derive(Clone, Default)]
pub struct Upload {
    /// It serves once.
    pub token: Option<String>,
    /// The hash of the key that was given the token.
    pub key: String,
    pub archive: Option<Arc<Archive>>,
}

pub(crate) fn directory() -> Result<PathBuf> {
    state_directory("server/uploads")
}
