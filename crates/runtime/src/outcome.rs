//! What happened in a sandbox: recorded as it happens, and summed up at the end.

use std::ffi::OsString;
use std::path::Path;

use cofferdam_jail::Resource;
use cofferdam_policy::{Limits, defaults};
use cofferdam_proxy::Event;
use cofferdam_wire::Failure;
use cofferdam_wire::agent::{Ending, Limit};
use cofferdam_workspace::changes::{Held, Report};
use cofferdam_workspace::{Change, Finding};
use rustix::io::Errno;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::audit::Log;
use crate::quoted;

/// The exit statuses that are not the command's own.
pub mod status {
    pub const FAILED_AFTER_START: u8 = 122;
    pub const TIMED_OUT: u8 = 124;
    pub const NEVER_STARTED: u8 = 125;
    pub const NOT_EXECUTABLE: u8 = 126;
    pub const NOT_FOUND: u8 = 127;
    /// As after SIGKILL: memory or disk ran out.
    pub const KILLED: u8 = 137;
}

/// The most lines of one sort in a summary. The log has the rest.
const MAX_LINES: usize = 10;

/// How a sandbox ended. Its lines are safe to print on a terminal.
#[derive(Debug)]
pub struct Outcome {
    pub status: u8,
    /// Why the command did not run its course.
    pub errors: Vec<String>,
    /// What was refused and what to check, with remedies.
    pub summary: Vec<String>,
    interrupted: bool,
}

impl Outcome {
    /// If Ctrl-C ended the command, passes it to this process's group and so ends this process. The caller's
    /// terminal was raw and sent no signal, and a shell stops its loop or script only for one.
    pub fn pass_on_interrupt(&self) {
        if self.interrupted && !cofferdam_sys::process::leads_session() {
            let _ = rustix::process::kill_current_process_group(Signal::INT);
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Hit {
    Memory,
    Pids,
    Cpu,
    Time,
    /// The private directories are full.
    Scratch,
    FileSize,
    SharedDisk,
    GuestDisk,
}

impl From<Resource> for Hit {
    fn from(resource: Resource) -> Self {
        match resource {
            Resource::Memory => Self::Memory,
            Resource::Pids => Self::Pids,
            Resource::Cpu => Self::Cpu,
            Resource::Scratch => Self::Scratch,
            Resource::Time => Self::Time,
        }
    }
}

impl From<Limit> for Hit {
    fn from(limit: Limit) -> Self {
        match limit {
            Limit::Memory => Self::Memory,
            Limit::Pids => Self::Pids,
            Limit::Disk => Self::GuestDisk,
        }
    }
}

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
    connections: Lines,
    protected: Lines,
    command: Option<Ending>,
    /// Lines that are printed even without the summary.
    warnings: Vec<String>,
    failure: Option<Failure>,
    pub interrupt_typed: bool,
}

impl Journal {
    pub fn new(log: Log, limits: Limits) -> Self {
        let (connections, protected) = Default::default();
        Self {
            log,
            limits,
            hits: Vec::new(),
            connections,
            protected,
            command: None,
            warnings: Vec::new(),
            failure: None,
            interrupt_typed: false,
        }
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

    fn record(&mut self, kind: &'static str, fields: Value) {
        if let Err(failure) = self.log.record(kind, fields) {
            self.fail(failure);
        }
    }

    pub fn command_ended(&mut self, ending: Ending) {
        self.command = Some(ending);
        // The command itself, or a shell's child.
        let too_large = |signal: u8| i32::from(signal) == Signal::XFSZ.as_raw();
        if matches!(ending, Ending::Signalled(signal) if too_large(signal))
            || matches!(ending, Ending::Exited(code) if too_large(code.wrapping_sub(128)))
        {
            self.hit(Hit::FileSize);
        }
    }

    /// Whether the command has ended, or a limit has been hit that ends the whole sandbox.
    pub fn is_explained(&self) -> bool {
        self.command.is_some()
            || self.hits.iter().any(|hit| matches!(hit, Hit::Time | Hit::SharedDisk | Hit::Memory))
    }

    pub fn changes_lost(&mut self) {
        self.warnings
            .push("the guest ended before it sent its changes, so the host's files are as they were".into());
    }

    /// Records a microVM's changes that were not applied. Any that is not for a protected path is a failure.
    pub fn held_back(&mut self, report: Report, kept: &Path, workspace: Option<&Path>) {
        for (path, held) in &report.held {
            let (reason, story) = match held {
                Held::Protected => ("protected", "it is protected or hidden".into()),
                Held::Conflict => ("conflict", "it changed on the host too".into()),
                Held::Failed(cause) => ("failed", cofferdam_policy::printable(cause.as_bytes(), 200)),
            };
            self.record("workspace.held", json!({ "path": path.to_string_lossy(), "reason": reason }));
            self.protected.add(format!("held back {}: {story}", shortened(path, workspace)));
        }
        if report.kept_any {
            self.warnings
                .push(format!("the guest's versions of the files held back are in {}", quoted(kept)));
        }
        if report.has_failures {
            self.fail(Failure::new(
                "copy every change back",
                format_args!("{} were held back", report.held_count),
            ));
        }
    }

    pub fn hit(&mut self, hit: Hit) {
        if !self.hits.contains(&hit) {
            self.hits.push(hit);
            let (limit, value, _) = self.describe(hit);
            self.record("limit.hit", json!({ "limit": limit, "value": value }));
        }
    }

    /// The limit's name as a flag, its value, and what hitting it did.
    fn describe(&self, hit: Hit) -> (&'static str, String, &'static str) {
        fn text(limit: Option<impl ToString>) -> String {
            limit.map(|limit| limit.to_string()).unwrap_or_default()
        }
        let Limits { memory, cpus, pids, disk, timeout } = self.limits;
        match hit {
            Hit::Memory => ("memory", text(memory), "memory ran out, and a process was killed"),
            Hit::Pids => ("pids", text(pids), "a new process or thread was refused"),
            Hit::Cpu => ("cpus", text(cpus), "the command was slowed for want of CPU"),
            Hit::Time => ("timeout", text(timeout), "the command timed out"),
            Hit::Scratch if memory < disk => {
                ("memory", text(memory), "the private directories, which are in memory, filled up")
            }
            Hit::Scratch => ("disk", text(disk), "the private directories filled up"),
            Hit::GuestDisk => ("disk", text(disk), "the guest's disk filled up"),
            Hit::FileSize => ("disk", text(disk), "a file grew too large"),
            Hit::SharedDisk => {
                ("disk", text(disk), "the command wrote too much to the host's disk, and was killed")
            }
        }
    }

    pub fn egress(&mut self, event: Event) {
        let about = |destination: &cofferdam_policy::Destination, reason: &str| json!({ "host": destination.host, "port": destination.port, "reason": reason });
        match event {
            Event::LookingUp(host) => self.record("egress.lookup", json!({ "host": host })),
            Event::Allowed { destination, rule, address } => {
                let mut fields = about(&destination, "allowed-by-rule");
                (fields["rule"], fields["address"]) = (json!(rule), json!(address));
                self.record("egress.allow", fields);
            }
            Event::Denied { destination, refusal } => {
                self.record("egress.deny", about(&destination, refusal.code()));
                let remedy = refusal.remedy(&destination).map(|flag| format!("; to permit it, add {flag}"));
                self.connections
                    .add(format!("blocked {destination}: {refusal}{}", remedy.unwrap_or_default()));
            }
            Event::Unreachable { destination, cause } => {
                let cause = cofferdam_policy::printable(cause.as_bytes(), 200);
                self.record("egress.fail", about(&destination, &cause));
                self.connections.add(format!("could not reach {destination}: {cause}"));
            }
            Event::Malformed => {
                self.record("egress.deny", json!({ "host": "", "port": 0, "reason": "malformed-request" }));
                self.connections.add("blocked a request to the proxy: it named no valid host".into());
            }
        }
    }

    pub fn findings(&mut self, findings: Vec<Finding>, workspace: Option<&Path>) {
        for Finding { path, change } in findings {
            let (code, story) = match change {
                Change::Created => ("created", "is new, and tools on the host may run what it holds"),
                Change::Changed => {
                    ("changed", "changed while the sandbox ran, and tools on the host may run what it holds")
                }
                Change::Unreadable => {
                    ("unreadable", "could not be inspected, so it may hide hooks or settings")
                }
            };
            self.record("workspace.protected", json!({ "path": path.to_string_lossy(), "change": code }));

            self.protected.add(format!("review {}: it {story}", shortened(&path, workspace)));
        }
    }

    pub fn close(mut self, command: &[OsString], hints: Vec<String>) -> Outcome {
        let line = |hit: &Hit| {
            let (limit, value, effect) = self.describe(*hit);
            format!("{effect}: the {limit} limit is {value}; raise it with --{limit}")
        };
        let (slowed, stopped): (Vec<Hit>, Vec<Hit>) = self.hits.iter().partition(|hit| **hit == Hit::Cpu);
        let (mut summary, mut errors): (Vec<_>, Vec<_>) =
            (slowed.iter().map(line).collect(), stopped.iter().map(line).collect());

        let (mut status, mut reason) = match self.command {
            _ if self.hits.contains(&Hit::Time) => (status::TIMED_OUT, "timeout"),
            Some(Ending::Exited(code)) => (code, "exited"),
            Some(Ending::Signalled(signal)) => (signal.saturating_add(128), "signalled"),
            Some(Ending::NotStarted(errno)) => {
                let (status, cause) = match Errno::from_raw_os_error(errno.clamp(1, 4095)) {
                    Errno::NOENT | Errno::NOTDIR => (status::NOT_FOUND, "not found in the sandbox".into()),
                    errno => (status::NOT_EXECUTABLE, errno.to_string()),
                };
                let program = command.first().map(|program| quoted(program.as_ref())).unwrap_or_default();
                errors.push(format!("cannot run {program}: {cause}"));
                (status, "not-started")
            }

            None if self.hits.contains(&Hit::SharedDisk) => (status::KILLED, "disk"),
            None if self.hits.contains(&Hit::Memory) => (status::KILLED, "memory"),
            None => (status::FAILED_AFTER_START, "failed"),
        };
        if self.failure.is_some() {
            (status, reason) = (status::FAILED_AFTER_START, "failed");
        }
        let error = self.failure.as_ref().map(ToString::to_string);
        if let Err(failure) = self.log.finish(json!({ "status": status, "reason": reason, "error": error })) {
            self.failure.get_or_insert(failure);
            status = status::FAILED_AFTER_START;
        }
        errors.extend(self.failure.map(|failure| failure.to_string()));
        errors.append(&mut self.warnings);
        summary.extend(hints);
        summary.extend(
            self.connections
                .into_summary("connections")
                .chain(self.protected.into_summary("protected paths")),
        );
        let interrupted =
            self.interrupt_typed && reason == "signalled" && i32::from(status) == 128 + Signal::INT.as_raw();
        Outcome { status, errors, summary, interrupted }
    }
}
