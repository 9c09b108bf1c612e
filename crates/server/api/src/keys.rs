//! Keys, which are stored only as hashes.

use cofferdam_wire::{Failure, Result, random_hex};
use sha2::{Digest, Sha256};

pub struct Key {
    /// It gives nothing of the key away.
    pub id: String,
    pub tenant: String,
    pub created: String,
}

#[derive(Clone, PartialEq, Eq)]
pub struct KeyOwner {
    pub tenant: String,
    /// The key's own id.
    pub id: String,
}

/// Where the hashes of keys are kept.
pub trait Keys {
    /// Returns the key, which is not kept.
    fn create_key(&self, tenant: &str) -> Result<String>;

    fn keys(&self) -> Result<Vec<Key>>;

    /// By its id, or the key itself.
    fn revoke_key(&self, wanted: &str) -> Result<()>;
}

pub fn new_key() -> Result<String> {
    Ok(format!("e2b_{}{}", random_hex(16)?, random_hex(4)?))
}

/// SHA-256, in hexadecimal.
pub fn hash(key: impl AsRef<[u8]>) -> String {
    cofferdam_wire::hex(&Sha256::digest(key))
}

pub fn no_such_key() -> Failure {
    Failure::new("revoke the key", "there is no such key").remedy("see `cofferdam key ls`")
}
