//! Runs a profile's script, which asks the caller's own tools how they are set. `docs/profiles.md` has the lines that it prints.

use std::error::Error;
use std::fmt::Write;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use cofferdam_blueprint::Program;
use cofferdam_blueprint::installation::trusted_path;
use cofferdam_policy::{Destination, Policy, PolicyPath, Secret, SecretSource, Source, printable};
use cofferdam_state::digest;
use cofferdam_state::{quoted, state_directory};

use super::{Found, Written};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// With these a tool would load code or settings from a project. A shell hook may have set them for the workspace.
const PROJECT_VARIABLES: [&str; 7] =
    ["BASH_ENV", "ENV", "NODE_OPTIONS", "NODE_PATH", "PYTHONHOME", "PYTHONPATH", "VIRTUAL_ENV"];

fn run(script: &str, untrusted: &[PathBuf]) -> Result<String> {
    let mut command = Command::new("/bin/sh");
    command.args(["-c", script]).current_dir("/").env("PATH", trusted_path(untrusted)).stdin(Stdio::null());
    // Under `npm run`, these come from the workspace's own .npmrc.
    let of_npm = std::env::vars_os()
        .map(|(name, _)| name)
        .filter(|name| name.as_encoded_bytes().starts_with(b"npm_config_"));
    for name in
        of_npm.filter(|_| std::env::var_os("npm_execpath").is_some()).chain(PROJECT_VARIABLES.map(Into::into))
    {
        command.env_remove(name);
    }
    let ran = command.output()?;
    if !ran.status.success() {
        return Err(format!(
            "its script ended with {}: {}",
            ran.status,
            printable(ran.stderr.trim_ascii(), 300)
        )
        .into());
    }
    Ok(String::from_utf8(ran.stdout)?)
}

/// It changes whenever the script might print something else.
fn fingerprint(profile: &Written, script: &str, untrusted: &[PathBuf]) -> String {
    let mut inputs = format!("{script} {:?}", trusted_path(untrusted));
    let programs = profile.about.programs.iter().filter_map(|name| profile.find(name, untrusted));
    for path in programs.chain(profile.about.settings.iter().map(|path| path.0.clone())) {
        let _ = write!(
            inputs,
            "{path:?} {:?}",
            path.metadata().ok().map(|file| (file.ino(), file.ctime(), file.ctime_nsec()))
        );
    }
    let is_watched =
        |name: &str| profile.about.variables.iter().any(|start| name.to_uppercase().starts_with(start));
    let variables = std::env::vars_os().filter(|(name, _)| is_watched(&name.to_string_lossy()));
    let _ = write!(inputs, "{:?}", variables.collect::<std::collections::BTreeMap<_, _>>());
    digest(inputs.as_bytes(), 16)
}

/// What the script prints, without the values of secrets. Asking a tool takes longer than all the rest of a start.
fn lines(profile: &Written, script: &str, untrusted: &[PathBuf]) -> Result<String> {
    let (path, key) =
        (state_directory("profiles")?.join(&profile.name), fingerprint(profile, script, untrusted));
    if let Some(kept) = std::fs::read_to_string(&path).unwrap_or_default().strip_suffix(&key) {
        return Ok(kept.into());
    }
    let without_value = |line: &str| match line.starts_with("secret ") {
        true => line.split(' ').take(3).collect::<Vec<_>>().join(" ") + "\n",
        false => format!("{line}\n"),
    };
    let lines: String = run(script, untrusted)?.lines().map(without_value).collect();
    // The key comes last, so a file that is cut short is not used.
    let _ = std::fs::write(path, format!("{lines}{key}"));
    Ok(lines)
}

/// The value that the profile's script prints for a secret.
pub fn secret(profile: &str, name: &str) -> Result<String> {
    let printed = run(&Written::read(profile)?.about.discover.unwrap_or_default(), &[])?;
    let value =
        printed.lines().find_map(|line| line.strip_prefix(&format!("secret {name} "))?.split_once(' '));
    Ok(value.ok_or("the profile no longer finds that secret")?.1.into())
}

pub(super) fn destination(url: &str) -> Result<Destination> {
    if !url.starts_with("https://") && !url.starts_with("http://")
        || url.split('/').nth(2).is_some_and(|host| host.contains('@'))
    {
        return Err("a registry must be an http or https URL, with no password in it".into());
    }
    Ok(Destination::parse_leniently(url)?)
}

pub(super) fn add(
    profile: &Written,
    policy: &mut Policy,
    found: &mut Found,
    untrusted: &[PathBuf],
) -> Result<()> {
    let Some(script) = &profile.about.discover else { return Ok(()) };
    let (network, has_host) = (&mut policy.network, policy.image.is_none());
    let mut files = std::collections::BTreeMap::<_, String>::new();
    for line in lines(profile, script, untrusted)?.lines() {
        let (verb, rest) = line.split_once(' ').unwrap_or((line, ""));
        let (first, second) = rest.split_once(' ').unwrap_or((rest, ""));
        match verb {
            "registry" => {
                let hosts = destination(rest)?.rule();
                network.allow.push(format!("GET,HEAD {hosts}").parse()?);
                network.internal.push(hosts);
            }
            "secret" => {
                let source = Source::Command(format!(
                    "{} profile secret {} {first}",
                    quoted(&Program::own()?.path),
                    profile.name
                ));
                let secret: Secret = format!("{first}@{}", destination(second)?.host).parse()?;
                network.secret_from.insert(0, SecretSource { name: secret.name.clone(), source });
                network.secrets.push(secret);
            }
            "authority" => network.upstream_ca.push(rest.parse()?),
            "set" => found.variables.push(rest.parse()?),
            "read" => found.paths.extend(has_host.then(|| rest.into())),
            "point" => found.variables.extend(has_host.then(|| rest.parse()).transpose()?),
            "hide" => policy.files.hide.push(PolicyPath(rest.into())),
            "cache" => policy.home.caches.push(rest.parse()?),
            "file" => writeln!(files.entry(first.parse()?).or_default(), "{second}")?,
            _ => {
                return Err(format!(
                    "its script printed a line that starts with `{}`",
                    printable(verb.as_bytes(), 20)
                )
                .into());
            }
        }
    }
    // Two toolchains may each have lines for one file, such as `.netrc`.
    for (path, text) in files {
        policy.home.files.entry(path).or_default().push_str(&text);
    }
    Ok(())
}
