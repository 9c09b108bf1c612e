//! What we keep in Kubernetes objects, and what we read from them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use cofferdam_advisory::Standing;
use cofferdam_api::{Tenant, Terms, Usage, hash, log};
use cofferdam_policy::Isolation;
use cofferdam_wire::Step;
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde::{Deserialize, Serialize};

/// These three are labels of a Node, which their prefix keeps its own kubelet from changing.
pub const TENANT: &str = "cofferdam.node-restriction.kubernetes.io/tenant";
pub const ROTATION: &str = "cofferdam.node-restriction.kubernetes.io/rotation";
pub const REPLACE: &str = "cofferdam.node-restriction.kubernetes.io/replace";
/// The value of [`ROTATION`] that only the operator takes back.
pub const TAINTED: &str = "tainted";
/// Annotations, of a Node and of a Lease.
pub const ORDER: &str = "cofferdam.internal/order";
pub const REPORT: &str = "cofferdam.internal/report";
/// Annotations of a Tenant. The first takes the place of its uid, which a restored cluster changes.
pub const IDENTITY: &str = "cofferdam.internal/identity";
pub const REMOVED: &str = "cofferdam.internal/removed";
/// Before a node's name, it names its Lease.
pub const LEASE: &str = "node-";
pub const VERSION: u32 = 1;
const TAG_DIGITS: usize = 10;

/// What ends the id of each thing on that node.
pub fn tag_of(node: &str) -> String {
    hash(node)[..TAG_DIGITS].into()
}

pub fn tag_in(id: &str) -> Option<&str> {
    id.get(id.len().checked_sub(TAG_DIGITS)?..)
}

/// What a node says of itself. Other releases read it, so fields are only added.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub version: u32,
    /// It orders this among the node's [tallies](cofferdam_api::Tally).
    pub sequence: u64,
    pub port: u16,
    pub isolation: Isolation,
    pub templates: BTreeSet<String>,
    pub capacity: Usage,
    /// The most that one sandbox can count for.
    pub largest: Usage,
    pub usage: BTreeMap<String, Usage>,
    pub host: Standing,
    pub tainted: bool,
    pub accepting: bool,
    pub drained: bool,
    /// The fingerprint of the certificate that it has made for itself. With none, it has one from the nodes' authority.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub certificate: Option<String>,
    #[serde(default)]
    pub has_store: bool,
    /// By digest.
    #[serde(default)]
    pub images: BTreeSet<String>,
    /// The Tenants that are marked as removed, and of which it has nothing left.
    #[serde(default)]
    pub purged: BTreeSet<String>,
}

impl Report {
    pub fn of(lease: &DynamicObject) -> Option<Self> {
        serde_json::from_str(lease.annotations().get(REPORT)?)
            .ok()
            .filter(|report: &Self| report.version == VERSION)
    }
}

/// What the controller tells a node whose turn it is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RotationOrder {
    /// It has been carried out once the host has another.
    #[serde(rename = "bootID")]
    pub boot_id: String,
    /// RFC 3339.
    pub deadline: String,
    /// Or else it is replaced.
    pub reboot: bool,
}

impl RotationOrder {
    pub fn deadline(&self) -> Option<SystemTime> {
        humantime::parse_rfc3339(&self.deadline).ok()
    }
}

/// A Node.
#[derive(Clone, Debug, Default)]
pub struct Machine {
    pub uid: String,
    pub version: String,
    pub address: Option<IpAddr>,
    pub is_cordoned: bool,
    pub tenant: Option<String>,
    /// Why it is being rotated.
    pub rotation: Option<String>,
    pub order: Option<RotationOrder>,
    pub is_to_be_replaced: bool,
    /// Its label has been removed by hand, and the order of that rotation is still there.
    pub has_remains: bool,
}

impl Machine {
    pub fn of(node: &DynamicObject) -> Self {
        let addresses = node.data["status"]["addresses"].as_array().into_iter().flatten();
        let mut addresses = addresses.filter(|address| address["type"] == "InternalIP");
        let label = |name| node.labels().get(name).cloned();
        Self {
            uid: node.uid().unwrap_or_default(),
            version: node.resource_version().unwrap_or_default(),
            address: addresses.find_map(|address| address["address"].as_str()?.parse().ok()),
            is_cordoned: node.data["spec"]["unschedulable"] == true,
            tenant: label(TENANT),
            rotation: label(ROTATION),
            order: label(ROTATION).and_then(|_| serde_json::from_str(node.annotations().get(ORDER)?).ok()),
            is_to_be_replaced: label(REPLACE).is_some(),
            has_remains: label(ROTATION).is_none() && node.annotations().contains_key(ORDER),
        }
    }

    pub fn is_closed(&self) -> bool {
        self.is_cordoned || self.rotation.is_some()
    }

    pub fn is_tainted(&self) -> bool {
        self.rotation.as_deref() == Some(TAINTED)
    }

    pub fn is_for(&self, tenant: &str, terms: &Tenant) -> bool {
        self.tenant.as_ref().map_or(!terms.is_dedicated, |own| own == tenant)
    }
}

pub fn lease_time(lease: &DynamicObject) -> Duration {
    Duration::from_secs(lease.data["spec"]["leaseDurationSeconds"].as_u64().unwrap_or(0).min(300))
}

/// What tells a Tenant from an earlier one of the same name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    pub id: String,
    /// `cofferdam tenant rm` has marked it.
    pub is_removed: bool,
}

impl Identity {
    pub fn of(tenant: &DynamicObject) -> Self {
        let id = tenant.annotations().get(IDENTITY).cloned().or_else(|| tenant.uid());
        Self { id: id.unwrap_or_default(), is_removed: tenant.annotations().contains_key(REMOVED) }
    }
}

/// One whose terms cannot be read counts as one that does not exist.
pub fn tenant(name: &str, object: Option<&DynamicObject>) -> Option<Tenant> {
    let Some(object) = object.filter(|object| !Identity::of(object).is_removed) else {
        let message = format_args!("the Tenant {name} has been deleted, and is shut out");
        log::info("tenant.shut-out", message, serde_json::json!({ "tenant": name }));
        return None;
    };
    let mut spec = object.data["spec"].as_object().cloned().unwrap_or_default();
    let (isolation, dedicated) = (spec.remove("isolation"), spec.remove("dedicated"));
    let read = || -> serde_json::Result<_> {
        let mut terms: Terms = serde_json::from_value(spec.into())?;
        terms.isolation = isolation.map(serde_json::from_value).transpose()?;
        terms.is_dedicated = dedicated.map_or(Ok(false), serde_json::from_value)?;
        Ok(terms.or(Terms::default()))
    };
    let told = read().step(format_args!("read the Tenant {name}"));
    told.map_err(|failure| log::error(failure.remedy("it is shut out until that is mended"))).ok()
}
