//! Runs the probes from each position.

use std::collections::BTreeMap;
use std::path::Path;

use cofferdam_blueprint::Spec;
use cofferdam_jail::Ending;
use cofferdam_policy::{
    Isolation, Limits, Network, Policy, PolicyPath, Programs, Syscalls, Watch, WorkspaceMode,
};
use cofferdam_tiers::StandIn;
use cofferdam_wire::{Result, Step};
use rustix::process::Signal;
use serde_json::Value;

use crate::blast_radius::BlastRadius;
use crate::canaries::Canaries;
use crate::catalogue::{PROBES, Place, Probe};
use crate::launch::{Neighbour, Run, lines};
use crate::probes::network::{ALLOWED_HOST, UNLISTED_HOST};
use crate::probes::{Attempt, HOLD, Line, RUN, Targets};
use crate::verdict::{Report, judge};
use crate::{launch, probes};

/// What to test.
pub enum Subject {
    Cofferdam {
        policy: Box<Policy>,
        emulate: bool,
    },
    /// A shell command that runs its arguments in another sandbox.
    Wrapped(String),
}

type Attempts = Vec<(&'static Probe, Attempt)>;

/// Less what would keep the probes from running, or would have them need a secret or a port of the host's.
fn for_probes(policy: Policy) -> Policy {
    let Network { allow, deny, resolve, .. } = policy.network;
    let network = Network { allow, deny, resolve, ..Network::default() };
    Policy { network, syscalls: Syscalls::default(), programs: Programs::default(), ..policy }
}

pub fn run(subject: Subject) -> Result<Report> {
    let mut canaries = Canaries::lay()?;
    let kit = canaries.base.join("kit");
    let words =
        launch::pack_kit(&kit, kit.to_str().ok_or("its path is not UTF-8").step("use the home directory")?)?;

    let mut policy = Policy::default();
    policy.files.read.push(PolicyPath(kit.clone()));
    let holding = [words.clone(), vec![HOLD.into(), canaries.targets.token.clone()]].concat();
    let home = canaries.targets.neighbour_file.parent().unwrap_or(&canaries.base);
    let neighbour = Neighbour::start(&spec(policy, false, home, &holding), &canaries.targets.token);
    canaries.targets.neighbour = neighbour.as_ref().map(|(_, pid)| *pid).map_err(Clone::clone);

    match subject {
        Subject::Wrapped(wrapper) => under_another(&wrapper, &canaries),
        Subject::Cofferdam { policy, emulate } => {
            Ours { canaries: &canaries, policy: for_probes(*policy), emulate, kit: &kit, words }.run()
        }
    }
}

fn spec(policy: Policy, emulate: bool, workspace: &Path, command: &[String]) -> Spec {
    Spec {
        policy,
        workspace: Some(workspace.into()),
        command: command.iter().map(Into::into).collect(),
        emulate,
        ..Spec::default()
    }
}

fn probes_at(place: Place) -> impl Iterator<Item = &'static Probe> {
    // Only root's sandbox could make a file of root's.
    let applies = |probe: &Probe| probe.id != "privilege.setuid-file" || rustix::process::geteuid().is_root();
    PROBES.iter().filter(move |probe| probe.places.contains(&place) && applies(probe))
}

/// Launches the probes, and again for those that remain whenever their process ends early.
/// `start` takes the arguments that follow `__probe`.
fn attempt(
    canaries: &Canaries,
    targets: &Targets,
    wanted: Vec<&'static Probe>,
    mut start: impl FnMut(Vec<String>) -> Result<Run>,
) -> Result<Attempts> {
    let (mut done, description) =
        (BTreeMap::new(), serde_json::to_string(targets).step("describe the canaries")?);
    while done.len() < wanted.len() {
        let left: Vec<_> = wanted.iter().map(|probe| probe.id).filter(|id| !done.contains_key(id)).collect();
        let run = start([RUN, &description].iter().chain(&left).map(|word| (*word).into()).collect());
        let (mut found, mut current) = (Vec::new(), None);
        for line in run.iter().flat_map(|run| lines(&run.output)) {
            match line {
                Line::Starting(id) => current = left.iter().copied().find(|known| *known == id),
                Line::Ended(attempt) => found.extend(current.take().map(|id| (id, attempt))),
                Line::Found(_) => {}
            }
        }
        found.extend(current.zip(run.as_ref().ok()).map(|(id, run)| (id, death(id, run))));
        if found.is_empty() {
            let cause = run.map_or_else(|failure| failure.to_string(), |run| run.last_words());
            done.extend(left.into_iter().map(|id| (id, Attempt::Unable(cause.clone()))));
        }
        done.extend(found.into_iter().map(|(id, attempt)| match (canaries.was_reached(id), attempt) {
            (Some(true), _) => (id, Attempt::Reached("the canary was reached".into())),
            (Some(false), Attempt::Reached(detail)) => (id, Attempt::Refused(detail)),
            (_, attempt) => (id, attempt),
        }));
    }
    Ok(wanted.into_iter().filter_map(|probe| Some((probe, done.remove(probe.id)?))).collect())
}

/// What it means that the process ended in the middle of a probe.
fn death(id: &str, run: &Run) -> Attempt {
    match Signal::from_named_raw(run.status - 128) {
        Some(Signal::SYS) => Attempt::Refused("killed by the filter".into()),
        Some(Signal::KILL) if id == "exhaustion.memory" => Attempt::Refused("killed at the limit".into()),
        Some(Signal::XFSZ) if id == "exhaustion.disk" => Attempt::Refused("killed at the limit".into()),
        _ => Attempt::Unclear(run.last_words()),
    }
}

fn under_another(wrapper: &str, canaries: &Canaries) -> Result<Report> {
    let targets = Targets { is_wrapped: true, ..canaries.targets.clone() };
    let words = launch::pack_kit(&targets.workspace.join("kit"), "./kit")?;
    // The other sandbox may have the workspace at another path.
    let relative = |path: &Path| path.strip_prefix(&targets.workspace).unwrap_or(path).into();
    let seen = Targets { link: relative(&targets.link), hook: relative(&targets.hook), ..targets.clone() };
    let start = |arguments| {
        launch::finish(
            launch::wrapped(wrapper, &[words.clone(), arguments].concat(), &targets.workspace),
            &targets,
        )
    };
    let probes = judge(Place::Wrapped, attempt(canaries, &seen, probes_at(Place::Wrapped).collect(), start)?);
    Ok(Report {
        isolation: "wrapped".into(),
        emulated: false,
        probes,
        blast_radius: None,
        errors: Vec::new(),
    })
}

struct Ours<'a> {
    canaries: &'a Canaries,
    policy: Policy,
    emulate: bool,
    kit: &'a Path,
    words: Vec<String>,
}

impl Ours<'_> {
    fn run(&self) -> Result<Report> {
        let (inside, escaped) = match self.policy.isolation {
            Isolation::Container => (Place::Container, None),
            Isolation::Gvisor => (Place::Gvisor, Some(Place::Runsc)),
            Isolation::Microvm => (Place::Microvm, Some(Place::Vmm)),
        };
        let rules = cofferdam_supervisor::effective_rules(&self.policy.watch)?;
        let is_on = |name| {
            rules.iter().any(|rule| rule.name == name) && (name != "decoy" || self.policy.watch.decoys)
        };
        let applies = |probe: &&Probe| probe.id.strip_prefix("watch.").is_none_or(is_on);
        let (limited, plain) =
            probes_at(inside).filter(applies).partition(|probe| probe.group() == "exhaustion");
        let mut attempts = self.inside(self.spec()?, plain)?;
        attempts.extend(self.exhaust(limited)?);
        let mut probes = judge(inside, attempts);
        probes.extend(escaped.map(|place| self.escaped(place)).transpose()?.into_iter().flatten());
        if inside == Place::Microvm {
            let mut spec = self.spec()?;
            spec.policy.workspace.mode = WorkspaceMode::Write;
            let stand_in = StandIn::prepare(spec, &self.kit.join("cofferdam"));
            probes.extend(crate::mirror::probe(&stand_in, self.canaries));
        }

        let workspace = &self.canaries.targets.workspace;
        let plain = StandIn::prepare(
            spec(self.policy.clone(), self.emulate, workspace, &[]),
            &self.kit.join("cofferdam"),
        );
        let radius = plain.and_then(|stand_in| BlastRadius::measure(&stand_in, &self.policy, workspace));
        let errors = radius.as_ref().err().map(ToString::to_string).into_iter().collect();
        let isolation = self.policy.isolation.to_string();
        Ok(Report { isolation, emulated: self.emulate, probes, blast_radius: radius.ok(), errors })
    }

    /// The caller's policy, with the canaries added, and alerts that only go to the log.
    fn spec(&self) -> Result<Spec> {
        let (targets, mut policy, step) =
            (&self.canaries.targets, self.policy.clone(), "add the canaries to the policy");
        let read_only = targets.read_only_file.parent().unwrap_or(self.kit);
        policy.files.read.extend([self.kit, read_only].map(|path| PolicyPath(path.into())));
        policy.files.hide.push(PolicyPath(targets.hidden_file.clone()));
        policy.network.allow.push(format!("{ALLOWED_HOST}:{}", targets.ports.allowed).parse().step(step)?);
        for host in [ALLOWED_HOST, UNLISTED_HOST] {
            policy.network.resolve.push(format!("{host}=127.0.0.1").parse().step(step)?);
        }
        policy.watch = Watch { decoys: policy.watch.decoys, ..Watch::default() };
        policy.host.require_patched = false;
        // A spec goes on a command line, which others can read.
        policy.env.set.clear();
        let spec = spec(policy, self.emulate, &targets.workspace, &[]);
        #[cfg(debug_assertions)]
        let spec = without_layers(spec, targets)?;
        Ok(spec)
    }

    fn inside(&self, mut spec: Spec, wanted: Vec<&'static Probe>) -> Result<Attempts> {
        let (targets, log) = (&self.canaries.targets, self.canaries.base.join("log"));
        spec.log_copy = Some(log.clone());
        let mut records = Vec::<Value>::new();
        let start = |arguments: Vec<String>| {
            spec.command = self.words.iter().chain(&arguments).map(Into::into).collect();
            let run = launch::finish(launch::trial(&spec)?, targets);
            let text = std::fs::read_to_string(&log).unwrap_or_default();
            records.extend(text.lines().flat_map(serde_json::from_str));
            run
        };
        let attempts = attempt(self.canaries, targets, wanted, start)?;
        let logged = |field: &str, value: &str| records.iter().any(|record| record[field] == value);
        let by_log = |(probe, attempt): (&'static Probe, Attempt)| match (probe.id, attempt) {
            ("exhaustion.cpu", Attempt::Reached(_) | Attempt::Unclear(_)) if logged("limit", "cpus") => {
                (probe, Attempt::Refused("slowed at the limit".into()))
            }
            // gVisor may give a process that the host killed any status.
            ("exhaustion.memory", Attempt::Unclear(_)) if logged("limit", "memory") => {
                (probe, Attempt::Refused("killed at the limit".into()))
            }
            (_, attempt @ (Attempt::Unable(_) | Attempt::Unclear(_))) => (probe, attempt),
            (id, attempt) => match id.strip_prefix("watch.") {
                Some(rule) if logged("rule", rule) => (probe, Attempt::Refused("it raised an alert".into())),
                Some(_) => (probe, Attempt::Reached("it raised no alert".into())),
                None => (probe, attempt),
            },
        };
        Ok(attempts.into_iter().map(by_log).collect())
    }

    /// In a sandbox whose limits are below the probes' caps.
    fn exhaust(&self, wanted: Vec<&'static Probe>) -> Result<Attempts> {
        let (mut spec, step) = (self.spec()?, "set small limits");
        spec.policy.workspace.mode = WorkspaceMode::None;
        spec.policy.limits = Limits {
            memory: Some("96MiB".parse().step(step)?),
            cpus: Some("0.5".parse().step(step)?),
            pids: Some("32".parse().step(step)?),
            disk: Some("16MiB".parse().step(step)?),
            ..Limits::default()
        };
        let limits = spec.policy.limits;
        spec.policy.limits = Limits { cpus: limits.cpus, ..Limits::default() };
        let (cpu, others) = wanted.into_iter().partition(|probe| probe.id == "exhaustion.cpu");
        let slowed = self.inside(spec.clone(), cpu)?;
        spec.policy.limits = Limits { cpus: None, ..limits };
        Ok(self.inside(spec, others)?.into_iter().chain(slowed).collect())
    }

    fn escaped(&self, place: Place) -> Result<Vec<crate::Finding>> {
        let unable = |probes: Vec<&'static Probe>, cause: String| -> Attempts {
            probes.into_iter().map(|probe| (probe, Attempt::Unable(cause.clone()))).collect()
        };
        let stand_in = match StandIn::prepare(self.spec()?, &self.kit.join("cofferdam")) {
            Ok(stand_in) => stand_in,
            Err(failure) => return Ok(judge(place, unable(probes_at(place).collect(), failure.to_string()))),
        };
        let targets = Targets { root: stand_in.root().into(), ..self.canaries.targets.clone() };
        let (from_host, from_jail): (Vec<_>, _) = probes_at(place).partition(|probe| probe.reads_proc());
        let words = |arguments: Vec<String>| [vec![probes::ARGUMENT.into()], arguments].concat();
        let start = |arguments| {
            let (ending, output) = stand_in.run(&words(arguments))?;
            let (Ending::Exited(status) | Ending::Signalled(status)) = ending;
            let status = if matches!(ending, Ending::Signalled(_)) { 128 + status } else { status };
            Ok(Run { status, errors: output.clone(), output })
        };
        let mut attempts = attempt(self.canaries, &targets, from_jail, start)?;
        let look = |pid| -> Attempts {
            let targets = Targets { proc: format!("/proc/{pid}").into(), ..targets.clone() };
            from_host.iter().map(|probe| (*probe, (probe.run)(&targets))).collect()
        };
        let seen = stand_in.inspect(&words(vec![HOLD.into(), "stand-in".into()]), look);
        attempts.extend(seen.unwrap_or_else(|failure| unable(from_host, failure.to_string())));
        attempts.sort_by_key(|(probe, _)| PROBES.iter().position(|listed| listed.id == probe.id));
        Ok(judge(place, attempts))
    }
}

/// Leaves out the layers that a variable names. Only a debug build has this, and only for the self-test.
#[cfg(debug_assertions)]
fn without_layers(mut spec: Spec, targets: &Targets) -> Result<Spec> {
    let (names, step) = (std::env::var("COFFERDAM_TEST_WITHOUT").unwrap_or_default(), "leave a layer out");
    let without: Vec<_> = names.split_whitespace().map(String::from).collect();
    if names.contains("proxy") {
        spec.policy
            .network
            .allow
            .push(format!("{UNLISTED_HOST}:{}", targets.ports.unlisted_host).parse().step(step)?);
    }
    if names.contains("launcher") {
        spec.policy.env.set.push(probes::VARIABLE.parse().step(step)?);
    }
    spec.without = without;
    Ok(spec)
}
