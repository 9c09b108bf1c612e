//! Starting, signalling and collecting the workload's processes.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;

use cofferdam_sys::signal::Signal;
use cofferdam_wire::init::{Command, Ending};
use rustix::process::{Pid, WaitOptions, getpgid, kill_process, kill_process_group, wait};

use crate::narrowing::Narrowing;
use crate::pipes::Pipes;

/// `place` puts the new process in its group or session.
pub(crate) fn spawn(
    command: Command,
    narrowing: Narrowing,
    [input, output, error]: [OwnedFd; 3],
    pipes: Pipes,
    place: impl FnOnce(&mut std::process::Command),
) -> io::Result<Result<Pid, Ending>> {
    let (program, arguments) = command.arguments.split_first().ok_or(io::ErrorKind::InvalidInput)?;
    let mut process = std::process::Command::new(program);
    process.arg0(program).args(arguments).env_clear().envs(command.environment);
    process.current_dir(command.directory).stdin(input).stdout(output).stderr(error);
    place(&mut process);
    let _reserved = pipes.give_to(&mut process);
    narrowing.apply_to(&mut process);
    match process.spawn() {
        Ok(child) => Ok(Ok(Pid::from_child(&child))),
        Err(error) => Ok(Err(Ending::NotStarted(error.raw_os_error().ok_or(error)?))),
    }
}

/// The next child that has ended, or with no ending, that has been suspended.
pub(crate) fn reap() -> Option<(Pid, Option<Ending>)> {
    let (pid, status) = wait(WaitOptions::NOHANG | WaitOptions::UNTRACED).ok()??;
    let byte = |number: i32| u8::try_from(number).unwrap_or(u8::MAX);
    let signalled = status.terminating_signal().map(byte).map(Ending::Signalled);
    Some((pid, status.exit_status().map(byte).map(Ending::Exited).or(signalled)))
}

/// Signals that end or resume a job go to its whole group, as they would from a terminal or from `timeout`.
pub(crate) fn signal(job: Pid, signal: Signal) {
    let whole_group = !matches!(signal, Signal::USR1 | Signal::USR2) && getpgid(Some(job)) == Ok(job);
    // It fails only if the job has just ended, which `reap` is about to see.
    let _ = if whole_group { kill_process_group(job, signal) } else { kill_process(job, signal) };
}

/// A process that is stopped would not act on SIGTERM without SIGCONT.
pub(crate) fn terminate_all() {
    for signal in [Signal::TERM, Signal::CONT] {
        // It fails when there is nobody to signal.
        let _ = cofferdam_sys::process::signal_all_others(signal);
    }
}

/// Whether the workload has any process. Those that are older than init's thread are the guest's own.
pub(crate) fn any_left() -> bool {
    let own = rustix::thread::gettid().as_raw_pid();
    let is_workloads = |name: &str| name.parse::<i32>().is_ok_and(|pid| pid > own);
    std::fs::read_dir("/proc")
        .map_or(true, |all| all.flatten().any(|entry| entry.file_name().to_str().is_some_and(is_workloads)))
}
