//! Whose each key is. Each key gets its own tokens for a sandbox, which end with it.

use cofferdam_api::{KeyOwner, hash, lock};
use cofferdam_wire::Result;

use crate::quota::Account;
use crate::records::Tokens;
use crate::state::{Sandbox, Server};

/// Compared as hashes, so that the time that it takes says nothing of the secret.
pub fn is_same(given: &str, secret: &str) -> bool {
    hash(given) == hash(secret)
}

impl Server {
    pub fn owner_of(&self, key: &str) -> Result<Option<KeyOwner>> {
        let Some(member) = &self.member else { return lock(&self.keys).owner_of(key) };
        let owner = lock(&member.keys).owner_of(key);
        // Until then, what is here under that name may be an earlier tenant's.
        Ok(owner.filter(|owner| member.settled_identity(&owner.tenant).is_some()))
    }

    /// The ids of the keys with these hashes, as the logs have them.
    pub fn key_ids(&self, hashes: &[String]) -> String {
        hashes.iter().filter_map(|hash| Some(self.owner_of(hash).ok()??.id)).collect::<Vec<_>>().join(",")
    }

    /// False too if it cannot be told.
    pub fn has_key(&self, tenant: &str, hash: &str) -> bool {
        self.owner_of(hash).is_ok_and(|owner| owner.is_some_and(|owner| owner.tenant == tenant))
    }

    pub fn has_keys(&self, tenant: &str, hashes: &[String]) -> bool {
        !hashes.is_empty() && hashes.iter().all(|hash| self.has_key(tenant, hash))
    }

    /// The key's own tokens, which are made if need be. Hold the sandbox's turn.
    pub fn tokens_for(&self, sandbox: &Sandbox, Account { tenant, key, .. }: &Account) -> Result<Tokens> {
        let mut all = sandbox.look(|facts| facts.tokens.clone());
        if let Some(own) = all.iter().find(|tokens| tokens.keys == [key.as_str()] && !tokens.are_hashed) {
            return Ok(own.clone());
        }
        let own = Tokens::new(key)?;
        all.retain(|tokens| self.has_keys(tenant, &tokens.keys));
        all.push(own.clone());
        self.change(sandbox, |facts| facts.tokens = all).map(|()| own)
    }

    /// Version 1 of the database did not say which key had a sandbox's tokens, so they end with any that exists now.
    pub fn bind_tokens(&self, sandbox: &Sandbox) -> Result<()> {
        let (tenant, mut all) = sandbox.look(|facts| (facts.build.tenant.clone(), facts.tokens.clone()));
        let Some(unbound) = all.iter_mut().find(|tokens| tokens.keys.is_empty()) else { return Ok(()) };
        unbound.keys = match &self.member {
            Some(member) => lock(&member.keys).hashes_of(&tenant),
            None => lock(&self.keys).hashes_of(&tenant)?,
        };
        all.retain(|tokens| !tokens.keys.is_empty());
        self.change(sandbox, |facts| facts.tokens = all)
    }
}
