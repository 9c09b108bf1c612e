//! What the server starts in a sandbox: E2B's service, a template's own command, and the code interpreter.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use cofferdam_api::reply::{Answer, DETAILS, Refusal};
use cofferdam_blueprint::served;
use cofferdam_envd::PORT;
use cofferdam_envd::login::shell;
use cofferdam_policy::printable;
use cofferdam_supervisor::{Exec, Handle};
use cofferdam_wire::Step;
use serde_json::json;

use crate::records::Build;
use crate::state::Server;

const INTERPRETER: &[u8] = include_bytes!("interpreter.py");
/// The workload's directory must not shadow a library.
const LOADER: &str = "import sys; sys.path = [path for path in sys.path if path]; exec(sys.stdin.read())";
const START_TIME: Duration = Duration::from_mins(1);
/// The ready command that the SDKs give a Dockerfile's `CMD`, for want of a better one. E2B waits that out once, in the
/// build. A sandbox that starts the command itself waits only until it is as the build found it.
const DOCKERFILE_READY: &str = "sleep 20";
const DOCKERFILE_WAIT: Duration = Duration::from_secs(20);
/// A start command counts as settled once it has been idle for the first, or busy for the second.
const IDLE_TIME: Duration = Duration::from_millis(150);
const BUSY_TIME: Duration = Duration::from_secs(5);
/// The first of what a template's start command prints.
const START_LOG: &str = "/tmp/.cofferdam-start";

/// The end of what a command printed, as one harmless line.
pub(crate) fn last_words(bytes: &[u8]) -> String {
    printable(bytes.trim_ascii_end().rsplit(|byte| *byte == b'\n').next().unwrap_or_default(), 300)
}

impl Server {
    /// A command with the build's variables and directory, and unless another is named, its user.
    pub fn act(&self, build: &Build, user: Option<&str>, words: &[&str], timeout: Option<Duration>) -> Exec {
        let user = user.or(build.user.as_deref()).unwrap_or(served::USER);
        let first = [cofferdam_envd::act::ARGUMENT, user, build.directory.as_deref().unwrap_or_default()];
        let arguments = self
            .program
            .iter()
            .map(String::as_str)
            .chain(first)
            .chain(words.iter().copied())
            .map(Into::into)
            .collect();
        let environment = build.variables.iter().map(|(name, value)| (name.into(), value.into())).collect();
        Exec { arguments, environment, timeout, ..Exec::default() }
    }

    /// One that came back with the sandbox's memory is only told of its variables.
    pub fn start_service(&self, handle: &Handle, build: &Build) -> Answer<()> {
        if handle.tier().has_own_kernel && handle.dial(PORT)?.is_some() {
            return greet(handle, build);
        }
        let tools = format!("{}/sudo", served::TOOLS);
        let sudo = ["--sudo", &tools, "--sudo", "/usr/local/bin/sudo", "--"]
            .map(String::from)
            .into_iter()
            .chain(self.program.iter().cloned());
        let words = self
            .program
            .iter()
            .cloned()
            .chain([cofferdam_envd::ARGUMENT.into()])
            .chain(sudo.filter(|_| build.has_sudo));
        detach(handle, Exec { arguments: words.map(Into::into).collect(), ..Exec::default() })?;
        greet(handle, build)?;
        self.start_own_command(handle, build)
    }

    /// Runs the template's start command, and waits until its ready command succeeds.
    pub fn start_own_command(&self, handle: &Handle, build: &Build) -> Answer<()> {
        let expected = build.listeners.filter(|_| build.ready_command.as_deref() == Some(DOCKERFILE_READY));
        let expected = expected.and_then(|opened| Some(self.count_listeners(handle, build)? + opened));
        if let Some(command) = &build.start_command {
            let logged = format!(
                r#""$@" 2>&1 | {{ rm -f {START_LOG}; head -c 4096 > {START_LOG}; cat > /dev/null; }}"#
            );
            detach(
                handle,
                self.act(build, None, &[&["sh", "-c", &logged, "start"][..], &shell(command)].concat(), None),
            )?;
        }
        if let Some(listeners) = expected {
            return self.await_start(handle, build, listeners);
        }
        let (Some(command), deadline) = (&build.ready_command, Instant::now() + START_TIME) else {
            return Ok(());
        };
        loop {
            let output =
                handle.output(self.act(build, None, &shell(command), Some(START_TIME)), &[], 4096)?;
            match output.finished.status {
                0 => return Ok(()),
                _ if Instant::now() > deadline => {
                    let started = handle.output(
                        self.act(build, None, &["cat", START_LOG], Some(START_TIME)),
                        &[],
                        4096,
                    )?;
                    let (ready, start) = (last_words(&output.stderr), last_words(&started.stdout));
                    return Err(Refusal::bad(format!(
                        "the ready command has failed for a minute{DETAILS}its last words were [{ready}], and the start command's [{start}]"
                    )));
                }
                _ => std::thread::sleep(Duration::from_millis(200)),
            }
        }
    }

    /// How many TCP sockets listen in the sandbox, if it can tell.
    pub fn count_listeners(&self, handle: &Handle, build: &Build) -> Option<usize> {
        let tables = self.act(build, None, &["cat", "/proc/net/tcp", "/proc/net/tcp6"], Some(START_TIME));
        let output = handle.output(tables, &[], 1 << 20).ok().filter(|output| !output.stdout.is_empty())?;
        let is_listening = |row: &&str| row.split_whitespace().nth(3) == Some("0A");
        Some(String::from_utf8_lossy(&output.stdout).lines().filter(is_listening).count())
    }

    /// Waits until the start command has opened the ports that it did in the build, and then for a moment in which the
    /// sandbox is idle.
    fn await_start(&self, handle: &Handle, build: &Build, listeners: usize) -> Answer<()> {
        let began = Instant::now();
        let mut pause = Duration::from_millis(20);
        while self.count_listeners(handle, build).is_some_and(|count| count < listeners)
            && began.elapsed() < DOCKERFILE_WAIT
        {
            std::thread::sleep(pause);
            pause = (pause * 2).min(Duration::from_millis(250));
        }
        let deadline = (Instant::now() + BUSY_TIME).min(began + DOCKERFILE_WAIT);
        let seconds = || Answer::Ok(handle.inspect()?["usage"]["cpu_seconds"].as_f64().unwrap_or_default());
        let mut used = seconds()?;
        while Instant::now() < deadline {
            std::thread::sleep(IDLE_TIME);
            let before = std::mem::replace(&mut used, seconds()?);
            if used - before < IDLE_TIME.as_secs_f64() / 20.0 {
                break;
            }
        }
        Ok(())
    }

    /// Returns once it listens.
    pub fn start_interpreter(&self, handle: &Handle, build: &Build) -> Answer<()> {
        let output = handle.output(
            self.act(
                build,
                None,
                &["python3", "-c", LOADER, &format!("{}/sudo", served::TOOLS)],
                Some(START_TIME),
            ),
            INTERPRETER,
            64 << 10,
        )?;
        let remedy = "the template needs python3 with ipykernel; docs/e2b.md has a recipe";
        (output.finished.status == 0).then_some(()).ok_or_else(|| {
            Refusal(
                501,
                format!("cannot start the code interpreter; {remedy}{DETAILS}{}", last_words(&output.stderr)),
            )
        })
    }
}

fn detach(handle: &Handle, exec: Exec) -> Answer<()> {
    handle.detach(exec)?.map(drop).map_err(|ended| Refusal(500, ended.lines.join("; ")))
}

/// Waits until the service answers, and gives it its variables, which so are in no log and on no command line.
pub(crate) fn greet(handle: &Handle, build: &Build) -> Answer<()> {
    let (step, deadline, mut pause) =
        ("start the sandbox's service", Instant::now() + START_TIME, Duration::from_micros(300));
    let mut stream = loop {
        match handle.dial(PORT)? {
            Some(stream) => break UnixStream::from(stream),
            None if Instant::now() > deadline => return Ok(Err("it does not listen").step(step)?),
            None => std::thread::sleep(pause),
        }
        pause = (pause + pause / 4).min(Duration::from_millis(50));
    };
    let (body, mut answer) = (
        json!({ "envVars": build.variables, "defaultUser": build.user, "defaultWorkdir": build.directory })
            .to_string(),
        [0; 10],
    );
    let request = format!(
        "POST /init HTTP/1.1\r\nHost: sandbox\r\nContent-Type: application/json\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    );
    stream
        .set_read_timeout(Some(START_TIME))
        .and_then(|()| stream.set_write_timeout(Some(START_TIME)))
        .step(step)?;
    // What listens there may be the workload, and take one byte at a time.
    let mut rest = request.as_bytes();
    while !rest.is_empty() && Instant::now() < deadline + START_TIME {
        rest = &rest[stream.write(rest).step(step)?..];
    }
    stream.read_exact(&mut answer).step(step)?;
    Ok((&answer == b"HTTP/1.1 2").then_some(()).ok_or("it refused its variables").step(step)?)
}
