//! A sandbox that lives for one command.

use std::time::Instant;

use cofferdam_blueprint::{Spec, narrowing};
use cofferdam_policy::defaults;
use cofferdam_state::{State, name_full_disk};
use cofferdam_wire::init::{Ending, Request};
use cofferdam_wire::{Result, Step};

use crate::journal::Outcome;
use crate::launch::Launch;
use crate::stdio::Relays;
use crate::supervise::{Foreground, Supervisor};
use crate::{hints, stdio, supervise};

/// A sandbox with every layer in force, whose command has not started. Dropping it destroys it.
pub struct Sandbox {
    supervisor: Supervisor,
    relays: Relays,
    launch: Launch,
}

impl Sandbox {
    /// Takes over this process's signals and standard streams. After an error, the command has not run.
    pub fn start(spec: Spec) -> Result<Self> {
        let (streams, mode) = (stdio::plan(), spec.policy.terminal);
        let (launch, supervisor, fds) = Launch::start(spec, streams, None).map_err(name_full_disk)?;
        match Relays::start(&streams, mode, fds.into_iter()).step("connect the standard streams") {
            Ok(relays) => Ok(Self { supervisor, relays, launch }),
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
        let Self { mut supervisor, mut relays, mut launch } = self;
        // A microVM's boot may be slow, and is not the command's time.
        let start = if supervisor.guest.copy_back.is_some() {
            Instant::now()
        } else {
            supervisor.guest.jail.started()
        };
        let timeout = launch.blueprint.spec.policy.limits.timeout.unwrap_or(defaults::TIMEOUT);
        supervisor.wake_at = Some(start + timeout.duration());
        supervisor.tell(&Request::Go);
        launch.do_chores(&mut supervisor.journal);
        let attended =
            Foreground { supervisor: &mut supervisor, relays: &mut relays, is_in_grace: false }.attend();
        let (mut journal, escape) = launch.conclude(supervisor, attended);

        journal.interrupt_typed = relays.terminal.as_ref().is_some_and(|terminal| terminal.interrupt_typed());
        let (errors, _) =
            supervise::deliver(relays).map_err(|failure| journal.fail(failure)).unwrap_or_default();
        let (spec, view) = (&launch.blueprint.spec, &launch.blueprint.view);
        let mut hints = hints::explain(spec, view, &launch.guards, journal.ending(), &errors);
        hints.extend(narrowing::hint(&spec.policy).filter(|_| journal.ending() != Some(Ending::Exited(0))));
        let learnt = launch.learner.take().zip(journal.reached.take());
        let lessons = learnt.and_then(|(learner, reached)| learner.finish(reached, &launch.blueprint));
        let mut outcome = journal.close(&spec.command, hints);
        outcome.lessons = lessons;
        outcome.errors.extend(escape.map(|escape| launch.keep_evidence(&escape)));
        launch.claim.into_iter().for_each(|claim| claim.close(outcome.reason));
        outcome
    }
}

/// At most once a day, that the host is unpatched or tainted.
pub fn host_warning() -> Option<String> {
    cofferdam_advisory::daily_warning(&State::locate().ok()?.path)
}
