//! What a server knows of the fleet that it is in.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, UNIX_EPOCH};

use cofferdam_api::{Tenant, lock};
use cofferdam_fleet::keys::Keyring;
use cofferdam_fleet::objects::{Identity, Machine, tag_of};
use cofferdam_wire::Result;

use crate::bucket::Bucket;
use crate::published::Publisher;
use crate::store::Store;

pub struct Membership {
    /// The name of its Node.
    pub node: String,
    /// The authority of the gateways' certificates.
    pub gateways: PathBuf,
    /// It counts as lost once it has been silent for this long.
    pub lease_time: Duration,
    /// The object store, if the fleet has one.
    pub bucket: Option<Arc<Bucket>>,
}

pub struct Member {
    pub tag: String,
    pub(crate) machine: Mutex<Option<Machine>>,
    tenants: Mutex<Tenants>,
    /// A token lasts only as long as its key.
    pub keys: Mutex<Keyring>,
    /// Of its reports and tallies. It starts at the time, so that it goes on rising after a restart.
    pub(crate) sequence: AtomicU64,
    pub(crate) publisher: Option<Publisher>,
    /// The hash of the certificate that it has made for itself.
    pub(crate) certificate: Mutex<Option<String>>,
}

#[derive(Default)]
struct Tenants {
    terms: BTreeMap<String, Tenant>,
    /// Those whose sandboxes may have an earlier allowlist.
    outdated: BTreeSet<String>,
    changes: u64,
    /// Each Tenant that exists, and whether all that is here under its name is known to be its own.
    identities: BTreeMap<String, (Identity, bool)>,
}

/// If the terms change while this is held, what was done by them is checked afterwards.
pub struct Reliance<'a>(&'a Member, &'a str, u64);

impl Drop for Reliance<'_> {
    fn drop(&mut self) {
        let mut tenants = lock(&self.0.tenants);
        if tenants.changes != self.2 {
            tenants.outdated.insert(self.1.into());
        }
    }
}

impl Member {
    pub(crate) fn new(membership: &Membership, store: &Store) -> Result<Self> {
        let now = u64::try_from(UNIX_EPOCH.elapsed().unwrap_or_default().as_micros()).unwrap_or_default();
        let publisher =
            membership.bucket.clone().map(|bucket| Publisher::new(&membership.node, bucket, store));
        Ok(Self {
            tag: tag_of(&membership.node),
            machine: Mutex::default(),
            tenants: Mutex::default(),
            keys: Mutex::default(),
            sequence: now.into(),
            publisher: publisher.transpose()?,
            certificate: Mutex::default(),
        })
    }

    /// Its Node's.
    pub(crate) fn uid(&self) -> Option<String> {
        lock(&self.machine).as_ref().map(|machine| machine.uid.clone())
    }

    pub(crate) fn set_identity(&self, tenant: &str, identity: Option<Identity>) {
        let identities = &mut lock(&self.tenants).identities;
        match identity {
            Some(identity) if identities.get(tenant).is_some_and(|(known, _)| *known == identity) => {}
            Some(identity) => drop(identities.insert(tenant.into(), (identity, false))),
            None => drop(identities.remove(tenant)),
        }
    }

    pub(crate) fn has_identity(&self, tenant: &str) -> bool {
        lock(&self.tenants).identities.contains_key(tenant)
    }

    pub(crate) fn unsettled(&self) -> Vec<(String, Identity)> {
        let tenants = lock(&self.tenants);
        let unsettled = tenants.identities.iter().filter(|(_, (_, is_settled))| !is_settled);
        unsettled.map(|(name, (identity, _))| (name.clone(), identity.clone())).collect()
    }

    pub(crate) fn settle(&self, tenant: &str, settled: Identity) {
        if let Some((identity, is_settled)) = lock(&self.tenants).identities.get_mut(tenant) {
            *is_settled = *identity == settled;
        }
    }

    /// The id of a Tenant that may be served.
    pub(crate) fn settled_identity(&self, tenant: &str) -> Option<String> {
        match lock(&self.tenants).identities.get(tenant)? {
            (Identity { id, is_removed: false }, true) => Some(id.clone()),
            _ => None,
        }
    }

    /// The Tenants that are marked as removed, and of which nothing is left here.
    pub(crate) fn purged(&self) -> BTreeSet<String> {
        let tenants = lock(&self.tenants);
        let purged = tenants
            .identities
            .iter()
            .filter(|(_, (identity, is_settled))| identity.is_removed && *is_settled);
        purged.map(|(name, _)| name.clone()).collect()
    }

    pub fn terms(&self, tenant: &str) -> Tenant {
        lock(&self.tenants).terms.get(tenant).cloned().unwrap_or_else(Tenant::nobody)
    }

    pub fn knows(&self, tenant: &str) -> bool {
        lock(&self.tenants).terms.contains_key(tenant)
    }

    pub fn is_for(&self, tenant: &str) -> bool {
        let terms = self.terms(tenant);
        lock(&self.machine).as_ref().is_some_and(|machine| machine.is_for(tenant, &terms))
    }

    pub fn rely_on_terms<'a>(&'a self, tenant: &'a str) -> Reliance<'a> {
        Reliance(self, tenant, lock(&self.tenants).changes)
    }

    pub(crate) fn set_terms(&self, tenant: &str, terms: Option<Tenant>) {
        let mut tenants = lock(&self.tenants);
        let allow = terms.as_ref().map(|terms| terms.allow.clone());
        let earlier = match terms {
            Some(terms) => tenants.terms.insert(tenant.into(), terms),
            None => tenants.terms.remove(tenant),
        };
        if earlier.map(|earlier| earlier.allow) != allow {
            tenants.changes += 1;
            tenants.outdated.insert(tenant.into());
        }
    }

    pub(crate) fn take_outdated(&self) -> BTreeSet<String> {
        std::mem::take(&mut lock(&self.tenants).outdated)
    }

    /// Hold the ledger, so that a later number has the later usage.
    pub fn next_in_sequence(&self) -> u64 {
        self.sequence.fetch_add(1, Ordering::Relaxed) + 1
    }
}
