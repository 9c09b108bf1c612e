//! Checks keys, tokens and signatures.

use std::sync::Arc;
use std::time::{Duration, Instant};

use cofferdam_api::protocol::{Ticket, Visit};
use cofferdam_api::reply::{Answer, Refusal};
use cofferdam_api::{INTERPRETER_PORT, KeyOwner, SERVICE_PORT, Signed};
use cofferdam_blueprint::served;
use cofferdam_events::{Access, Activity};
use cofferdam_manager::{Sandbox, Server, Tokens};
use cofferdam_wire::ErrorKind;

/// How long a node waits to hear of a key that a gateway already knows.
const KEY_DELAY: Duration = Duration::from_secs(2);

/// A right to reach one port of one sandbox, which has been checked.
#[derive(Clone)]
pub(crate) struct Right {
    pub sandbox: Arc<Sandbox>,
    pub port: u16,
    pub tenant: String,
    /// The keys on which it rests. A public port needs none.
    pub keys: Option<Vec<String>>,
}

impl Right {
    /// Writes the visit to the sandbox's log, under the key that this right rests on. Whatever the front end says of it,
    /// it leaves a record.
    pub fn record(&self, server: &Server, Visit { request, mut activities }: Visit) -> Answer<()> {
        if activities.is_empty() || ![SERVICE_PORT, INTERPRETER_PORT].contains(&self.port) {
            activities = vec![Activity::Port(self.port)];
        }
        let key = self.keys.as_ref().map(|keys| server.key_ids(keys));
        let request = cofferdam_policy::printable(request.as_bytes(), 32);
        activities.into_iter().try_for_each(|activity| {
            self.sandbox.record(Access { key: key.clone(), request: request.clone(), activity }).map_err(
                |failure| match self.sandbox.handle.is_alive() {
                    Ok(true) if failure.kind() != ErrorKind::Stopped => failure.into(),
                    _ => Refusal::gone(),
                },
            )
        })
    }
}

/// Whose the key with this hash is.
pub(crate) fn identify(server: &Server, key: &str) -> Answer<KeyOwner> {
    let deadline = Instant::now() + KEY_DELAY;
    loop {
        match server.owner_of(key)? {
            Some(owner) => return Ok(owner),
            None if server.member.is_none() => return Err(Refusal::unknown_key("")),
            None if Instant::now() > deadline => {
                return Err(Refusal(503, "the node has not heard of this key yet; try again".into()));
            }
            None => std::thread::sleep(Duration::from_millis(20)),
        }
    }
}

pub(crate) fn admit_ticket(server: &Server, ticket: &Ticket) -> Answer<Right> {
    let (id, port, access, traffic, is_about_contexts) = match ticket {
        Ticket::Port { sandbox, port, access_token, traffic_token, is_about_contexts } => {
            (sandbox, *port, access_token, traffic_token, *is_about_contexts)
        }
        Ticket::Signed(signed) => {
            let (right, _) = find_signer(server, signed)?;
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
    let sandbox = server.by_public_id(id).ok_or_else(Refusal::gone)?;
    let (tenant, may_be_public) =
        sandbox.look(|facts| (facts.build.tenant.clone(), facts.network.allow_public_traffic != Some(false)));
    let runs_code = [SERVICE_PORT, INTERPRETER_PORT].contains(&port);
    if !runs_code && may_be_public && server.terms(&tenant).public_ports {
        return Ok(Right { sandbox, port, tenant, keys: None });
    }
    // The Python SDK sends only the traffic token for contexts. That must not suffice to run code.
    let takes_traffic_token = !runs_code || port == INTERPRETER_PORT && is_about_contexts;
    let is_shown = |tokens: &&Tokens| {
        tokens.admits(access.as_deref(), traffic.as_deref().filter(|_| takes_traffic_token))
    };
    let keys = sandbox
        .look(|facts| facts.tokens.iter().find(is_shown).map(|tokens| tokens.keys.clone()))
        .ok_or_else(if runs_code { Refusal::gone } else { Refusal::no_traffic_token })?;
    if !server.has_keys(&tenant, &keys) {
        return Err(Refusal(401, "the key that was given this token has been revoked".into()));
    }
    Ok(Right { sandbox, port, tenant, keys: Some(keys) })
}

/// The right that a signed URL gives, and its signature, which proves that.
pub(crate) fn find_signer(server: &Server, signed: &Signed) -> Answer<(Right, [u8; 32])> {
    // The expiry is hashed again for every token.
    if signed.expiry.as_ref().is_some_and(|expiry| expiry.len() > u64::MAX.to_string().len()) {
        return Err(Refusal::bad_signature());
    }
    let check = signed.checker();
    for sandbox in server.all() {
        let found = sandbox.look(|facts| {
            facts.tokens.iter().filter(|tokens| !tokens.are_hashed).find_map(|tokens| {
                Some((check(&tokens.access)?, facts.build.tenant.clone(), tokens.keys.clone()))
            })
        });
        if let Some((signature, tenant, keys)) = found
            && server.has_keys(&tenant, &keys)
        {
            return Ok((Right { sandbox, port: SERVICE_PORT, tenant, keys: Some(keys) }, signature));
        }
    }
    Err(Refusal::bad_signature())
}
