//! What the server starts in a sandbox: E2B's service, a template's own command, and the code interpreter.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use cofferdam_api::reply::{Answer, Refusal};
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
        if let Some(command) = &build.start_command {
            let logged = format!(
                r#""$@" 2>&1 | {{ rm -f {START_LOG}; head -c 4096 > {START_LOG}; cat > /dev/null; }}"#
            );
            detach(
                handle,
                self.act(build, None, &[&["sh", "-c", &logged, "start"][..], &shell(command)].concat(), None),
            )?;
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
                        "the ready command has failed for a minute. Its last words: [{ready}]. The start command's: [{start}]"
                    )));
                }
                _ => std::thread::sleep(Duration::from_millis(200)),
            }
        }
    }

    /// Returns once it listens.
    pub fn start_interpreter(&self, handle: &Handle, build: &Build) -> Answer<()> {
        let output = handle.output(
            self.act(build, None, &["python3", "-c", LOADER], Some(START_TIME)),
            INTERPRETER,
            64 << 10,
        )?;
        let remedy = "the template needs python3 with ipykernel, and for plots matplotlib";
        (output.finished.status == 0).then_some(()).ok_or_else(|| {
            Refusal(
                501,
                format!("cannot start the code interpreter: {}; {remedy}", last_words(&output.stderr)),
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
