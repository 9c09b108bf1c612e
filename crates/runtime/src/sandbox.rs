//! A sandbox from its spec to the moment before its command starts, and the order of its ending.

use std::path::Path;

use cofferdam_jail::Layers;
use cofferdam_policy::defaults;
use cofferdam_sys::signal::{self, Signal};
use cofferdam_wire::agent::{Command, Event, Request};
use cofferdam_wire::{Failure, Result, Step};
use cofferdam_workspace::DiskWatch;
use serde_json::{Value, json};

use crate::audit::{Copy, Log, Store};
use crate::backend::{self, Guest};
use crate::egress::Egress;
use crate::outcome::{Journal, Outcome};
use crate::state::State;
use crate::stdio::{self, Relays};
use crate::supervise::{self, Supervisor};
use crate::view::{Guards, View};
use crate::{Spec, environment, hints};

/// A sandbox with every layer in force, whose command has not started. Dropping it destroys it.
pub struct Sandbox {
    spec: Spec,
    view: View,
    guards: Guards,
    state: State,
    store: Store,
    supervisor: Supervisor,
}

impl Sandbox {
    /// Takes over this process's signals and standard streams. After an error, the command has not run.
    pub fn start(spec: Spec) -> Result<Self> {
        // A caller that ignores it would pass that on, and no child could then be waited for.
        signal::reset(Signal::CHILD);
        let backend = backend::choose(&spec)?;
        let id = new_id()?;
        let state = State::locate()?;
        let store = Store::within(&state)?;
        let view = View::resolve(&spec, &state)?;
        let copy =
            spec.log_copy.as_deref().map(|path| Copy::open(path, |place| view.shows(place))).transpose()?;
        let guards = Guards::survey(&spec, &view, &state)?;
        let writable = view.shares.iter().filter(|(path, writable)| **writable && path.is_dir());
        let disks = writable
            .map(|(path, _)| DiskWatch::start(path))
            .collect::<std::io::Result<_>>()
            .step("watch the disk")?;

        let guest = backend.boot(&spec, &view, &guards)?;
        let streams = stdio::plan();
        let command = Command {
            arguments: spec.command.clone(),
            environment: environment::build(&id, &view, &spec.policy.env.set),
            directory: view.directory.clone().into(),
            streams,
        };
        let mut fds = prepare(&guest, command)?.into_iter();
        let listener = fds.next().ok_or("it sent no listener").step("start the agent")?;

        let signals = supervise::watch_signals().step("watch signals")?;
        let relays = Relays::start(&streams, fds).step("connect the standard streams")?;
        let log = Log::start(&store, &id, copy, start_record(&spec, &view, guest.jail.layers()))?;
        let supervisor = Supervisor {
            guest,
            signals,
            relays,
            egress: Egress::Waiting { listener, network: spec.policy.network.clone() },
            disks,
            journal: Journal::new(log, spec.policy.limits),
        };
        Ok(Self { spec, view, guards, state, store, supervisor })
    }

    /// That the default limits are weaker on this host, if they are and that has not been said before.
    pub fn first_notice(&self) -> Option<String> {
        let cause = self.supervisor.guest.jail.layers().fallback.as_ref()?;
        self.state.is_first_notice("rlimits").then(|| {
            format!(
                "no cgroup is available ({cause}), so the default limits are rlimits: {} of memory for each \
                 process, and {} processes. This is said once; docs/limits.md has the remedy.",
                defaults::MEMORY,
                defaults::PIDS
            )
        })
    }

    /// Runs the command to its end, and destroys the sandbox.
    pub fn run(self) -> Outcome {
        let Self { spec, view, guards, store, supervisor, .. } = self;
        let (mut journal, errors) = supervisor.run(|| store.prune());
        let hints = hints::explain(&spec, &view, &guards, journal.ending(), &errors);
        journal.findings(guards.review(), view.workspace.as_deref());
        journal.close(&spec.command, hints)
    }
}

fn new_id() -> Result<String> {
    let mut bytes = [0; 8];
    rustix::rand::getrandom(&mut bytes[..6], rustix::rand::GetRandomFlags::empty())
        .step("make the sandbox's id")?;
    Ok(format!("{:012x}", u64::from_le_bytes(bytes)))
}

/// Gives the agent its command, and returns the descriptors that come with `Ready`.
fn prepare(guest: &Guest, command: Command) -> Result<Vec<std::os::fd::OwnedFd>> {
    let step = "start the agent";
    // If the agent has failed already, its reason is waiting to be read.
    let sent = guest.agent.send(&Request::Start(command));
    match guest.agent.receive_with().step(step)? {
        (Event::Ready, fds) => sent.step(step).map(|()| fds),
        (Event::Failed(cause), _) => {
            Err(Failure::new(step, cofferdam_policy::printable(cause.as_bytes(), 300)))
        }
        _ => Err(Failure::new(step, "it answered out of turn")),
    }
}

fn start_record(spec: &Spec, view: &View, layers: &Layers) -> Value {
    let mut policy = spec.policy.clone();
    policy.limits = policy.limits.or_defaults();
    policy.env.set.iter_mut().for_each(|variable| variable.value = None);
    json!({
        "name": spec.name,
        "command": spec.command.iter().map(|word| word.to_string_lossy()).collect::<Vec<_>>(),
        "workspace": view.workspace.as_deref().map(Path::to_string_lossy),
        "policy": policy,
        "layers": layers,
    })
}
