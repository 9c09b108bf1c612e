//! `cofferdam run`: the caller's own process is the warden, and the sandbox ends with its one command.

use std::time::{Instant, SystemTime};

use cofferdam_blueprint::{Spec, narrowing};
use cofferdam_policy::{OnDeny, defaults};
use cofferdam_state::name_full_disk;
use cofferdam_state::registry::Claim;
use cofferdam_stdio::{NamedPipes, Relays};
use cofferdam_wire::init::{Ending, Request};
use cofferdam_wire::{Result, Step};

use super::Warden;
use super::foreground::Foreground;
use crate::egress::Egress;
use crate::hints;
use crate::journal::Outcome;
use crate::launch::{Launch, Oversight, describe};
use crate::supervise::{self, Supervisor};
use crate::watch::Coverage;

/// A sandbox with every layer in force, whose command has not started. Dropping it destroys it.
pub struct Sandbox {
    // Unboxed, copies of these would stay in the frames of every caller.
    supervisor: Box<Supervisor>,
    relays: Relays,
    launch: Box<Launch>,
    claim: Box<Claim>,
    is_reachable: bool,
    tells_denials: bool,
}

/// The folder of a sandbox that can never start again, so its record holds no value of the caller's.
fn passing_claim(launch: &Launch) -> Result<Claim> {
    let mut record = describe(&launch.blueprint)?;
    (record.marks, record.policy.env, record.policy.watch.webhook, record.policy.network.secret_from) =
        Default::default();
    if let Some(cofferdam_policy::UpstreamProxy::At { credentials, .. }) =
        &mut record.policy.network.upstream_proxy
    {
        credentials.take();
    }
    Ok(Claim::unlisted(&launch.blueprint.state, record))
}

impl Sandbox {
    /// Takes over this process's signals and standard streams. After an error, the command has not run.
    pub fn start(spec: Spec, oversight: Oversight) -> Result<Self> {
        let (streams, mode, is_reachable) =
            (cofferdam_stdio::plan(), spec.policy.terminal, !oversight.is_unlisted);
        let (pipes, tells_denials) =
            (NamedPipes::find(&spec.command).step("pass in the command's pipes")?, oversight.tells_denials);
        let (mut launch, supervisor, fds) =
            Launch::start(spec, (streams, pipes.plan()), None, oversight).map_err(name_full_disk)?;
        let screen = supervisor.journal.notifier.notes.screen();
        let connect = || {
            let claim = launch.claim.take().map_or_else(|| passing_claim(&launch), Ok)?;
            Ok((
                claim,
                Relays::start(&streams, pipes, mode, screen, fds.into_iter())
                    .step("connect the standard streams")?,
            ))
        };
        match { connect }() {
            Ok((claim, relays)) => {
                let (supervisor, launch, claim) = (supervisor.into(), launch.into(), claim.into());
                Ok(Self { supervisor, relays, launch, claim, is_reachable, tells_denials })
            }
            Err(failure) => {
                supervisor.journal.close_unstarted(&failure);
                Err(failure)
            }
        }
    }

    /// What the caller should know about this host, and has not been told before.
    pub fn notices(&self) -> Vec<String> {
        self.launch.notices(&self.supervisor.guest)
    }

    /// Runs the command to its end, and destroys the sandbox.
    pub fn run(self) -> Outcome {
        let Self { supervisor, relays, mut launch, mut claim, is_reachable, tells_denials } = self;
        let (spec, tier) = (&launch.blueprint.spec, launch.blueprint.tier);
        // A microVM's boot may be slow, and is not the command's time.
        let start = if tier.copies_shares { Instant::now() } else { supervisor.guest.jail.started() };
        let timeout = spec.policy.limits.timeout.unwrap_or(defaults::TIMEOUT).duration();
        claim.record.expires = SystemTime::now() + timeout.saturating_sub(start.elapsed());
        let is_expected =
            spec.name.is_some() || spec.policy.network.on_deny == OnDeny::Ask || claim.is_listed();

        let mut warden = Warden::new(*supervisor, &launch, *claim);
        warden.awaits_listing = is_reachable;
        warden.foreground = Some(Foreground { relays, deadline: start + timeout, tells_denials });
        // Any other is listed at its first tick, so that a brief command pays nothing for that.
        if is_expected {
            warden.list_run();
        }
        warden.supervisor.tell(&Request::Go);
        // A command that is given a secret will connect, so its proxy starts while it loads.
        let egress = warden.supervisor.egress.as_mut().filter(|_| !spec.policy.network.secrets.is_empty());
        let prepared = egress.map_or(Ok(()), Egress::prepare);
        launch.do_chores(&mut warden.supervisor.journal);
        let attended = prepared.and_then(|()| warden.attend(&mut launch));
        warden.conclude(*launch, attended).0
    }
}

impl Warden {
    /// Lets other commands reach a `run`. One that cannot be listed, as on a full disk, still runs.
    pub(super) fn list_run(&mut self) {
        if std::mem::take(&mut self.awaits_listing) {
            let _ = self.claim.list().and_then(|()| self.clients.listen(&self.claim.folder));
        }
    }
}

/// Delivers the rest of the command's output, and returns hints about its failure.
pub(super) fn close(
    foreground: Foreground,
    launch: &Launch,
    journal: &mut crate::journal::Journal,
    coverage: Coverage,
) -> Vec<String> {
    let relays = foreground.relays;
    journal.interrupt_typed = relays.terminal.as_ref().is_some_and(|terminal| terminal.interrupt_typed());
    let (errors, _) = supervise::deliver(relays).map_err(|failure| journal.fail(failure)).unwrap_or_default();
    let (spec, view) = (&launch.blueprint.spec, &launch.blueprint.view);
    let mut hints = hints::explain(spec, view, &launch.guards, journal.ending(), &errors);
    if journal.ending() != Some(Ending::Exited(0)) {
        hints.extend(narrowing::hint(&spec.policy));
        journal.infer_from(&String::from_utf8_lossy(&errors), coverage);
    }
    hints
}
