//! Sums a sandbox up, as an exit status and lines for the caller.

use std::ffi::OsString;

use cofferdam_events::Event as LogEvent;
use cofferdam_policy::Action;
use cofferdam_state::quoted;
use cofferdam_wire::Failure;
use cofferdam_wire::init::Ending;
use rustix::io::Errno;
use rustix::process::Signal;

use super::{Hit, Journal};

/// The exit statuses that are not the command's own.
pub mod status {
    pub const FAILED_AFTER_START: u8 = 122;
    pub const ALERTED: u8 = 123;
    pub const TIMED_OUT: u8 = 124;
    pub const NEVER_STARTED: u8 = 125;
    pub const NOT_EXECUTABLE: u8 = 126;
    pub const NOT_FOUND: u8 = 127;
    /// As after SIGKILL: memory or disk ran out.
    pub const KILLED: u8 = 137;
}

/// How a sandbox ended. Its lines are safe to print on a terminal.
#[derive(Debug)]
pub struct Outcome {
    pub id: String,
    pub status: u8,
    /// As in the log.
    pub(crate) reason: &'static str,
    /// Why the command did not run its course.
    pub errors: Vec<String>,
    /// What was refused and what to check, with remedies.
    pub summary: Vec<String>,
    /// The protected paths at which its changes are held.
    pub held: Vec<std::path::PathBuf>,
    interrupted: bool,
}

impl Outcome {
    /// If Ctrl-C ended the command, passes it to this process's group and so ends this process. The caller's
    /// terminal was raw and sent no signal, and a shell stops its loop or script only for one.
    pub fn pass_on_interrupt(&self) {
        self.interrupted.then(interrupt_caller);
    }
}

pub(crate) fn interrupt_caller() {
    if !cofferdam_sys::process::leads_session() {
        let _ = rustix::process::kill_current_process_group(Signal::INT);
    }
}

pub(crate) fn status_of(ending: Ending) -> u8 {
    match ending {
        Ending::Exited(code) => code,
        Ending::Signalled(signal) => signal.saturating_add(128),
        Ending::NotStarted(errno) => not_started(errno, None).0,
    }
}

pub(crate) fn not_started(errno: i32, program: Option<&OsString>) -> (u8, String) {
    let (status, cause) = match Errno::from_raw_os_error(errno.clamp(1, 4095)) {
        Errno::NOENT | Errno::NOTDIR => (status::NOT_FOUND, "not found in the sandbox".into()),
        errno => (status::NOT_EXECUTABLE, errno.to_string()),
    };
    (
        status,
        format!(
            "cannot run {}: {cause}",
            program.map(|program| quoted(program.as_ref())).unwrap_or_default()
        ),
    )
}

impl Journal {
    /// For a launch that failed in a way that must be on record.
    pub fn close_unstarted(mut self, failure: &Failure) {
        self.close_alerts();
        let reason = if self.verdict == Action::Kill { "alert" } else { "failed" };
        // The caller is about to be told of the first failure.
        let _ = self.log.finish(&LogEvent::SandboxExit {
            status: status::NEVER_STARTED,
            reason,
            error: Some(failure.to_string()),
        });
    }

    pub fn close(mut self, id: &str, command: &[OsString], hints: Vec<String>) -> Outcome {
        self.close_alerts();
        let line = |hit: &Hit| self.explain(*hit);
        let (slowed, stopped): (Vec<Hit>, Vec<Hit>) = self.hits.iter().partition(|hit| **hit == Hit::Cpu);
        let (mut summary, mut errors): (Vec<_>, Vec<_>) =
            (slowed.iter().map(line).collect(), stopped.iter().map(line).collect());

        let (mut status, mut reason) = match self.command {
            _ if self.hits.contains(&Hit::Time) => (status::TIMED_OUT, "timeout"),
            _ if self.is_stopped && !command.is_empty() => {
                errors.push("the sandbox was stopped".into());
                (status::FAILED_AFTER_START, "stopped")
            }
            Some(Ending::Exited(code)) => (code, if command.is_empty() { "stopped" } else { "exited" }),
            Some(ending @ Ending::Signalled(_)) => (status_of(ending), "signalled"),
            Some(Ending::NotStarted(errno)) => {
                let (status, line) = not_started(errno, command.first());
                errors.push(line);
                (status, "not-started")
            }

            None if self.hits.contains(&Hit::SharedDisk) => (status::KILLED, "disk"),
            None if self.hits.contains(&Hit::Memory) => (status::KILLED, "memory"),
            None => (status::FAILED_AFTER_START, "failed"),
        };
        if self.failure.is_some() {
            (status, reason) = (status::FAILED_AFTER_START, "failed");
        }
        if self.verdict == Action::Kill {
            (status, reason) = (status::ALERTED, "alert");
        }
        let error = self.failure.as_ref().map(ToString::to_string);
        if let Err(failure) = self.log.finish(&LogEvent::SandboxExit { status, reason, error }) {
            self.failure.get_or_insert(failure);
            status = if reason == "alert" { status } else { status::FAILED_AFTER_START };
        }
        errors.extend(self.failure.map(|failure| failure.to_string()));
        errors.append(&mut self.warnings);
        summary.extend(hints);
        summary.extend(self.denials.take_summary().chain(self.protected.into_summary("protected paths")));
        let interrupted =
            self.interrupt_typed && reason == "signalled" && i32::from(status) == 128 + Signal::INT.as_raw();
        Outcome { id: id.into(), status, reason, errors, summary, held: self.held, interrupted }
    }
}
