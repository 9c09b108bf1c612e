//! What the operator decides.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use cofferdam_policy::{Entry, Isolation, Policy, Size};
use cofferdam_runtime::{Failure, Result, Spec, Step};
use serde::Deserialize;

use crate::quota::Usage;

pub struct Settings {
    pub listen: SocketAddr,
    pub tls: Option<Tls>,
    pub allows_plain_http: bool,
    pub allows_unpatched_host: bool,
    /// Ports inside are at `PORT-ID.domain`.
    pub domain: Option<String>,
    pub idle_time: Duration,
    pub emulate: bool,
    /// The ceiling for the template `base`, and for each image that has no policy of its own.
    pub policy: Policy,
    /// By name, the templates that have.
    pub templates: BTreeMap<String, Policy>,
    pub tenancy: Tenancy,
    /// Of all tenants together.
    pub max_sandboxes: Option<u64>,
    pub max_memory: Option<Size>,
}

pub struct Tls {
    pub certificates: PathBuf,
    pub key: PathBuf,
}

/// The file of `--tenants`.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tenancy {
    version: u32,
    #[serde(default)]
    default: Terms,
    #[serde(default)]
    tenants: BTreeMap<String, Terms>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Terms {
    allow: Option<Vec<Entry>>,
    sandboxes: Option<u64>,
    memory: Option<Size>,
    disk: Option<Size>,
    requests_per_minute: Option<u32>,
    public_ports: Option<bool>,
}

/// One tenant's terms, with the defaults filled in.
pub(crate) struct Tenant {
    /// In place of the policy's.
    pub allow: Option<Vec<Entry>>,
    pub quota: Usage,
    pub requests_per_minute: u32,
    pub public_ports: bool,
}

impl Tenancy {
    pub fn parse(text: &str) -> Result<Self> {
        let (step, tenancy) = ("read the tenants' terms", toml::from_str::<Self>(text));
        Some(tenancy.step(step)?)
            .filter(|tenancy| tenancy.version == 1)
            .ok_or("its version is not 1")
            .step(step)
    }

    pub(crate) fn of(&self, name: &str) -> Tenant {
        let (own, usual) = (self.tenants.get(name).cloned().unwrap_or_default(), self.default.clone());
        Tenant {
            allow: own.allow.or(usual.allow),
            quota: Usage {
                sandboxes: own.sandboxes.or(usual.sandboxes).unwrap_or(100),
                memory: own.memory.or(usual.memory).map_or(64 << 30, Size::bytes),
                disk: own.disk.or(usual.disk).map_or(1 << 40, Size::bytes),
            },
            requests_per_minute: own.requests_per_minute.or(usual.requests_per_minute).unwrap_or(6000),
            public_ports: own.public_ports.or(usual.public_ports).unwrap_or(false),
        }
    }
}

impl Settings {
    pub(crate) fn capacity(&self) -> Usage {
        Usage {
            sandboxes: self.max_sandboxes.unwrap_or(u64::MAX),
            memory: self.max_memory.map_or(u64::MAX, Size::bytes),
            disk: u64::MAX,
        }
    }

    pub(crate) fn check(&self) -> Result<()> {
        if !self.listen.ip().is_loopback() && self.tls.is_none() && !self.allows_plain_http {
            return Err(Failure::new(
                format_args!("listen on {}", self.listen),
                "keys would cross the network in the clear",
            )
            .remedy("pass --tls-cert and --tls-key, or behind a proxy that ends TLS, --allow-plain-http"));
        }
        for policy in self.templates.values().chain([&self.policy]) {
            if !policy.files.write.is_empty() || !policy.network.publish.is_empty() {
                return Err(Failure::new(
                    "serve",
                    "tenants would share the policy's writable paths or published ports",
                )
                .remedy("remove them"));
            }
        }
        for policy in self.templates.values().chain([&self.policy]) {
            policy.files.read.iter().try_for_each(|path| {
                path.0.metadata().map(drop).step(format_args!("show {}", path.0.display()))
            })?;
            policy.image.iter().try_for_each(|name| {
                cofferdam_image::Store::open(&cofferdam_runtime::state_directory("images")?)?
                    .get(name)
                    .map(drop)
            })?;
        }
        // An image is asked for only when a sandbox needs it.
        let policy = Policy { image: Some(String::new()), ..self.policy.clone() };
        cofferdam_runtime::check_tier(&Spec { policy, emulate: self.emulate, ..Spec::default() }).map_err(
            |failure| {
                let others =
                    "\ncofferdam: `serve --isolation gvisor` and `serve --isolation container` need no KVM";
                failure.detail(if self.policy.isolation == Isolation::Microvm { others } else { "" })
            },
        )
    }
}
