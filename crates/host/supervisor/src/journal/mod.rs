//! What happened in a sandbox: recorded as it happens, and summed up at the end.

mod alerts;
mod denials;
mod egress;
mod limits;
mod outcome;

use std::collections::{BTreeMap, VecDeque};
use std::path::Path;
use std::time::SystemTime;

use cofferdam_blueprint::{Change, Finding};
use cofferdam_events::Event as LogEvent;
use cofferdam_gate::replay::{Refusal, Report};
use cofferdam_policy::{Action, Destination, Limits, defaults};
use cofferdam_state::audit::{Log, Shortage};
use cofferdam_state::quoted;
use cofferdam_wire::Failure;
use cofferdam_wire::init::Ending;
pub(crate) use limits::Hit;
pub use outcome::{Outcome, status};
pub(crate) use outcome::{interrupt_caller, not_started, status_of};

use self::denials::Denials;
use crate::watch::{Notifier, Rules};

/// The most lines of one sort in a summary. The log has the rest.
const MAX_LINES: usize = 10;

/// Of alerts, and again of other events.
const MAX_RECENT: usize = 40;

const MAX_HELD_NAMES: usize = 10;

fn shortened(path: &Path, workspace: Option<&Path>) -> String {
    let short =
        workspace.and_then(|top| path.strip_prefix(top).ok()).filter(|short| short.file_name().is_some());
    quoted(short.unwrap_or(path))
}

/// The first few different lines of one sort, each with how often it came.
#[derive(Default)]
struct Lines {
    shown: Vec<(String, u64)>,
    others: u64,
}

impl Lines {
    fn add(&mut self, line: String) {
        match self.shown.iter().position(|(shown, _)| *shown == line) {
            Some(index) => self.shown[index].1 += 1,
            None if self.shown.len() < MAX_LINES => self.shown.push((line, 1)),
            None => self.others += 1,
        }
    }

    fn into_summary(self, what: &str) -> impl Iterator<Item = String> {
        let rest =
            (self.others > 0).then(|| format!("and {} more {what}; see `cofferdam log show`", self.others));
        let counted = |(line, count): (String, u64)| match count {
            1 => line,
            _ => line.replacen(": ", &format!(" ({count} times): "), 1),
        };
        self.shown.into_iter().map(counted).chain(rest)
    }
}

pub(crate) struct Journal {
    log: Log,
    limits: Limits,
    hits: Vec<Hit>,
    denials: Denials,
    protected: Lines,
    /// The protected paths at which this sandbox's changes are held.
    held: Vec<std::path::PathBuf>,
    command: Option<Ending>,
    /// Lines that are printed even without the summary.
    warnings: Vec<String>,
    failure: Option<Failure>,
    pub interrupt_typed: bool,
    /// Its owner has stopped the sandbox.
    pub is_stopped: bool,
    /// While learning, how often each destination was connected to.
    pub reached: Option<BTreeMap<Destination, u64>>,
    /// The destinations for which a connection has begun to wait for an answer.
    pub asked: Vec<Destination>,
    /// For each destination that is allowed once, how many of those connections are yet to end.
    pub let_through: BTreeMap<Destination, u32>,
    /// The last events, for `cofferdam watch`.
    pub recent: VecDeque<(SystemTime, LogEvent)>,
    rules: Rules,
    pub notifier: Notifier,
    /// The strongest action that alerts have called for. A kill is never taken back.
    verdict: Action,
    /// For a long-lived sandbox, its name, and the alerts and limits that no `exec` has yet told of.
    news: Option<(String, Lines)>,
}

impl Journal {
    pub fn new(log: Log, limits: Limits, rules: Rules, notifier: Notifier) -> Self {
        Self {
            log,
            limits,
            hits: Vec::new(),
            denials: Denials::new(),
            protected: Lines::default(),
            held: Vec::new(),
            command: None,
            warnings: Vec::new(),
            failure: None,
            interrupt_typed: false,
            is_stopped: false,
            reached: None,
            asked: Vec::new(),
            let_through: BTreeMap::new(),
            recent: VecDeque::new(),
            rules,
            notifier,
            verdict: Action::Log,
            news: None,
        }
    }

    pub fn keep_news(&mut self, sandbox: &str) {
        self.news = Some((sandbox.into(), Lines::default()));
    }

    /// What has been refused since the last call.
    pub fn take_news(&mut self) -> Vec<String> {
        // Under `run`, all of it belongs to the summary at the end.
        if self.news.is_none() {
            return Vec::new();
        }
        let mut lines = self.take_alerts();
        let stop = self.egress_stop().filter(|stop| !lines.contains(stop));
        lines.extend(self.denials.take_summary().chain(stop));
        lines
    }

    pub fn take_alerts(&mut self) -> Vec<String> {
        self.news
            .as_mut()
            .map(|(_, lines)| std::mem::take(lines))
            .unwrap_or_default()
            .into_summary("alerts")
            .collect()
    }

    /// The sandbox has been replaced by an earlier self, which has hit no limit and raised no alert.
    pub fn start_afresh(&mut self) {
        self.hits.clear();
        self.settle(Action::Log);
    }

    pub fn disk_limit(&self) -> u64 {
        self.limits.disk.unwrap_or(defaults::DISK).bytes()
    }

    pub fn ending(&self) -> Option<Ending> {
        self.command
    }

    /// The first failure is the cause, and ends the sandbox. A log that cannot be written is one.
    pub fn fail(&mut self, failure: Failure) {
        self.failure.get_or_insert(failure);
    }

    pub fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    pub fn record(&mut self, event: LogEvent) {
        if let Err(failure) = self.log.record(&event) {
            self.fail(failure);
        }
        if ["alert", "egress.allow", "egress.request", "egress.deny", "egress.fail", "egress.answer"]
            .contains(&event.kind())
        {
            let is_alike =
                |(_, other): &(SystemTime, LogEvent)| (other.kind() == "alert") == (event.kind() == "alert");
            if self.recent.iter().filter(|other| is_alike(other)).count() >= MAX_RECENT {
                self.recent.iter().position(is_alike).map(|oldest| self.recent.remove(oldest));
            }
            self.recent.push_back((SystemTime::now(), event));
        }
    }

    /// For a command of the owner's, which must not be carried out after an error. No room is no harm to the sandbox.
    pub fn record_order(&mut self, event: LogEvent) -> Result<(), Failure> {
        self.log.make_room(&event)?;
        self.record(event);
        self.failure.clone().map_or(Ok(()), Err)
    }

    pub fn log_path(&self) -> &Path {
        self.log.path()
    }

    pub fn log_shortage(&self) -> Option<Shortage> {
        self.log.shortage()
    }

    pub fn needs_ticks(&self) -> bool {
        self.rules.holds_any() || self.log.needs_ticks()
    }

    pub fn tick(&mut self) {
        self.raise_due();
        if let Err(failure) = self.log.tick() {
            self.fail(failure);
        }
    }

    /// A line for the next command of a long-lived sandbox, and otherwise for the end.
    pub fn tell(&mut self, line: String) {
        match &mut self.news {
            Some((_, lines)) => lines.add(line),
            None if self.warnings.contains(&line) => {}
            None => self.warn(line),
        }
    }

    pub fn command_ended(&mut self, ending: Ending) {
        self.command = Some(ending);
    }

    /// Whether the command has ended, or a limit has been hit that ends the whole sandbox.
    pub fn is_explained(&self) -> bool {
        self.command.is_some()
            || self.hits.iter().any(|hit| matches!(hit, Hit::Time | Hit::SharedDisk | Hit::Memory))
    }

    pub fn warn(&mut self, line: impl Into<String>) {
        self.warnings.push(line.into());
    }

    /// Says at once that a running microVM's file has given way to the host's.
    pub fn tell_of_refusal(&mut self, path: &Path, refusal: &Refusal, kept: &Path) {
        let line =
            format!("{} changed on both sides; the sandbox's version is in {}", quoted(path), quoted(kept));
        match refusal {
            Refusal::Conflict if self.news.is_some() => self.tell(line),
            Refusal::Conflict => self.notifier.notes.say(line),
            Refusal::Protected | Refusal::Failed(_) => {}
        }
    }

    /// Records a sandbox's changes that were not applied. Any that is not for a protected path is a failure.
    pub fn held_back(&mut self, report: Report, kept: &Path, workspace: Option<&Path>) {
        for (path, refusal) in &report.refused {
            let path = Path::new(path);
            let (reason, story) = match refusal {
                Refusal::Protected => ("protected", "it is read-only or hidden".into()),
                Refusal::Conflict => ("conflict", "it changed on the host too".into()),
                Refusal::Failed(cause) => ("failed", cofferdam_policy::printable(cause.as_bytes(), 200)),
            };
            self.record(LogEvent::WorkspaceHeld { path: path.to_string_lossy().to_string(), reason });
            self.protected.add(format!("held back {}: {story}", shortened(path, workspace)));
        }
        if report.kept_any {
            self.warnings
                .push(format!("the guest's versions of the files held back are in {}", quoted(kept)));
        }
        if report.has_failures {
            self.fail(Failure::new(
                "copy every change back",
                format_args!("{} did not reach the host", report.refused_count),
            ));
        }
    }

    pub fn findings(&mut self, findings: Vec<Finding>, workspace: Option<&Path>) {
        for Finding { path, change } in findings {
            let (code, story) = match change {
                Change::Held => ("held", ""),
                Change::Stale => (
                    "stale",
                    "is newer on the host than the held version, which the sandbox saw; see `cofferdam diff --held`, and apply or discard that",
                ),
                Change::Changed => {
                    ("changed", "changed while the sandbox ran, and tools on the host may run what it holds")
                }
            };
            self.record(LogEvent::WorkspaceProtected {
                path: path.to_string_lossy().to_string(),
                change: code,
            });

            match change {
                Change::Held => self.held.push(path),
                _ => self.protected.add(format!("review {}: it {story}", shortened(&path, workspace))),
            }
        }
        if !self.held.is_empty() {
            let mut names: Vec<_> =
                self.held.iter().take(MAX_HELD_NAMES).map(|path| shortened(path, workspace)).collect();
            names.extend(
                self.held
                    .len()
                    .checked_sub(MAX_HELD_NAMES)
                    .filter(|more| *more > 0)
                    .map(|more| format!("{more} more")),
            );
            self.warn(format!(
                "changes that tools on the host could run are held: {}; see `cofferdam diff --held`, then `cofferdam apply --held PATH` \
                 or `cofferdam discard PATH`",
                names.join(", ")
            ));
        }
    }
}
