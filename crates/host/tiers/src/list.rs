//! The list of tiers.

use cofferdam_blueprint::{Capabilities, Spec};
use cofferdam_policy::Isolation;
use cofferdam_wire::{Failure, Result};

use crate::tier::Tier;
use crate::{container, gvisor, microvm};

type Open = fn(&Spec) -> Result<Box<dyn Tier>>;

fn find(isolation: Isolation) -> (&'static Capabilities, Open) {
    match isolation {
        Isolation::Container => (&container::CAPABILITIES, container::open),
        Isolation::Gvisor => (&gvisor::CAPABILITIES, gvisor::open),
        Isolation::Microvm => (&microvm::CAPABILITIES, microvm::open),
    }
}

pub fn capabilities(isolation: Isolation) -> &'static Capabilities {
    find(isolation).0
}

/// Refuses a tier that this host cannot run.
pub fn check_tier(spec: &Spec) -> Result<()> {
    choose(spec).map(drop)
}

/// Opens the spec's tier, which may start its slow work at once. No tier ever stands in for another.
pub fn choose(spec: &Spec) -> Result<Box<dyn Tier>> {
    let (capabilities, open) = find(spec.policy.isolation);
    if spec.emulate && !capabilities.needs_kvm {
        return Err(
            Failure::new("emulate", "only a microVM can be emulated").remedy("add `--isolation microvm`")
        );
    }
    if spec.policy.nested && !capabilities.can_nest {
        let cause = format!("the {} tier never lets a workload make namespaces", spec.policy.isolation);
        return Err(Failure::new("use --nested", cause).remedy("add `--isolation microvm`"));
    }
    if capabilities.has_own_kernel && !cfg!(target_arch = "x86_64") {
        return Err(Failure::new(format_args!("use the {} tier", spec.policy.isolation), "it needs x86-64")
            .remedy("use `--isolation container`"));
    }
    open(spec)
}
