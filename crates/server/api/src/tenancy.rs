//! The tenants' terms, from a file or from Kubernetes.

use std::collections::BTreeMap;

use cofferdam_policy::{Age, Entry, Isolation, ParseError, Size, parse_versioned};
use serde::Deserialize;

use crate::usage::Usage;

/// The file of `--tenants`.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tenancy {
    #[serde(rename = "version")]
    _version: u32,
    #[serde(default)]
    default: Terms,
    #[serde(default)]
    tenants: BTreeMap<String, Terms>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Terms {
    allow: Option<Vec<Entry>>,
    sandboxes: Option<u64>,
    memory: Option<Size>,
    disk: Option<Size>,
    #[serde(alias = "requestsPerMinute")]
    requests_per_minute: Option<u32>,
    #[serde(alias = "publicPorts")]
    public_ports: Option<bool>,
    #[serde(alias = "logAge")]
    log_age: Option<Age>,
    #[serde(alias = "logSize")]
    log_size: Option<Size>,
    /// Only a fleet has these two.
    #[serde(skip)]
    pub isolation: Option<Isolation>,
    #[serde(skip)]
    pub is_dedicated: bool,
}

/// One tenant's terms, with the defaults filled in.
#[derive(Clone)]
pub struct Tenant {
    /// In place of the policy's.
    pub allow: Option<Vec<Entry>>,
    pub quota: Usage,
    pub requests_per_minute: u32,
    pub public_ports: bool,
    /// These two are in place of what `cofferdam log keep` has set.
    pub log_age: Option<Age>,
    pub log_size: Option<Size>,
    pub isolation: Option<Isolation>,
    /// It uses only the nodes that are its own.
    pub is_dedicated: bool,
}

impl Tenant {
    /// The terms of one that a fleet does not know.
    pub fn nobody() -> Self {
        Self {
            allow: Some(Vec::new()),
            quota: Usage::default(),
            requests_per_minute: 0,
            public_ports: false,
            log_age: None,
            log_size: None,
            isolation: None,
            is_dedicated: true,
        }
    }
}

impl Terms {
    pub fn or(self, usual: Self) -> Tenant {
        Tenant {
            allow: self.allow.or(usual.allow),
            quota: Usage {
                sandboxes: self.sandboxes.or(usual.sandboxes).unwrap_or(100),
                memory: self.memory.or(usual.memory).map_or(64 << 30, Size::bytes),
                disk: self.disk.or(usual.disk).map_or(1 << 40, Size::bytes),
            },
            requests_per_minute: self.requests_per_minute.or(usual.requests_per_minute).unwrap_or(6000),
            public_ports: self.public_ports.or(usual.public_ports).unwrap_or(false),
            log_age: self.log_age.or(usual.log_age),
            log_size: self.log_size.or(usual.log_size),
            isolation: self.isolation,
            is_dedicated: self.is_dedicated,
        }
    }
}

impl Tenancy {
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tenants.keys().map(String::as_str)
    }

    pub fn parse(bytes: &[u8]) -> Result<Self, ParseError> {
        parse_versioned(bytes, 1)
    }

    pub fn of(&self, name: &str) -> Tenant {
        self.tenants.get(name).cloned().unwrap_or_default().or(self.default.clone())
    }
}
