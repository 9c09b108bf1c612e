//! What the operator decides.

use std::collections::BTreeMap;

use cofferdam_api::{Tenancy, Usage};
use cofferdam_blueprint::Spec;
use cofferdam_frontend::ListenSettings;
use cofferdam_policy::{Policy, Size};
use cofferdam_wire::{Failure, Result, Step};

use crate::maintenance::Maintenance;
use crate::member::Membership;

/// Reads the tenants file, at the start and at each reload.
pub type TenancySource = Box<dyn Fn() -> Result<Tenancy> + Send + Sync>;

pub struct Settings {
    pub door: ListenSettings,
    pub allows_unpatched_host: bool,
    pub emulate: bool,
    /// The ceiling for the template `base`, and for each image that has no policy of its own.
    pub policy: Policy,
    /// By name, the templates that have.
    pub templates: BTreeMap<String, Policy>,
    pub tenancy: TenancySource,
    /// Of all tenants together.
    pub max_sandboxes: Option<u64>,
    pub max_memory: Option<Size>,
    pub upkeep: Maintenance,
    pub fleet: Option<Membership>,
}

impl Settings {
    pub(crate) fn capacity(&self) -> Usage {
        // Placement needs a bound, and the host needs some memory of its own.
        let machine = rustix::system::sysinfo();
        let usual =
            self.fleet.as_ref().map_or(u64::MAX, |_| machine.totalram * u64::from(machine.mem_unit) / 8 * 7);
        Usage {
            sandboxes: self.max_sandboxes.unwrap_or(u64::MAX),
            memory: self.max_memory.map_or(usual, Size::bytes),
            disk: u64::MAX,
        }
    }

    pub fn check(&self) -> Result<()> {
        // A node that is given no certificate makes its own.
        if self.fleet.is_none() {
            self.door.check()?;
        }
        self.upkeep.check()?;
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
                cofferdam_image::Store::open(&cofferdam_state::state_directory("images")?)?
                    .get(name)
                    .map(drop)
            })?;
        }
        // An image is asked for only when a sandbox needs it.
        let policy = Policy { image: Some(String::new()), ..self.policy.clone() };
        cofferdam_tiers::check_tier(&Spec { policy, emulate: self.emulate, ..Spec::default() }).map_err(
            |failure| {
                let others =
                    "\ncofferdam: `serve --isolation gvisor` and `serve --isolation container` need no KVM";
                failure.detail(if cofferdam_tiers::capabilities(self.policy.isolation).needs_kvm {
                    others
                } else {
                    ""
                })
            },
        )
    }
}
