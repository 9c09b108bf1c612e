//! What the caller is told of denials: each once, and as it happens if someone is waiting.

use std::collections::BTreeSet;
use std::time::Instant;

use cofferdam_jail::{Debugging, call_name};
use cofferdam_wire::init::{Call, Class};

use super::{Hit, Journal, Lines, MAX_LINES};
use crate::watch::Coverage;

const TRACING: &str =
    "blocked ptrace: debuggers, strace and LeakSanitizer trace other processes; to permit it, ";
const TRACING_CALLS: &str =
    "blocked ptrace: on gVisor no tracer may stop at system calls, as strace does; use another tier";
const NESTING: &str = "blocked a sandbox inside this one: a program asked for namespaces of its own; turn its sandbox off, as \
    with Chromium's --no-sandbox, or leave out bubblewrap";

/// What runtimes print when they get no new process or thread.
const NO_PROCESS: [&str; 6] = [
    "can't start new thread",
    "Cannot fork",
    "can't fork",
    "fork: ",
    "failed to spawn thread",
    "unable to create native thread",
];

pub(super) struct Denials {
    untold: Lines,
    told: BTreeSet<String>,
    since: Instant,
}

impl Denials {
    pub fn new() -> Self {
        Self { untold: Lines::default(), told: BTreeSet::new(), since: Instant::now() }
    }

    pub fn add(&mut self, line: String) {
        if !self.told.contains(&line) {
            self.untold.add(line);
        }
    }

    pub fn take_summary(&mut self) -> impl Iterator<Item = String> + use<> {
        std::mem::take(&mut self.untold).into_summary("connections")
    }
}

impl Journal {
    /// The lines to tell now. Past the first few there is one a minute, and the rest wait for the summary.
    pub fn take_denials(&mut self) -> Vec<String> {
        let Denials { untold, told, since } = &mut self.denials;
        let minutes = usize::try_from(since.elapsed().as_secs() / 60).unwrap_or(0);
        let count = (MAX_LINES + minutes).saturating_sub(told.len()).min(untold.shown.len());
        let lines: Vec<_> = untold.shown.drain(..count).map(|(line, _)| line).collect();
        told.extend(lines.iter().cloned());
        lines
    }

    /// A new command's caller has heard nothing yet.
    pub fn forget_told(&mut self) {
        (self.denials.told, self.denials.since) = (BTreeSet::new(), Instant::now());
    }

    pub(super) fn explain_call(&mut self, Call { number, class }: Call) {
        match class {
            Class::Trace if call_name(number) == "ptrace" => self.explain_tracing(),
            Class::Namespace => self.denials.add(NESTING.into()),
            _ => {}
        }
    }

    fn explain_tracing(&mut self) {
        let remedy =
            if self.news.is_some() { "create the sandbox with --debugger" } else { "add --debugger" };
        self.denials.add(format!("{TRACING}{remedy}"));
    }

    /// Where a refusal cannot be seen, the last words of a command that failed are the only sign of it.
    pub fn infer_from(&mut self, errors: &str, coverage: Coverage) {
        let complains_of = |what: &str| {
            let is_refusal = |line: &str| line.contains("not permitted") || line.contains("ermission");
            !coverage.syscalls
                && errors.lines().any(|line| line.to_lowercase().contains(what) && is_refusal(line))
        };
        match coverage.debugging {
            // On gVisor it finds a tracer there already, and makes no call.
            Debugging::Refused if complains_of("ptrace") || errors.contains("does not work under ptrace") => {
                self.explain_tracing();
            }
            Debugging::ExceptCalls if complains_of("ptrace") => self.denials.add(TRACING_CALLS.into()),
            _ => {}
        }
        if complains_of("namespace") {
            self.denials.add(NESTING.into());
        }
        if errors.contains("fallocate") && errors.contains("Disk quota exceeded") {
            self.warn(self.explain(Hit::Reservation));
        }
        if !coverage.pids
            && !self.hits.contains(&Hit::Pids)
            && NO_PROCESS.iter().any(|words| errors.contains(words))
        {
            self.warn(self.explain(Hit::Pids));
        }
    }
}
