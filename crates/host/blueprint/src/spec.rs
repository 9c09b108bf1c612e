//! What the caller asks for.

use std::ffi::OsString;
use std::path::PathBuf;

use cofferdam_jail::JailPlan;
use cofferdam_policy::Policy;
use cofferdam_state::registry::Record;
use serde::{Deserialize, Serialize};

/// One sandbox. All its paths, those in the policy too, are absolute.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Spec {
    pub policy: Policy,
    /// The files that the policy came from, which the sandbox must not change.
    pub policy_files: Vec<PathBuf>,
    /// `None` is the current directory, unless that would share too much.
    pub workspace: Option<PathBuf>,
    /// A long-lived sandbox has none.
    pub command: Vec<OsString>,
    /// The command is the image's own.
    #[serde(default)]
    pub is_entry_point: bool,
    /// The image that an earlier self had, whose name may since have gone to another.
    #[serde(default)]
    pub image_digest: Option<String>,
    pub name: Option<String>,
    /// A microVM runs without KVM.
    pub emulate: bool,
    /// A microVM boots, and does not start from the cached snapshot of a boot.
    pub is_cold: bool,
    /// Only the microVMs of one tenant share that snapshot.
    pub tenant: Option<String>,
    /// It has Cofferdam's own binary, and an account `user`, for a service to run in it.
    pub is_served: bool,
    /// Where to write a copy of the audit log.
    pub log_copy: Option<PathBuf>,
    /// Egress is open to every public host, whatever the policy allows.
    pub allows_public_hosts: bool,
    /// The jail's listener is shown the calls that are allowed, in place of those that are refused.
    pub shows_calls: bool,
    /// Layers to leave out, for the tests of the self-test. A release build has no such field.
    #[cfg(debug_assertions)]
    pub without: Vec<String>,
}

impl Spec {
    /// The spec of a long-lived sandbox like the recorded one.
    pub fn from_record(record: &Record) -> Self {
        Self {
            policy: record.policy.clone(),
            policy_files: record.policy_files.iter().map(Into::into).collect(),
            workspace: record.workspace.clone().map(Into::into),
            name: record.name.clone(),
            emulate: record.emulate,
            is_cold: record.is_cold,
            tenant: record.tenant.clone(),
            is_served: record.is_served,
            ..Self::default()
        }
    }

    pub fn is_long_lived(&self) -> bool {
        self.command.is_empty()
    }

    #[cfg(debug_assertions)]
    pub fn is_weakened(&self) -> bool {
        !self.without.is_empty()
    }

    #[cfg(not(debug_assertions))]
    pub fn is_weakened(&self) -> bool {
        false
    }

    /// Takes out of the workload's or the VMM's plan the layers that the sandbox is to go without.
    #[cfg(debug_assertions)]
    pub fn weaken(&self, plan: &mut JailPlan) {
        plan.without.clone_from(&self.without);
        plan.reports_calls &= plan.has("watch");
        if !plan.has("network-namespace") {
            plan.network = cofferdam_jail::Network::Host;
        }
        // Polling needs a /proc that has only the jail's processes.
        let can_poll = plan.has("pid-namespace");
        if let Some(limit) = plan.resources.memory_bytes.as_mut().filter(|_| !can_poll) {
            limit.enforce = cofferdam_jail::Enforce::CgroupOrRlimit;
        }
        if !plan.has("limits") {
            plan.resources = cofferdam_jail::Resources {
                scratch_bytes: 1 << 30,
                file_bytes: 1 << 30,
                reserved_bytes: 1 << 30,
                ..Default::default()
            };
        }
    }

    #[cfg(not(debug_assertions))]
    pub fn weaken(&self, _: &mut JailPlan) {}
}
