//! A sandbox from its spec to the moment before its first command, and the order of its ending.

use std::os::fd::OwnedFd;
use std::path::Path;

use cofferdam_policy::{Action, Policy, UpstreamProxy, defaults};
use cofferdam_sys::signal::{self, Signal};
use cofferdam_wire::init::{Command, Request, Streams};
use cofferdam_wire::{Failure, Result, Step};
use cofferdam_workspace::DiskWatch;
use serde_json::{Value, json};

use crate::audit::{Copy, Log, Store};
use crate::backend::{self, CopyBack, Guest, Mishap};
use crate::blueprint::{Blueprint, Origin};
use crate::egress::{Egress, Published};
use crate::handshake::shake;
use crate::journal::Journal;
use crate::learn::Learner;
use crate::registry::{Claim, Record, remove_unused};
use crate::state::State;
use crate::supervise::{self, Progress, Supervisor};
use crate::view::Guards;
use crate::watch::escape::Escape;
use crate::watch::{Courier, Rules, Sensors, Sight, effective_rules};
use crate::{Spec, environment, narrowing, random_hex, reviewing};

/// What a sandbox takes over from an earlier self, or from the one that it is forked from.
pub(crate) struct Heritage {
    pub record: Record,
    pub origin: Origin,
    /// Its own folder, if it has had one.
    pub claim: Option<Claim>,
}

/// All of a launched sandbox that its supervisor does not hold.
pub(crate) struct Launch {
    pub blueprint: Blueprint,
    pub guards: Guards,
    pub store: Store,
    /// Where it is long-lived, or holds changes for review.
    pub claim: Option<Claim>,
    /// The command, or what the commands of a long-lived sandbox start from.
    pub command: Command,
    pub learner: Option<Learner>,
    pub sight: Sight,
    /// What the rules will miss on this host.
    blind_spot: Option<&'static str>,
}

impl Launch {
    /// Takes over this process's signals. After an error, no command has run. Returns the command's streams too.
    pub fn start(
        spec: Spec,
        streams: Streams,
        heritage: Option<Heritage>,
    ) -> Result<(Self, Supervisor, Vec<OwnedFd>)> {
        // A caller that ignores it would pass that on, and no child could then be waited for.
        signal::reset(Signal::CHILD);
        let state = State::locate()?;
        if spec.policy.host.require_patched {
            cofferdam_advisory::require_patched(&state.path)?;
        }
        let rules = effective_rules(&spec.policy.watch)?;
        let filter = narrowing::filter(&spec.policy)?;
        let published = Published::open(&spec.policy.network.publish)?;
        let backend = backend::choose(&spec)?;
        let store = if spec.trial.is_some() {
            Store::for_trials(&state)
        } else {
            Store::within(&state, spec.tenant.as_deref())
        }?;
        let own = heritage.as_ref().and_then(|heritage| heritage.claim.as_ref());
        let id = own.map_or_else(|| random_hex(6), |claim| Ok(claim.record.id.clone()))?;
        let marks = heritage.as_ref().map(|heritage| heritage.record.marks.clone()).unwrap_or_default();
        let mut blueprint = Blueprint::resolve(id, spec, state, marks)?;
        if let Some(rule) = rules.iter().find(|rule| rule.action == Action::Rollback) {
            let refusal = blueprint.check_snapshots().err();
            refusal.map_or(Ok(()), |cause| {
                Err(Failure::new(format_args!("roll back on the alert `{}`", rule.name), cause))
            })?;
        }
        let Blueprint { spec, state, view, .. } = &blueprint;
        let copy =
            spec.log_copy.as_deref().map(|path| Copy::open(path, |place| view.shows(place))).transpose()?;
        let guards = Guards::survey(spec, view, state)?;
        let command = Command {
            arguments: spec.command.clone(),
            environment: environment::build(&blueprint),
            directory: view.directory.clone().into(),
            streams,
            filter,
            programs: narrowing::programs(&spec.policy, view)?,
        };
        let mut claim = (spec.is_long_lived() || view.reviews)
            .then(|| Claim::for_launch(&mut blueprint, heritage))
            .transpose()?;

        let open_journal = |blueprint: &Blueprint, walls: Option<(&Guest, Sight)>| -> Result<Journal> {
            let Blueprint { id, spec, .. } = blueprint;
            let max_bytes = spec.policy.limits.log.unwrap_or(defaults::LOG).bytes();
            let mut log = Log::start(&store, id, copy, max_bytes, start_record(blueprint, walls))?;
            if blueprint.layer.is_some() {
                log.keep_reserve();
            }
            let courier = Courier::new(id, spec.name.clone(), spec.policy.watch.webhook.clone());
            Ok(Journal::new(log, spec.policy.effective_limits(), Rules::new(rules.clone()), courier))
        };
        let first =
            if blueprint.spec.is_long_lived() { Request::Stay } else { Request::Start(command.clone()) };
        let booted = backend.boot(&blueprint, &guards).and_then(|mut guest| {
            let shown = guest.jail.sensors.calls.take_if(|_| blueprint.spec.is_learning);
            let learner = shown.map(|listener| Learner::start(listener, guest.jail.layers())).transpose()?;
            let ready = shake(&guest, blueprint.origin.memory().is_none().then_some(&first))?;
            Ok((guest, learner, ready))
        });
        let (mut guest, learner, ready) = match booted {
            Ok(booted) => booted,
            Err(mishap) => {
                return Err(put_on_record(mishap, &blueprint, &store, || open_journal(&blueprint, None)));
            }
        };
        let sight = sight(&guest, &blueprint);
        let blind_spot =
            sight.check(&rules, blueprint.spec.policy.watch.decoys)?.filter(|_| !blueprint.spec.is_learning);
        let disks = watch_disks(&blueprint, &guest)?;
        let signals = supervise::watch_signals().step("watch signals")?;
        let sensors = Sensors::take_from(&mut guest.jail, &blueprint.decoys, blueprint.audit_feed.take())?;
        let mut journal = open_journal(&blueprint, Some((&guest, sight)))?;
        let old_layer = claim.as_mut().map(|claim| claim.adopt_layer(&blueprint)).transpose()?;
        old_layer.flatten().iter().for_each(|layer| remove_unused(layer));
        journal.reached = blueprint.spec.is_learning.then(Default::default);
        ready.hits.into_iter().for_each(|hit| journal.hit(hit));
        let supervisor = Supervisor {
            guest,
            signals,
            egress: Some(Egress::new(ready.listener, std::mem::take(&mut blueprint.proxy), published)),
            disks,
            journal,
            sensors,
            decoys: blueprint.decoys.clone(),
            escape: None,
            progress: Progress::default(),
            wake_at: None,
        };
        Ok((
            Self { blueprint, guards, store, claim, command, learner, sight, blind_spot },
            supervisor,
            ready.streams,
        ))
    }

    /// Upkeep of the state directory, which should not delay a start. A server prunes its tenants' logs itself.
    pub fn do_chores(&self, journal: &mut Journal) {
        if self.blueprint.spec.tenant.is_none()
            && let Err(failure) = self.store.prune_if_due()
        {
            journal.tell(failure.to_string());
        }
        crate::registry::sweep(&self.blueprint.state);
    }

    /// What the caller should know about this host, and has not been told before.
    pub fn notices(&self, guest: &Guest) -> Vec<String> {
        let state = &self.blueprint.state;
        let blind_spot = self.blind_spot.filter(|cause| state.is_first_notice(&cause.replace(' ', "-")));
        let blind_spot =
            blind_spot.map(|cause| format!("{cause}, so they raise no alert. This is said once."));
        // A microVM enforces its limits itself.
        let fallback = guest
            .jail
            .layers()
            .fallback
            .as_ref()
            .filter(|_| guest.copy_back.is_none() && state.is_first_notice("rlimits"));
        let weaker_limits = fallback.map(|cause| {
            format!(
                "no cgroup is available ({cause}), so the default limits are rlimits: {} of memory for each \
                 process, and {} processes. This is said once; docs/limits.md has the remedy.",
                defaults::MEMORY,
                defaults::PIDS
            )
        });
        [weaker_limits, blind_spot].into_iter().flatten().collect()
    }

    /// Destroys the sandbox and settles what it wrote. After an escape, call [`Self::keep_evidence`] once the log
    /// is closed.
    pub fn conclude(
        &mut self,
        mut supervisor: Supervisor,
        attended: Result<()>,
    ) -> (Journal, Option<Escape>) {
        let copy_back = supervisor.guest.copy_back.take();
        let (mut journal, escape) = supervisor.end(attended);
        if let Some(escape) = &escape {
            journal.warn(escape.taint(&self.blueprint));
            journal.escape(escape.who);
            self.keep_evidence(escape);
        }
        let is_discarded = journal.verdict() == Action::Kill;
        if is_discarded {
            journal.warn(if copy_back.is_none() && self.blueprint.view.has_writable_share() {
                "an alert stopped the sandbox; what it had written to shared paths is still there, so review them"
            } else {
                "an alert stopped the sandbox, and its changes were discarded"
            });
        } else if let Some(copy_back) = copy_back {
            self.copy_back(copy_back, &mut journal);
        }
        if let Some(claim) = &mut self.claim {
            reviewing::settle(claim, is_discarded).into_iter().for_each(|line| journal.warn(line));
        }
        journal.findings(self.guards.review(), self.blueprint.view.workspace.as_deref());
        (journal, escape)
    }

    fn copy_back(&self, copy_back: CopyBack, journal: &mut Journal) {
        let view = &self.blueprint.view;
        match journal.ending().map(|_| copy_back.deliver(&self.blueprint, &self.guards)) {
            Some(Ok((report, kept))) => journal.held_back(report, &kept, view.workspace.as_deref()),
            Some(Err(failure)) => journal.fail(crate::name_full_disk(failure)),
            None if view.reviews && !view.has_writable_share() => {}
            None => journal
                .warn("the guest ended before it sent its changes, so the host's files are as they were"),
        }
    }

    /// Returns a line for the caller.
    pub fn keep_evidence(&self, escape: &Escape) -> String {
        escape.keep_evidence(&self.blueprint.id, &self.store)
    }
}

pub(crate) fn sight(guest: &Guest, blueprint: &Blueprint) -> Sight {
    let (layers, is_guest) = (guest.jail.layers(), guest.behind.is_some());
    Sight {
        syscalls: is_guest || layers.reports_calls && !blueprint.spec.is_learning,
        decoys: is_guest && !blueprint.decoys.is_empty() || layers.leases_decoys,
        file_denials: blueprint.audits_files,
    }
}

/// The host's directories that the sandbox writes to. A microVM writes only to its disk, whose size is fixed.
pub(crate) fn watch_disks(
    Blueprint { view, layer, origin, .. }: &Blueprint,
    guest: &Guest,
) -> Result<Vec<DiskWatch>> {
    let shares =
        view.shares.iter().filter(|(path, writable)| **writable && path.is_dir()).map(|(path, _)| path);
    // What a snapshot has put in the layer counts too.
    let layer = layer.iter().map(|path| {
        DiskWatch::start(path)
            .map(|watch| if origin.snapshot().is_some() { watch.counting_all() } else { watch })
    });
    shares
        .map(|path| DiskWatch::start(path))
        .chain(layer)
        .take_while(|_| guest.copy_back.is_none())
        .collect::<std::io::Result<_>>()
        .step("watch the disk")
}

/// A launch that failed has a log only if the guest attacked it.
fn put_on_record(
    mishap: Mishap,
    blueprint: &Blueprint,
    store: &Store,
    open_journal: impl FnOnce() -> Result<Journal>,
) -> Failure {
    let (failure, escape, malformed) = mishap.into_parts();
    if escape.is_none() && malformed.is_none() {
        return failure;
    }
    let tainted = escape.as_ref().map(|escape| escape.taint(blueprint));
    let unlogged = open_journal().map(|mut journal| {
        malformed.iter().for_each(|cause| journal.malformed(cause));
        escape.iter().for_each(|escape| journal.escape(escape.who));
        journal.close_unstarted(&failure);
    });
    let evidence = escape.map(|escape| escape.keep_evidence(&blueprint.id, store));
    let lines = tainted.into_iter().chain(unlogged.err().map(|failure| failure.to_string())).chain(evidence);
    lines.fold(failure, |failure, line| failure.detail(&format!("\ncofferdam: {line}")))
}

/// With its limits filled in, and without what may be secret.
pub(crate) fn shown_policy(policy: &Policy) -> Policy {
    let mut policy = Policy { limits: policy.effective_limits(), ..policy.clone() };
    policy.env.set.iter_mut().for_each(|variable| variable.value = None);
    if let Some(UpstreamProxy::At { credentials, .. }) = &mut policy.network.upstream_proxy {
        *credentials = None;
    }
    policy.watch.webhook = None;
    policy
}

fn start_record(
    Blueprint { spec, image, view, origin, .. }: &Blueprint,
    walls: Option<(&Guest, Sight)>,
) -> Value {
    let (guest, sight) = walls.unzip();
    let (policy, webhook) =
        (shown_policy(&spec.policy), spec.policy.watch.webhook.as_ref().map(|webhook| webhook.host()));
    json!({
        "name": spec.name,
        "command": spec.command.iter().map(|word| word.to_string_lossy()).collect::<Vec<_>>(),
        "workspace": view.workspace.as_deref().map(Path::to_string_lossy),
        "image": image.as_ref().map(|image| &image.digest),
        "emulated": spec.emulate.then_some(true),
        "snapshot": origin.snapshot().map(|snapshot| &snapshot.title),
        "policy": policy,
        "warm": guest.and_then(|guest| guest.is_warm.then_some(true)),
        "layers": guest.map(|guest| guest.jail.layers()),
        "sees": sight,
        "webhook": webhook,
    })
}
