//! Signed URLs for files. They need name no sandbox, so each one's tokens are tried.

use std::time::UNIX_EPOCH;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// A signed URL. It has only a hash of the signature, so a gateway can show it to nodes that must not be able to use it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Signed {
    /// What is signed before the token.
    pub start: String,
    pub expiry: Option<String>,
    pub hash: [u8; 32],
}

impl Signed {
    pub fn is_signature(&self, signature: &[u8]) -> bool {
        Sha256::digest(signature)[..] == self.hash
    }

    /// A function that gives the signature if a token made it.
    pub fn checker(&self) -> impl Fn(&str) -> Option<[u8; 32]> {
        let start = Sha256::new_with_prefix(&self.start);
        let end = self.expiry.as_ref().map(|expiry| format!(":{expiry}")).unwrap_or_default();
        move |token| {
            let signature = start.clone().chain_update(token).chain_update(&end).finalize();
            self.is_signature(&signature).then(|| signature.into())
        }
    }

    pub fn is_expired(&self) -> bool {
        let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        self.expiry.as_ref().is_some_and(|expiry| !expiry.parse::<u64>().is_ok_and(|expiry| now <= expiry))
    }
}
