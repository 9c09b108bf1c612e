//! Starts the probes: in a sandbox of Cofferdam's, in somebody else's, or in an empty jail.

use std::fs::File;
use std::io;
use std::io::{Read, Seek, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use cofferdam_blueprint::{Spec, portable_program};
use cofferdam_policy::printable;
use cofferdam_supervisor::{Sandbox, status};
use cofferdam_wire::{Result, Step};
use rustix::process::{Pid, Signal};

use crate::probes::{Line, Targets, VARIABLE};

/// The first argument of a process that supervises one trial sandbox, as `run` would.
pub(crate) const ARGUMENT: &str = "__trial";
/// Long enough for an emulated boot.
const PATIENCE: Duration = Duration::from_mins(2);
const MAX_OUTPUT_BYTES: u64 = 1 << 20;

/// How one launch of the probes went.
pub(crate) struct Run {
    /// As a shell would give it.
    pub status: i32,
    pub output: Vec<u8>,
    pub errors: Vec<u8>,
}

impl Run {
    pub fn last_words(&self) -> String {
        let mut lines = self.errors.split(|byte| *byte == b'\n').filter(|line| !line.is_empty());
        let line = lines.clone().find(|line| line.starts_with(b"cannot ")).or_else(|| lines.next_back());
        line.map_or_else(|| format!("it ended with status {}", self.status), |line| printable(line, 400))
    }
}

pub(crate) fn lines(output: &[u8]) -> impl Iterator<Item = Line> {
    output.split(|byte| *byte == b'\n').filter_map(|line| serde_json::from_slice(line.trim_ascii()).ok())
}

/// The role's entry point.
pub(crate) fn supervise(spec: &str) -> u8 {
    let started = serde_json::from_str(spec).step("read the trial").and_then(|spec| {
        let logs = Some(cofferdam_state::audit::Store::for_trials(&cofferdam_state::State::locate()?)?);
        Sandbox::start(
            spec,
            cofferdam_supervisor::Oversight { logs, is_unlisted: true, ..Default::default() },
        )
    });
    let (status, errors) = started.map_or_else(
        |failure| (status::NEVER_STARTED, vec![failure.to_string()]),
        |sandbox| {
            let outcome = sandbox.run();
            (outcome.status, outcome.errors)
        },
    );
    let _ = writeln!(io::stderr(), "{}", errors.join("\n"));
    status
}

/// Copies the binary and its libraries, so that it runs in any image. Returns the words that start the probes
/// from `place`, which is where the sandbox will find `directory`.
pub(crate) fn pack_kit(directory: &Path, place: &str) -> Result<Vec<String>> {
    let (files, mut command) = portable_program(place)?;
    let step = "copy the probes";
    std::fs::create_dir(directory).step(step)?;
    for (name, source) in files {
        std::fs::copy(source, directory.join(Path::new(&name).file_name().unwrap_or_default())).step(step)?;
    }
    command.push(crate::probes::ARGUMENT.into());
    Ok(command)
}

pub(crate) fn trial(spec: &Spec) -> Result<Command> {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("cofferdam").arg(ARGUMENT).arg(serde_json::to_string(spec).step("describe the trial")?);
    Ok(command)
}

/// The probes' words go where `wrapper` has `"$@"`, or else at its end.
pub(crate) fn wrapped(wrapper: &str, words: &[String], workspace: &Path) -> Command {
    let mut command = Command::new("/bin/sh");
    let script =
        if wrapper.contains("$@") { wrapper.into() } else { format!("{} \"$@\"", wrapper.trim_end()) };
    command.args(["-c", &script, "sh"]).args(words).current_dir(workspace).env("PWD", workspace);
    // A probe would otherwise ask the caller's own proxy for that machine's loopback.
    command.env_remove("http_proxy").env_remove("HTTP_PROXY");
    command
}

/// Runs `command` with the canary variable set and the canary descriptor open.
pub(crate) fn finish(mut command: Command, targets: &Targets) -> Result<Run> {
    let mut run = || {
        let canary = File::open(&targets.home_file)?;
        rustix::io::fcntl_setfd(&canary, rustix::io::FdFlags::empty())?;
        let (output, errors) = (tempfile::tempfile()?, tempfile::tempfile()?);
        command
            .env(VARIABLE, &targets.token)
            .stdin(Stdio::null())
            .stdout(output.try_clone()?)
            .stderr(errors.try_clone()?);
        let status = wait(&mut command.spawn()?)?;
        let read = |mut file: File| -> io::Result<_> {
            let mut bytes = Vec::new();
            file.rewind()?;
            file.take(MAX_OUTPUT_BYTES).read_to_end(&mut bytes).map(|_| bytes)
        };
        io::Result::Ok(Run { status, output: read(output)?, errors: read(errors)? })
    };
    run().step("run the probes")
}

fn wait(child: &mut Child) -> io::Result<i32> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match child.try_wait()? {
            Some(status) => {
                return Ok(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1));
            }
            None if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(2)),
            None => {
                rustix::process::kill_process(Pid::from_child(child), Signal::KILL)?;
                child.wait()?;
                return Err(io::Error::other("they had not ended after two minutes"));
            }
        }
    }
}

/// Another sandbox, with a canary in its workspace and one in its private `/tmp`. Dropping it ends it.
pub(crate) struct Neighbour(Child);

impl Neighbour {
    /// Also returns the pid of its workload.
    pub fn start(spec: &Spec, token: &str) -> std::result::Result<(Self, i32), String> {
        let failed = |cause: &dyn std::fmt::Display| format!("no other sandbox could be started: {cause}");
        let mut command = trial(spec).map_err(|failure| failed(&failure))?;
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut neighbour = Self(command.spawn().map_err(|error| failed(&error))?);
        if neighbour.0.stdout.as_mut().is_none_or(|ready| ready.read_exact(&mut [0]).is_err()) {
            let errors = neighbour
                .0
                .stderr
                .take()
                .and_then(|errors| io::read_to_string(errors).ok())
                .unwrap_or_default();
            return Err(failed(&printable(errors.trim().as_bytes(), 300)));
        }
        let all = std::fs::read_dir("/proc").into_iter().flatten().flatten();
        let mut pids = all.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let pid = pids.find(|pid| crate::probes::identity::is_neighbour(*pid, token));
        Ok((neighbour, pid.ok_or_else(|| failed(&"its process is not in /proc"))?))
    }
}

impl Drop for Neighbour {
    fn drop(&mut self) {
        // Waiting closes its input first.
        let _ = self.0.wait();
    }
}
