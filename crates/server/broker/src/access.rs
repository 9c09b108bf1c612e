//! Keys, tokens and signatures. Each key gets its own tokens for a sandbox, which end with it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use cofferdam_api::protocol::Ticket;
use cofferdam_api::reply::{Answer, Refusal};
use cofferdam_api::{INTERPRETER_PORT, SERVICE_PORT, Signed, hash, lock};
use cofferdam_blueprint::served;
use cofferdam_wire::{Result, random_hex};
use serde::{Deserialize, Serialize};

use crate::quota::Account;
use crate::state::{Sandbox, Server};

/// How long a node waits to hear of a key that a gateway already knows.
const KEY_DELAY: Duration = Duration::from_secs(2);

/// It is stored, so fields are only added.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Tokens {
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

/// A right to reach one port of one sandbox, which has been checked.
#[derive(Clone)]
pub(crate) struct Right {
    pub sandbox: Arc<Sandbox>,
    pub port: u16,
    pub tenant: String,
    /// The keys on which it rests. A public port needs none.
    pub keys: Option<Vec<String>>,
}

/// Compared as hashes, so that the time that it takes says nothing of the secret.
pub(crate) fn is_same(given: &str, secret: &str) -> bool {
    hash(given) == hash(secret)
}

impl Server {
    fn tenant_of(&self, key: &str) -> Result<Option<String>> {
        match &self.member {
            Some(member) => Ok(lock(&member.keys).tenant_of(key).cloned()),
            None => lock(&self.keys).tenant_of(key),
        }
    }

    /// The tenant of the key with this hash.
    pub fn identify(&self, key: &str) -> Answer<String> {
        let deadline = Instant::now() + KEY_DELAY;
        loop {
            match self.tenant_of(key)? {
                Some(tenant) => return Ok(tenant),
                None if self.member.is_none() => return Err(Refusal::unknown_key("")),
                None if Instant::now() > deadline => {
                    return Err(Refusal(503, "the node has not heard of this key yet; try again".into()));
                }
                None => std::thread::sleep(Duration::from_millis(20)),
            }
        }
    }

    pub fn admit_ticket(&self, ticket: &Ticket) -> Answer<Right> {
        let (id, port, access, traffic, is_about_contexts) = match ticket {
            Ticket::Port { sandbox, port, access_token, traffic_token, is_about_contexts } => {
                (sandbox, *port, access_token, traffic_token, *is_about_contexts)
            }
            Ticket::Signed(signed) => {
                let (right, _) = self.find_signer(signed)?;
                return if signed.is_expired() {
                    Err(Refusal(401, "signature is already expired".into()))
                } else {
                    Ok(right)
                };
            }
        };
        if port == served::PROXY_PORT {
            return Err(Refusal::bad("a sandbox's own way out is not reached from outside"));
        }
        let sandbox = self.by_public_id(id).ok_or_else(Refusal::gone)?;
        let (tenant, may_be_public) = sandbox
            .look(|facts| (facts.build.tenant.clone(), facts.network.allow_public_traffic != Some(false)));
        let runs_code = [SERVICE_PORT, INTERPRETER_PORT].contains(&port);
        if !runs_code && may_be_public && self.terms(&tenant).public_ports {
            return Ok(Right { sandbox, port, tenant, keys: None });
        }
        // The Python SDK sends only the traffic token for contexts. That must not suffice to run code.
        let takes_traffic_token = !runs_code || port == INTERPRETER_PORT && is_about_contexts;
        let shows =
            |given: &Option<String>, token: &str| given.as_ref().is_some_and(|given| is_same(given, token));
        let is_shown = |tokens: &&Tokens| {
            shows(access, &tokens.access) || takes_traffic_token && shows(traffic, &tokens.traffic)
        };
        let keys = sandbox
            .look(|facts| facts.tokens.iter().find(is_shown).map(|tokens| tokens.keys.clone()))
            .ok_or_else(Refusal::gone)?;
        if !self.has_keys(&tenant, &keys) {
            return Err(Refusal(401, "the key that was given this token has been revoked".into()));
        }
        Ok(Right { sandbox, port, tenant, keys: Some(keys) })
    }

    /// The right that a signed URL gives, and its signature, which proves that.
    pub fn find_signer(&self, signed: &Signed) -> Answer<(Right, [u8; 32])> {
        // The expiry is hashed again for every token.
        if signed.expiry.as_ref().is_some_and(|expiry| expiry.len() > u64::MAX.to_string().len()) {
            return Err(Refusal::bad_signature());
        }
        let check = signed.checker();
        for sandbox in self.all() {
            let found = sandbox.look(|facts| {
                facts.tokens.iter().find_map(|tokens| {
                    Some((check(&tokens.access)?, facts.build.tenant.clone(), tokens.keys.clone()))
                })
            });
            if let Some((signature, tenant, keys)) = found
                && self.has_keys(&tenant, &keys)
            {
                return Ok((Right { sandbox, port: SERVICE_PORT, tenant, keys: Some(keys) }, signature));
            }
        }
        Err(Refusal::bad_signature())
    }

    /// False too if it cannot be told.
    pub fn has_key(&self, tenant: &str, hash: &str) -> bool {
        self.tenant_of(hash).is_ok_and(|owner| owner.as_deref() == Some(tenant))
    }

    pub fn has_keys(&self, tenant: &str, hashes: &[String]) -> bool {
        !hashes.is_empty() && hashes.iter().all(|hash| self.has_key(tenant, hash))
    }

    /// The key's own tokens, which are made if need be. Hold the sandbox's turn.
    pub fn tokens_for(&self, sandbox: &Sandbox, Account { tenant, key, .. }: &Account) -> Result<Tokens> {
        let mut all = sandbox.look(|facts| facts.tokens.clone());
        if let Some(own) = all.iter().find(|tokens| tokens.keys == [key.as_str()]) {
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
