//! What is valid in a policy but probably unwise.

use std::time::SystemTime;

use crate::entry::Entry;
use crate::host::Host;
use crate::{Egress, Policy};

/// Domains beneath which anyone can have a name, and so receive what a sandbox sends. It is a sample.
const OPEN_DOMAINS: &str = "amazonaws.com appspot.com azurewebsites.net blob.core.windows.net cloudfront.net co.jp co.uk \
    com.au com.br com.cn fly.dev github.io githubusercontent.com gitlab.io googleapis.com herokuapp.com netlify.app \
    ngrok-free.app ngrok.app ngrok.io onrender.com pages.dev r2.dev run.app s3.amazonaws.com trycloudflare.com vercel.app \
    web.app workers.dev";

fn is_open(domain: &str) -> bool {
    !domain.contains('.')
        || OPEN_DOMAINS.split(' ').any(|open| open == domain || open.ends_with(&format!(".{domain}")))
}

impl Policy {
    pub fn unreachable_secrets(&self) -> impl Iterator<Item = String> {
        let unreachable = self
            .network
            .secrets
            .iter()
            .filter(|secret| Egress::new(&self.network).ports(&secret.host).is_err());
        unreachable.map(|secret| format!("no rule allows the host of the secret `{secret}`"))
    }

    pub fn warnings(&self) -> Vec<String> {
        let (network, now) = (&self.network, SystemTime::now());
        let expired = network.allow.iter().chain(&network.deny).filter(|entry| !entry.is_live(now));
        let expired = expired.map(|entry| format!("`{entry}` has expired; remove it, or give it a new date"));
        let broad = |entry: &Entry| match (&entry.hosts.host, &entry.requests) {
            (Host::Name(domain), _) if entry.hosts.subdomains && is_open(domain) => Some(format!(
                "`{entry}` is too broad: anyone can have a name beneath {domain}; list the hosts"
            )),
            (_, Some(requests)) if requests.has_method("*") && requests.path.is_everything() => {
                Some(format!("`{entry}` is too broad: it allows every request; name methods or a path"))
            }
            _ => None,
        };
        expired.chain(network.allow.iter().filter_map(broad)).chain(self.unreachable_secrets()).collect()
    }
}
