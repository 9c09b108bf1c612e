//! The keys of the hosts for which a sandbox may use the caller's SSH agent.

use std::process::{Command, Stdio};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use cofferdam_jail::{Entry, Kind};
use cofferdam_policy::{Destination, Rule};
use cofferdam_proxy::Configuration;
use cofferdam_wire::init::SSH_SOCKET;
use cofferdam_wire::{Failure, Result, Step};

use crate::inside::Inside;
use crate::program::Program;
use crate::view::View;

const SYSTEM_HOSTS: &str = "/etc/ssh/ssh_known_hosts";

/// The name by which `known_hosts` has the host, and each key's type and text.
fn known_keys(
    Destination { host, port }: &Destination,
    view: &View,
) -> Result<(String, Vec<(String, String)>)> {
    let host = host.to_string().replace(['[', ']'], "");
    let (name, step) = (if *port == 22 { host } else { format!("[{host}]:{port}") }, "read known_hosts");
    let keygen =
        Program::find("ssh-keygen", &view.untrusted).ok_or("ssh-keygen is not installed").step(step)?;
    let mut lines = String::new();
    for file in view.caller_home.iter().map(|home| home.join(".ssh/known_hosts")).chain([SYSTEM_HOSTS.into()])
    {
        let found =
            Command::new(&keygen.path).args(["-F", &name, "-f"]).arg(file).stdin(Stdio::null()).output();
        lines += &String::from_utf8_lossy(&found.step(step)?.stdout);
    }
    let entries: Vec<Vec<_>> = lines.lines().map(|line| line.split_whitespace().collect()).collect();
    let is_revoked =
        |key| entries.iter().any(|entry| entry.first() == Some(&"@revoked") && entry.get(3) == Some(key));
    let keys = entries.iter().filter_map(|entry| match entry.as_slice() {
        [hosts, kind, key, ..] if !hosts.starts_with(['#', '@']) && !is_revoked(key) => {
            Some((kind.to_string(), key.to_string()))
        }
        _ => None,
    });
    Ok((name, keys.collect()))
}

pub(crate) fn prepare(
    hosts: &[Rule],
    view: &View,
    configuration: &mut Configuration,
    inside: &mut Inside,
) -> Result<()> {
    let mut known_hosts = String::new();
    for rule in hosts {
        let step = format_args!("use the SSH agent for {rule}");
        let destination = rule.destination(22).ok_or("a wildcard has no key").step(step)?;
        if std::env::var_os("SSH_AUTH_SOCK").is_none_or(|path| path.is_empty()) {
            return Err(Failure::new(step, "SSH_AUTH_SOCK is not set")
                .remedy("start `ssh-agent`, and give it your key with `ssh-add`"));
        }
        let (name, keys) = known_keys(&destination, view)?;
        if keys.is_empty() {
            return Err(Failure::new(step, "known_hosts has no key for it")
                .remedy("connect to it once with `ssh`, outside"));
        }
        for (kind, key) in keys {
            known_hosts += &format!("{name} {kind} {key}\n");
            configuration.ssh_hosts.push((destination.host.clone(), BASE64_STANDARD.decode(key).step(step)?));
        }
    }
    if !hosts.is_empty() {
        inside.files.push(Entry::new(SYSTEM_HOSTS, Kind::File(known_hosts.into())));
        inside.variables.push(("SSH_AUTH_SOCK", SSH_SOCKET.into()));
    }
    Ok(())
}
