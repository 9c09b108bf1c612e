//! A sandbox from its spec to the moment before its command starts, and the order of its ending.

use std::path::Path;
use std::time::Instant;

use cofferdam_jail::Layers;
use cofferdam_policy::{Action, UpstreamProxy, defaults};
use cofferdam_sys::signal::{self, Signal};
use cofferdam_wire::agent::{Command, Ending};
use cofferdam_wire::{Result, Step};
use cofferdam_workspace::DiskWatch;
use serde_json::{Value, json};

use crate::audit::{Copy, Log, Store};
use crate::backend;
use crate::blueprint::Blueprint;
use crate::egress::{Egress, Published};
use crate::handshake::{Noticed, prepare};
use crate::journal::{Journal, Outcome};
use crate::learn::Learner;
use crate::state::State;
use crate::stdio::{self, Relays};
use crate::supervise::{self, Supervisor};
use crate::view::Guards;
use crate::watch::{Courier, Rules, Sensors, Sight, effective_rules};
use crate::{Spec, environment, hints, narrowing};

/// A sandbox with every layer in force, whose command has not started. Dropping it destroys it.
pub struct Sandbox {
    supervisor: Supervisor,
    blueprint: Blueprint,
    guards: Guards,
    store: Store,
    learner: Option<Learner>,
    /// What the rules will miss on this host.
    blind_spot: Option<&'static str>,
}

impl Sandbox {
    /// Takes over this process's signals and standard streams. After an error, the command has not run.
    pub fn start(spec: Spec) -> Result<Self> {
        // A caller that ignores it would pass that on, and no child could then be waited for.
        signal::reset(Signal::CHILD);
        let state = State::locate()?;
        if spec.policy.host.require_patched {
            cofferdam_advisory::require_patched(&state.path)?;
        }
        let rules = effective_rules(&spec.policy.watch)?;
        narrowing::check(&spec.policy)?;
        let published = Published::open(&spec.policy.network.publish)?;
        let backend = backend::choose(&spec)?;
        let store = if spec.trial.is_some() { Store::for_trials(&state) } else { Store::within(&state) }?;
        let mut blueprint = Blueprint::resolve(spec, state)?;
        let Blueprint { spec, state, view, .. } = &blueprint;
        let copy =
            spec.log_copy.as_deref().map(|path| Copy::open(path, |place| view.shows(place))).transpose()?;
        let guards = Guards::survey(spec, view, state)?;

        let mut guest = backend.boot(&blueprint, &guards)?;
        let (feed, proxy) = (blueprint.audit_feed.take(), std::mem::take(&mut blueprint.proxy));
        let shown = guest.jail.sensors.calls.take_if(|_| blueprint.spec.is_learning);
        let learner = shown.map(|listener| Learner::start(listener, guest.jail.layers())).transpose()?;
        let Blueprint { id, spec, view, decoys, .. } = &blueprint;
        let (layers, is_guest) = (guest.jail.layers().clone(), guest.behind.is_some());
        let sight = Sight {
            syscalls: is_guest || layers.reports_calls && !spec.is_learning,
            decoys: is_guest && !decoys.is_empty() || layers.leases_decoys,
            file_denials: feed.is_some(),
        };
        let blind_spot = sight.check(&rules, spec.policy.watch.decoys)?.filter(|_| !spec.is_learning);
        let open_journal = || -> Result<Journal> {
            let log = Log::start(&store, id, copy, start_record(&blueprint, &layers, sight))?;
            let courier = Courier::new(id, spec.name.clone(), spec.policy.watch.webhook.clone());
            Ok(Journal::new(log, spec.policy.effective_limits(), Rules::new(rules), courier))
        };
        let live = view
            .shares
            .iter()
            .filter(|(path, writable)| **writable && path.is_dir() && guest.copy_back.is_none());
        let disks = live
            .map(|(path, _)| DiskWatch::start(path))
            .collect::<std::io::Result<_>>()
            .step("watch the disk")?;
        let streams = stdio::plan();
        let command = Command {
            arguments: spec.command.clone(),
            environment: environment::build(&blueprint),
            directory: view.directory.clone().into(),
            streams,
            filter: narrowing::filter(&spec.policy)?,
            programs: narrowing::programs(&spec.policy, view)?,
        };
        let mut noticed = Noticed::default();
        let mut fds = match prepare(&guest, command, &mut noticed).map_err(|failure| guest.explain(failure)) {
            Ok(fds) => fds.into_iter(),
            Err(failure) => {
                // A hostile image can attack the guest's kernel and the VMM before any command runs.
                let escape = guest.end().map(|who| guest.escape(who));
                if escape.is_none() && noticed.malformed.is_none() {
                    return Err(failure);
                }
                let tainted = escape.as_ref().map(|escape| escape.taint(&blueprint));
                let mut journal = open_journal()?;
                noticed.malformed.iter().for_each(|cause| journal.malformed(cause));
                escape.iter().for_each(|escape| journal.escape(escape.who));
                journal.close_unstarted(&failure);
                let lines = tainted.into_iter().chain(escape.map(|escape| escape.keep_evidence(id, &store)));
                return Err(
                    lines.fold(failure, |failure, line| failure.detail(&format!("\ncofferdam: {line}")))
                );
            }
        };
        let listener = fds.next().ok_or("it sent no listener").step("start the agent")?;

        let signals = supervise::watch_signals().step("watch signals")?;
        let relays = Relays::start(&streams, fds).step("connect the standard streams")?;
        let sensors = Sensors::take_from(&mut guest.jail, decoys, feed)?;
        let mut journal = open_journal()?;
        journal.reached = spec.is_learning.then(Default::default);
        noticed.hits.into_iter().for_each(|hit| journal.hit(hit));
        let supervisor = Supervisor {
            guest,
            signals,
            relays,
            egress: Some(Egress::new(listener, proxy, published)),
            deadline: None,
            disks,
            journal,
            sensors,
            decoys: decoys.clone(),
            guest_waits: false,
            proxy_escaped: false,
        };
        Ok(Self { supervisor, blueprint, guards, store, learner, blind_spot })
    }

    /// What the caller should know about this host, and has not been told before.
    pub fn notices(&self) -> Vec<String> {
        let state = &self.blueprint.state;
        let blind_spot = self.blind_spot.filter(|cause| state.is_first_notice(&cause.replace(' ', "-")));
        let blind_spot =
            blind_spot.map(|cause| format!("{cause}, so they raise no alert. This is said once."));
        [self.weaker_limits(), blind_spot].into_iter().flatten().collect()
    }

    fn weaker_limits(&self) -> Option<String> {
        // A microVM enforces its limits itself.
        let guest = &self.supervisor.guest;
        let cause = guest.jail.layers().fallback.as_ref().filter(|_| guest.copy_back.is_none())?;
        self.blueprint.state.is_first_notice("rlimits").then(|| {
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
        let Self { mut supervisor, blueprint, mut guards, store, learner, .. } = self;
        let Blueprint { id, spec, view, .. } = &blueprint;
        let copy_back = supervisor.guest.copy_back.take();
        supervisor.deadline = copy_back.as_ref().map(|copy_back| Instant::now() + copy_back.timeout);
        let (mut journal, relays, escape) = supervisor.run(|| store.prune());
        let tainted = escape.as_ref().map(|escape| escape.taint(&blueprint));
        if let Some(escape) = &escape {
            journal.escape(escape.who);
            escape.keep_evidence(id, &store);
        }
        if journal.verdict() == Action::Kill {
            journal.warn(if copy_back.is_none() && view.shares.values().any(|writable| *writable) {
                "an alert stopped the sandbox; what it had written to shared paths is still there, so review them"
            } else {
                "an alert stopped the sandbox, and its changes were discarded"
            });
        } else if let Some(copy_back) = copy_back {
            match journal.ending().map(|_| copy_back.apply(&blueprint, &guards)) {
                Some(Ok((report, kept))) => journal.held_back(report, &kept, view.workspace.as_deref()),
                Some(Err(failure)) => journal.fail(failure),
                None => journal
                    .warn("the guest ended before it sent its changes, so the host's files are as they were"),
            }
        }
        journal.findings(guards.review(), view.workspace.as_deref());
        let errors = supervise::deliver(relays).map_err(|failure| journal.fail(failure)).unwrap_or_default();
        let mut hints = hints::explain(spec, view, &guards, journal.ending(), &errors);
        hints.extend(narrowing::hint(&spec.policy).filter(|_| journal.ending() != Some(Ending::Exited(0))));
        let lessons = learner
            .zip(journal.reached.take())
            .and_then(|(learner, reached)| learner.finish(reached, &blueprint));
        let mut outcome = journal.close(&spec.command, hints);
        outcome.lessons = lessons;
        outcome
            .errors
            .extend(tainted.into_iter().chain(escape.map(|escape| escape.keep_evidence(id, &store))));
        outcome
    }
}

/// At most once a day, that the host is unpatched or tainted.
pub fn host_warning() -> Option<String> {
    cofferdam_advisory::daily_warning(&State::locate().ok()?.path)
}

fn start_record(Blueprint { spec, image, view, .. }: &Blueprint, layers: &Layers, sight: Sight) -> Value {
    let mut policy = spec.policy.clone();
    policy.limits = policy.effective_limits();
    policy.env.set.iter_mut().for_each(|variable| variable.value = None);
    if let Some(UpstreamProxy::At { credentials, .. }) = &mut policy.network.upstream_proxy {
        *credentials = None;
    }
    let webhook = policy.watch.webhook.take().map(|webhook| webhook.host().clone());
    json!({
        "name": spec.name,
        "command": spec.command.iter().map(|word| word.to_string_lossy()).collect::<Vec<_>>(),
        "workspace": view.workspace.as_deref().map(Path::to_string_lossy),
        "image": image.as_ref().map(|image| &image.digest),
        "emulated": spec.emulate.then_some(true),
        "policy": policy,
        "layers": layers,
        "sees": sight,
        "webhook": webhook,
    })
}
