//! What the caller of a `run` can add to its supervision.

use std::collections::BTreeMap;

use cofferdam_blueprint::Blueprint;
use cofferdam_jail::Jail;
use cofferdam_policy::Destination;
use cofferdam_state::audit::Store;
use cofferdam_wire::Result;

#[derive(Default)]
pub struct Oversight {
    /// Where the log goes, in place of its owner's store.
    pub logs: Option<Store>,
    /// No other command can see or reach the sandbox.
    pub is_unlisted: bool,
    /// Each new denial goes to standard error at once, in place of the summary.
    pub tells_denials: bool,
    pub observer: Option<Box<dyn Observer>>,
}

/// Watches a sandbox beside its supervisor.
pub trait Observer {
    /// The jail has been built, and init is not yet ready. The supervisor does without any sensor that this takes.
    fn booted(&mut self, jail: &mut Jail) -> Result<()>;

    /// The sandbox is gone. `reached` has the number of connections to each destination.
    fn ended(self: Box<Self>, blueprint: &Blueprint, reached: BTreeMap<Destination, u64>);
}
