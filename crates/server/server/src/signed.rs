//! Signed URLs for files. They need name no sandbox, so each one's token is tried.

use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use hyper::Request;
use hyper::body::Incoming;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::access::Holder;
use crate::reply::{Answer, Refusal, form};
use crate::state::{Facts, Sandbox, Server};

const FIELDS: [&str; 4] = ["path", "username", "signature", "signature_expiration"];
const MAX_BYTES: usize = 16 << 10;

/// It has only a hash of the signature, so a gateway can show it to nodes that must not be able to use the URL.
#[derive(Serialize, Deserialize)]
pub(crate) struct Signed {
    /// What is signed before the token.
    start: String,
    expiry: Option<String>,
    hash: [u8; 32],
}

pub(crate) fn invalid() -> Refusal {
    Refusal(401, "the signature is not valid".into())
}

impl Signed {
    pub fn of(request: &Request<Incoming>) -> Answer<Option<Self>> {
        let text = request.uri().query().filter(|_| request.uri().path() == "/files").unwrap_or_default();
        let query = form(text);
        let Some(signature) = query.get("signature") else { return Ok(None) };
        let field = |name: &str| query.get(name).map_or("", String::as_str);
        let use_ = if request.method() == hyper::Method::GET { "read" } else { "write" };
        let expiry = query.get("signature_expiration").cloned();
        // The service would read a name that is encoded, or comes twice, otherwise than it was signed. With no path it
        // would take any.
        let names: Vec<_> = text.split('&').map(|pair| pair.split('=').next().unwrap_or_default()).collect();
        let is_plain = names.len() == query.len()
            && names.iter().all(|name| FIELDS.contains(name))
            && !field("path").is_empty();
        if !is_plain || text.len() > MAX_BYTES || expiry.as_ref().is_some_and(|expiry| expiry.len() > 20) {
            return Err(invalid());
        }
        let signature =
            signature.strip_prefix("v1_").and_then(|text| BASE64_STANDARD_NO_PAD.decode(text).ok());
        let hash = Sha256::digest(signature.ok_or_else(invalid)?).into();
        Ok(Some(Self { start: format!("{}:{use_}:{}:", field("path"), field("username")), expiry, hash }))
    }

    pub fn is_signature(&self, signature: &[u8]) -> bool {
        Sha256::digest(signature)[..] == self.hash
    }

    /// With the signature, which proves it.
    pub fn signer(&self, server: &Server) -> Answer<(Arc<Sandbox>, Holder, [u8; 32])> {
        let start = Sha256::new_with_prefix(&self.start);
        let end = self.expiry.as_ref().map(|expiry| format!(":{expiry}")).unwrap_or_default();
        let signed_by = |facts: &Facts| {
            facts.tokens.iter().find_map(|tokens| {
                let signature = start.clone().chain_update(&tokens.access).chain_update(&end).finalize();
                self.is_signature(&signature)
                    .then(|| ((facts.build.tenant.clone(), tokens.keys.clone()), signature))
            })
        };
        let found = server.all().into_iter().find_map(|sandbox| Some((sandbox.look(signed_by)?, sandbox)));
        let ((holder, signature), sandbox) =
            found.filter(|(((tenant, keys), _), _)| server.has_keys(tenant, keys)).ok_or_else(invalid)?;
        Ok((sandbox, holder, signature.into()))
    }

    pub fn check(&self, server: &Server) -> Answer<(Arc<Sandbox>, Holder)> {
        let (sandbox, holder, _) = self.signer(server)?;
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        if self.expiry.as_ref().is_some_and(|expiry| !expiry.parse::<u64>().is_ok_and(|expiry| now <= expiry))
        {
            return Err(Refusal(401, "signature is already expired".into()));
        }
        Ok((sandbox, holder))
    }
}
