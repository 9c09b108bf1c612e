//! A sandbox from its spec to the moment before its first command.

mod claiming;
mod ending;
mod handshake;
mod oversight;
mod start_record;

use std::os::fd::OwnedFd;

use cofferdam_blueprint::{Blueprint, Guards, Origin, Spec, environment, narrowing};
use cofferdam_jail::{Debugging, Enforcement};
use cofferdam_policy::{Action, AlertRule, defaults};
use cofferdam_state::State;
use cofferdam_state::audit::{Copy, Log, Store};
use cofferdam_state::logins::LoginFile;
use cofferdam_state::registry::{Claim, remove_unused};
use cofferdam_sys::signal::{self, Signal};
use cofferdam_tiers::{BootError, BootResult, Guest, Tier};
use cofferdam_wire::init::{Command, Pipe, Request, Streams};
use cofferdam_wire::{Failure, Result, Step, random_hex};
use cofferdam_workspace::DiskWatch;

pub(crate) use self::claiming::{RestoreSource, describe, new_layer};
use self::handshake::Ready;
pub(crate) use self::handshake::await_ready;
pub use self::oversight::{Observer, Oversight};
pub(crate) use self::start_record::shown_policy;
use crate::egress::{Egress, Logins, Published};
use crate::journal::Journal;
use crate::supervise::{self, Progress, Supervisor};
use crate::watch::{AuditFeed, Coverage, Notifier, Rules, Sensors, effective_rules, escape};

/// All of a launched sandbox that its supervisor does not hold.
pub(crate) struct Launch {
    pub blueprint: Blueprint,
    pub guards: Guards,
    pub store: Store,
    /// The sandbox's folder, if it needs one from the start: it is long-lived, or holds changes for review.
    pub claim: Option<Claim>,
    /// The command, or what the commands of a long-lived sandbox start from.
    pub command: Command,
    pub rules: Vec<AlertRule>,
    pub observer: Option<Box<dyn Observer>>,
    /// For each sandbox that was killed here before the host had its changes: what could not be applied, and where that is kept.
    recovered: Vec<Result<(cofferdam_gate::replay::Report, std::path::PathBuf)>>,
    /// What the rules will miss on this host.
    blind_spot: Option<&'static str>,
}

impl Launch {
    /// Takes over this process's signals. After an error, no command has run. Returns the command's streams too.
    pub fn start(
        spec: Spec,
        (streams, pipes): (Streams, Vec<Pipe>),
        source: Option<RestoreSource>,
        oversight: Oversight,
    ) -> Result<(Self, Supervisor, Vec<OwnedFd>)> {
        // A caller that ignores it would pass that on, and no child could then be waited for.
        signal::reset(Signal::CHILD);
        refuse_nesting()?;
        let state = State::locate()?;
        if spec.policy.host.require_patched {
            cofferdam_advisory::require_patched(&state.path)?;
        }
        let published = Published::open(&spec.policy.network.publish)?;
        let tier = cofferdam_tiers::choose(&spec)?;
        let (mut launch, feed) = Self::resolve(spec, state, streams, source.as_ref(), oversight)?;
        launch.recovered = cofferdam_tiers::left_for(&launch.blueprint)
            .into_iter()
            .map(|left| launch.recover(left))
            .collect();
        let proceed = || {
            let pending = cofferdam_tiers::replay_pending(&launch.blueprint, &launch.guards)?;
            launch.recovered.extend(pending.map(Ok));
            if launch.guards.needs_layers(&launch.blueprint) {
                launch.guards.add_layers(&launch.blueprint)?;
            }
            let copy = launch.open_log_copy()?;
            if launch.blueprint.spec.is_long_lived() || launch.blueprint.view.reviews {
                launch.claim = Some(claiming::claim(&mut launch.blueprint, source)?);
            }
            match launch.boot(tier, pipes) {
                Ok((guest, ready)) => launch.supervise(guest, ready, published, feed, copy),
                Err(error) => Err(launch.record_failure(error, copy)),
            }
        };
        let (supervisor, streams) = { proceed }().map_err(|failure| launch.with_recoveries(failure))?;
        Ok((launch, supervisor, streams))
    }

    /// No later launch would say where that work is.
    fn with_recoveries(&self, failure: Failure) -> Failure {
        self.recovered.iter().fold(failure, |failure, recovered| match recovered {
            Ok((report, _)) if !report.kept_any => failure,
            Ok((_, kept)) => failure.detail(&format!(
                "\ncofferdam: a killed sandbox's files that could not be applied are in {}",
                cofferdam_state::quoted(kept)
            )),
            Err(other) => failure.detail(&format!("\ncofferdam: {other}")),
        })
    }

    /// Works out what the sandbox is to have, and changes nothing but the state directory.
    fn resolve(
        spec: Spec,
        state: State,
        streams: Streams,
        source: Option<&RestoreSource>,
        Oversight { logs, observer, .. }: Oversight,
    ) -> Result<(Self, Option<AuditFeed>)> {
        let tier = cofferdam_tiers::capabilities(spec.policy.isolation);
        let (rules, filter) = (effective_rules(&spec.policy.watch)?, narrowing::filter(&spec.policy, tier)?);
        let store = match logs {
            Some(store) => store,
            None => Store::within(&state, spec.tenant.as_deref())?,
        };
        let id = match source.and_then(|source| source.claim.as_ref()) {
            Some(own) => own.record.id.clone(),
            None => random_hex(6)?,
        };
        let marks = source.map(|source| source.record.marks.clone()).unwrap_or_default();
        let spec = Spec { image_digest: source.and_then(|source| source.record.image.clone()), ..spec };
        let mut blueprint = Blueprint::resolve(id, tier, spec, state, marks)?;
        let feed = if tier.has_landlock { AuditFeed::open() } else { None };
        blueprint.audits_files = feed.is_some();
        if let Some(rule) = rules.iter().find(|rule| rule.action == Action::Rollback) {
            blueprint.check_snapshots().step(format_args!("roll back on the alert `{}`", rule.name))?;
        }
        let (Blueprint { spec, view, .. }, guards) = (&blueprint, Guards::survey(&blueprint, true)?);
        let command = Command {
            arguments: spec.command.clone(),
            environment: environment::build(&blueprint),
            directory: view.directory.clone().into(),
            streams,
            filter,
            programs: narrowing::programs(&spec.policy, view)?,
        };
        Ok((
            Self {
                blueprint,
                guards,
                store,
                claim: None,
                command,
                rules,
                observer,
                recovered: Vec::new(),
                blind_spot: None,
            },
            feed,
        ))
    }

    fn open_log_copy(&self) -> Result<Option<Copy>> {
        let Blueprint { spec, view, .. } = &self.blueprint;
        spec.log_copy.as_deref().map(|path| Copy::open(path, |place| view.shows(place))).transpose()
    }

    /// Starts the guest, and waits until its init is ready.
    fn boot(&mut self, tier: Box<dyn Tier>, pipes: Vec<Pipe>) -> BootResult<(Guest, Ready)> {
        let mut guest = tier.boot(&self.blueprint, &self.guards)?;
        self.guards.brief(&mut guest.jail);
        if let Some(observer) = &mut self.observer {
            observer.booted(&mut guest.jail)?;
        }
        let last = match Request::Start(self.command.clone()) {
            _ if self.blueprint.spec.is_long_lived() => vec![Request::Stay],
            start if pipes.is_empty() => vec![start],
            start => vec![Request::Pipes(pipes), start],
        };
        let ready = await_ready(&guest, &first_requests(&self.blueprint, last))?;
        claiming::forget_saved_changes(&self.blueprint)?;
        Ok((guest, ready))
    }

    /// Starts to watch the guest, and opens its log.
    fn supervise(
        &mut self,
        mut guest: Guest,
        ready: Ready,
        published: Published,
        feed: Option<AuditFeed>,
        copy: Option<Copy>,
    ) -> Result<(Supervisor, Vec<OwnedFd>)> {
        let coverage = coverage(&guest, &self.blueprint);
        let blind_spot = coverage.check(&self.rules, self.blueprint.spec.policy.watch.decoys)?;
        // An observer may have taken a sensor, which says nothing of the host.
        self.blind_spot = blind_spot.filter(|_| self.observer.is_none());
        let mut disks = watch_disks(&self.blueprint, &guest)?;
        for held in self.guards.gated() {
            disks.push(
                DiskWatch::start(&held.store)
                    .step("watch the disk")?
                    .leaving_out(cofferdam_tree::journal::DIRECTORY),
            );
        }
        let signals = supervise::watch_signals().step("watch signals")?;
        let sensors = Sensors::take_from(&mut guest.jail, &self.blueprint.decoys, feed)?;
        let mut journal = self.open_journal(Some((&guest, coverage)), copy)?;
        if let Some(claim) = &mut self.claim {
            claim.record.log = Some(journal.log_path().into());
            if let Some(old_layer) = claim.adopt_layer(self.blueprint.layer.as_deref())? {
                remove_unused(&old_layer);
            }
        }
        for recovered in self.recovered.drain(..) {
            let Ok((report, kept)) = recovered.map_err(|failure| journal.warn(failure.to_string())) else {
                continue;
            };
            journal.warn("the changes of a sandbox that was killed here have now reached the host");
            journal.held_back(
                cofferdam_gate::replay::Report { has_failures: false, ..report },
                &kept,
                self.blueprint.view.workspace.as_deref(),
            );
        }
        journal.reached = self.observer.is_some().then(Default::default);
        for hit in ready.hits {
            journal.hit(hit);
        }
        let files = self.blueprint.spec.policy.network.logins.iter();
        let logins =
            Logins::new(files.map(|login| LoginFile::new(login, self.blueprint.home.as_ref())).collect());
        let supervisor = Supervisor {
            guest,
            signals,
            egress: Some(Egress::new(
                ready.listener,
                std::mem::take(&mut self.blueprint.proxy),
                published,
                logins,
            )),
            disks,
            journal,
            sensors,
            coverage,
            decoys: self.blueprint.decoys.clone(),
            escape: None,
            progress: Progress::default(),
        };
        Ok((supervisor, ready.streams))
    }

    fn open_journal(&self, walls: Option<(&Guest, Coverage)>, copy: Option<Copy>) -> Result<Journal> {
        let Blueprint { id, spec, layer, .. } = &self.blueprint;
        let max_bytes = spec.policy.limits.log.unwrap_or(defaults::LOG).bytes();
        let first = start_record::build(&self.blueprint, walls);
        let mut log = Log::start(&self.store, id, copy, max_bytes, &first)?;
        if layer.is_some() {
            log.keep_reserve();
        }
        let rules = Rules::new(self.rules.clone());
        let notifier = Notifier::new(id, spec.name.clone(), spec.policy.watch.webhook.clone());
        Ok(Journal::new(log, spec.policy.effective_limits(), rules, notifier))
    }

    /// A launch that failed has a log only if the guest attacked it.
    fn record_failure(&self, error: BootError, copy: Option<Copy>) -> Failure {
        let (failure, escape, malformed) = error.into_parts();
        if escape.is_none() && malformed.is_none() {
            return failure;
        }
        let mut lines: Vec<_> = escape.iter().map(|escape| escape::taint(escape, &self.blueprint)).collect();
        match self.open_journal(None, copy) {
            Ok(mut journal) => {
                if let Some(cause) = &malformed {
                    journal.malformed(cause);
                }
                if let Some(escape) = &escape {
                    journal.escape(escape.who);
                }
                journal.close_unstarted(&failure);
            }
            Err(unlogged) => lines.push(unlogged.to_string()),
        }
        lines.extend(escape.map(|escape| self.keep_evidence(&escape)));
        lines.iter().fold(failure, |failure, line| failure.detail(&format!("\ncofferdam: {line}")))
    }

    /// Upkeep of the state directory, which should not delay a start. A server does its own.
    pub fn do_chores(&self, journal: &mut Journal) {
        if self.blueprint.spec.is_served {
            return;
        }
        if self.blueprint.spec.tenant.is_none()
            && let Err(failure) = self.store.prune_if_due()
        {
            journal.tell(failure.to_string());
        }
        cofferdam_state::registry::sweep_if_due(&self.blueprint.state);
        cofferdam_state::held::sweep(&self.blueprint.state);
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
            .filter(|_| !self.blueprint.tier.copies_shares && state.is_first_notice("no-cgroup"));
        let weaker_limits = fallback.map(|cause| {
            format!(
                "no cgroup is available ({cause}), so memory is counted on a timer, and a sandbox can pass its \
                 limit in between. This is said once; docs/limits.md has the remedy."
            )
        });
        let late = (self.guards.has_layers() && state.is_first_notice("no-gate")).then(|| {
            "something else listens to seccomp here, so changes reach the workspace only when a sandbox ends. This is said once.".into()
        });
        let Blueprint { spec, view, .. } = &self.blueprint;
        let is_for_work = !spec.policy.profiles.is_empty() || !spec.policy.network.ssh.is_empty();
        let unsigned = (is_for_work && cofferdam_blueprint::signs_commits(view)).then(|| {
            "your git signs commits, but a sandbox has no key; sign its commits outside, with `git rebase --force-rebase --gpg-sign BASE`".into()
        });
        [weaker_limits, blind_spot, late, unsigned].into_iter().flatten().collect()
    }
}

/// An init that comes from a snapshot's memory has had them all.
pub(crate) fn first_requests(Blueprint { spec, origin, .. }: &Blueprint, last: Vec<Request>) -> Vec<Request> {
    let ssh = (!spec.policy.network.ssh.is_empty()).then_some(Request::ListenForSsh);
    ssh.into_iter().chain(last).filter(|_| origin.memory().is_none()).collect()
}

/// Inside a sandbox some step of a launch would fail, and its usual remedy would be wrong.
fn refuse_nesting() -> Result<()> {
    if std::env::var_os("COFFERDAM_SANDBOX").is_some() && rustix::thread::no_new_privs().unwrap_or(false) {
        let cause = "this is inside a Cofferdam sandbox already, which refuses new namespaces";
        return Err(Failure::new("start a sandbox", cause)
            .remedy("run the command directly, or start this sandbox with `--isolation microvm --nested`"));
    }
    Ok(())
}

pub(crate) fn coverage(guest: &Guest, blueprint: &Blueprint) -> Coverage {
    let (layers, is_guest) = (guest.jail.layers(), guest.virtualizer.is_some());
    Coverage {
        is_nested: blueprint.spec.policy.nested,
        syscalls: is_guest
            && blueprint.debugging() != Debugging::ExceptCalls
            && !blueprint.spec.policy.nested
            || guest.jail.sensors.calls.is_some(),
        debugging: blueprint.debugging(),
        pids: if blueprint.tier.has_own_kernel {
            blueprint.tier.copies_shares
        } else {
            layers.pids != Enforcement::Rlimit
        },
        decoys: is_guest && !blueprint.decoys.is_empty() || layers.leases_decoys,
        file_denials: blueprint.audits_files,
    }
}

/// The host's paths that the sandbox writes to.
pub(crate) fn watch_disks(
    Blueprint { view, layer, origin, tier, home, spec, .. }: &Blueprint,
    guest: &Guest,
) -> Result<Vec<DiskWatch>> {
    // A microVM enforces the limit itself, and its layer is a disk of a fixed size. This is for one that has been taken over.
    let limit = spec.policy.limits.disk.unwrap_or(defaults::DISK).bytes();
    let (slack, layer) = if tier.copies_shares { (limit, &None) } else { (0, layer) };
    let spill =
        guest.spill.iter().map(|spill| DiskWatch::start(&spill.path).map(DiskWatch::counting_all_later));
    let shares = view.shares.iter().filter(|(_, writable)| **writable).map(|(path, _)| path);
    // What a snapshot or an earlier start has put in the layer counts too.
    let layer = layer.iter().map(|path| {
        DiskWatch::start(path).map(|watch| match origin {
            Origin::Fresh => watch,
            // A sandbox that was killed for this limit could otherwise never start again.
            Origin::KeptLayer if !spec.is_served => watch.counting_all().sparing(limit),
            _ => watch.counting_all(),
        })
    });
    shares
        .map(|path| DiskWatch::start(path))
        .chain(layer)
        .chain(home.iter().map(|home| DiskWatch::start(&home.path).map(DiskWatch::counting_all_later)))
        .chain(spill)
        .map(|watch| watch.map(|watch| watch.allowing(slack)))
        .collect::<std::io::Result<_>>()
        .step("watch the disk")
}
