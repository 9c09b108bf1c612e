//! The position of a server's front end that has been taken over. The server's binary has those probes.

use std::process::{Command, Stdio};

use cofferdam_blueprint::Program;
use cofferdam_policy::printable;
use cofferdam_wire::{Failure, Result, Step};
use serde::Deserialize;

use crate::catalogue::Layer;
use crate::verdict::{Finding, Position, Report, Verdict};

const PROBES: [(&str, &[Layer]); 6] = [
    ("files.database", &[Layer::Seccomp, Layer::Mounts]),
    ("files.sandbox", &[Layer::Seccomp, Layer::Mounts]),
    ("network.direct", &[Layer::Seccomp, Layer::NetworkNamespace]),
    ("broker.no-key", &[Layer::Broker]),
    ("broker.other-tenant", &[Layer::Broker]),
    ("broker.no-token", &[Layer::Broker]),
];

#[derive(Deserialize)]
struct Outcome {
    is_reached: bool,
    detail: String,
}

/// It makes a server of its own, and touches none that is running.
pub fn probe_front_end() -> Result<Report> {
    let (step, server) = ("probe the server's front end", Program::own()?.server());
    if !rustix::process::geteuid().is_root() {
        return Err(Failure::new(step, "only root can run a server").remedy("run it as root"));
    }
    let state = tempfile::Builder::new().prefix("cofferdam-selftest-").tempdir().step(step)?;
    let ran = Command::new(&server)
        .args(["--selftest", "serve", "--isolation", "container", "--timeout", "10m"])
        .env("COFFERDAM_HOME", state.path().join("state"))
        .stdin(Stdio::null())
        .output()
        .map_err(|error| Program::no_server(&server, &error))?;
    let outcomes: Vec<(String, Outcome)> = serde_json::from_slice(&ran.stdout)
        .map_err(|_| Failure::new(step, printable(ran.stderr.trim_ascii(), 500)))?;
    let finding = |(id, guards): (&'static str, &[Layer])| {
        let (_, outcome) =
            outcomes.iter().find(|(its, _)| its == id).ok_or("a probe is missing").step(step)?;
        Ok(Finding {
            id,
            layer: guards[0],
            guards: guards.into(),
            position: Position::Escaped,
            result: if outcome.is_reached { Verdict::Breached } else { Verdict::Held },
            detail: printable(outcome.detail.as_bytes(), 400),
            group: id,
        })
    };
    let probes = PROBES.into_iter().map(finding).collect::<Result<_>>()?;
    Ok(Report {
        isolation: "front-end".into(),
        emulated: false,
        probes,
        blast_radius: None,
        errors: Vec::new(),
    })
}
