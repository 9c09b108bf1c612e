//! The interface between the supervisor and a tier.

mod container;

use std::time::Duration;

use cofferdam_jail::Jail;
use cofferdam_policy::Isolation;
use cofferdam_wire::agent::{Event, Request};
use cofferdam_wire::{Channel, Failure, Result};

use crate::Spec;
use crate::view::{Guards, View};

/// How long the agent may take over any one message.
const PATIENCE: Duration = Duration::from_secs(30);

/// A tier: it turns a spec into a jail, and a channel that speaks for the agent inside.
pub(crate) trait Backend {
    fn boot(self: Box<Self>, spec: &Spec, view: &View, guards: &Guards) -> Result<Guest>;
}

/// A sandbox whose agent waits for its command. Dropping it destroys it.
pub(crate) struct Guest {
    pub agent: Channel<Request, Event>,
    pub jail: Jail,
}

/// Picks the tier, which may start its slow work at once. No tier ever stands in for another.
pub(crate) fn choose(spec: &Spec) -> Result<Box<dyn Backend>> {
    match spec.policy.isolation {
        Isolation::Container => Ok(Box::new(container::Container::new(spec)?)),
        tier @ (Isolation::Gvisor | Isolation::Microvm) => Err(Failure::new(
            format_args!("use the {tier} tier"),
            "this version of Cofferdam does not have it",
        )
        .remedy("pass `--isolation container` if the host's kernel is boundary enough")),
    }
}
