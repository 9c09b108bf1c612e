//! `cofferdam create`, and the commands that look at or steer a long-lived sandbox.

use clap::Args;
use cofferdam_options::print;
use cofferdam_policy::{Rule, Timeout, printable};
use cofferdam_supervisor::{Handle, status};
use cofferdam_wire::Result;
use serde_json::Value;

use crate::Status;
use crate::run::LaunchOptions;

#[derive(Args)]
pub struct Create {
    #[command(flatten)]
    launch: LaunchOptions,
    /// Print what `inspect --json` would, in place of the id
    #[arg(long)]
    json: bool,
}

#[derive(Args)]
pub struct List {
    /// Print only the ids
    #[arg(long, short, conflicts_with = "json")]
    quiet: bool,
    /// Report as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Args)]
pub struct Inspect {
    /// A name or an id
    sandbox: String,
    /// Report as JSON, with the policy
    #[arg(long)]
    json: bool,
}

#[derive(Args)]
pub struct Named {
    /// Names or ids
    #[arg(value_name = "SANDBOX", required = true)]
    sandboxes: Vec<String>,
}

#[derive(Args)]
pub struct Remove {
    #[command(flatten)]
    named: Named,
    /// Kill it at once, even if it does not answer; a microVM then copies nothing back
    #[arg(long, short)]
    force: bool,
}

#[derive(Args)]
pub struct Revoke {
    /// A name or an id
    sandbox: String,
    /// As for --allow
    #[arg(value_name = "HOST[:PORT]")]
    rule: Rule,
}

#[derive(Args)]
pub struct Grant {
    #[command(flatten)]
    what: Revoke,
    /// How long, such as 90s or 10m
    #[arg(long = "for", value_name = "DURATION")]
    time: Timeout,
}

#[derive(Args)]
pub struct Extend {
    /// A name or an id
    sandbox: String,
    /// How much later it is to end, such as 90m or 8h
    #[arg(long, value_name = "DURATION")]
    by: Timeout,
    /// Report as JSON
    #[arg(long)]
    json: bool,
}

pub fn create(Create { launch, json }: Create) -> Status {
    let quiet = launch.quiet;
    let (sandbox, notices) = Handle::create(&launch.into_spec(Vec::new())?)?;
    notices.iter().filter(|_| !quiet).for_each(print::note);
    print::line(if json { sandbox.inspect()?.to_string() } else { sandbox.id().into() })?;
    Ok(0)
}

fn text(value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::String(text) => printable(text.as_bytes(), 300),
        Value::Array(items) if items.is_empty() => "-".into(),
        Value::Array(items) => items.iter().map(text).collect::<Vec<_>>().join(", "),
        Value::Object(fields) => {
            fields.iter().map(|(key, value)| format!("{key}={}", text(value))).collect::<Vec<_>>().join(" ")
        }
        other => other.to_string(),
    }
}

pub fn list(List { quiet, json }: &List) -> Status {
    let (all, faults) = Handle::list()?;
    faults.iter().for_each(print::note);
    // One may end meanwhile.
    let facts = || all.iter().flat_map(Handle::glance);
    match (quiet, json) {
        (true, _) => all.iter().try_for_each(|sandbox| print::line(sandbox.id()))?,
        (_, true) => print::line(all.iter().flat_map(Handle::inspect).collect::<Value>())?,
        // A server's sandboxes have a tenant, and no workspace.
        _ if all.iter().any(|sandbox| sandbox.tenant().is_some()) => print::table(
            ["ID", "NAME", "STATE", "TIER", "MODE", "EXPIRES", "TENANT", "SNAPSHOTS", "WORKSPACE"],
            facts().map(|facts| {
                [
                    "id",
                    "name",
                    "state",
                    "isolation",
                    "workspace_mode",
                    "expires",
                    "tenant",
                    "snapshots",
                    "workspace",
                ]
                .map(|key| text(&facts[key]))
            }),
        )?,
        _ => print::table(
            ["ID", "NAME", "STATE", "TIER", "MODE", "EXPIRES", "SNAPSHOTS", "WORKSPACE"],
            facts().map(|facts| {
                ["id", "name", "state", "isolation", "workspace_mode", "expires", "snapshots", "workspace"]
                    .map(|key| text(&facts[key]))
            }),
        )?,
    }
    Ok(0)
}

pub fn inspect(Inspect { sandbox, json }: &Inspect) -> Status {
    let facts = Handle::find(sandbox)?.inspect()?;
    if *json {
        print::line(facts)?;
        return Ok(0);
    }
    for (key, value) in
        facts.as_object().into_iter().flatten().filter(|(key, value)| *key != "policy" && !value.is_null())
    {
        let Value::Object(fields) = value else {
            print::line(format_args!("{key:<18} {}", text(value)))?;
            continue;
        };
        print::line(key)?;
        for (key, value) in fields.iter().filter(|(_, value)| !value.is_null()) {
            let size = key.strip_suffix("_bytes").zip(value.as_u64().map(print::size));
            let (key, value) = size.unwrap_or_else(|| (key, text(value)));
            print::line(format_args!("  {key:<16} {value}"))?;
        }
    }
    Ok(0)
}

impl Named {
    /// One that fails does not spare the others. `act` gives a sandbox's last status and lines.
    pub fn each(&self, act: impl Fn(&Handle) -> Result<(u8, Vec<String>)>) -> Status {
        self.each_name(|name| act(&Handle::find(name)?))
    }

    fn each_name(&self, act: impl Fn(&str) -> Result<(u8, Vec<String>)>) -> Status {
        let one = |name: &String| match act(name) {
            Ok((status, lines)) => {
                lines.iter().for_each(print::note);
                if status == status::FAILED_AFTER_START { status } else { 0 }
            }
            Err(failure) => {
                print::note(failure);
                status::NEVER_STARTED
            }
        };
        Ok(self.sandboxes.iter().map(one).max().unwrap_or(0))
    }
}

pub fn remove(Remove { named, force }: &Remove) -> Status {
    named.each_name(|name| match Handle::find(name) {
        Ok(sandbox) => {
            refuse_shared_name(name, &sandbox).and_then(|()| tell_of_wait(&sandbox).remove(*force))
        }
        Err(_) if *force => Handle::remove_unreadable(name).map(|()| Default::default()),
        Err(failure) => Err(failure),
    })
}

/// A `run` may be given a name that is taken.
fn refuse_shared_name(name: &str, sandbox: &Handle) -> cofferdam_wire::Result<()> {
    let all = if sandbox.name() == Some(name) { Handle::list()?.0 } else { Vec::new() };
    let Some(other) = all.iter().find(|other| other.name() == Some(name) && other.id() != sandbox.id())
    else {
        return Ok(());
    };
    let cause = format!("both {} and {} have that name", sandbox.id(), other.id());
    Err(cofferdam_wire::Failure::new(format_args!("remove {name}"), cause).remedy("give the id"))
}

pub fn stop(named: &Named) -> Status {
    named.each(|sandbox| tell_of_wait(sandbox).stop())
}

/// For a command that needs the sandbox to itself.
pub fn tell_of_wait(sandbox: &Handle) -> &Handle {
    if sandbox.is_in_use() {
        print::note(format_args!("waiting for another command on {} to finish", sandbox.title()));
    }
    sandbox
}

pub fn extend(Extend { sandbox, by, json }: &Extend) -> Status {
    let sandbox = Handle::find(sandbox)?;
    let expires = humantime::format_rfc3339_seconds(sandbox.extend(by.duration())?).to_string();
    print::line(match json {
        true => serde_json::json!({ "id": sandbox.id(), "expires": expires }).to_string(),
        false => format!("{} now ends at {expires}", sandbox.title()),
    })?;
    Ok(0)
}

pub fn grant(Grant { what, time }: &Grant) -> Status {
    Handle::find(&what.sandbox)?.grant(&what.rule, time.duration())?.iter().for_each(print::note);
    Ok(0)
}

pub fn revoke(Revoke { sandbox, rule }: &Revoke) -> Status {
    Handle::find(sandbox)?.revoke(rule)?.iter().for_each(print::note);
    Ok(0)
}

pub fn watch(sandbox: Option<&str>, json: bool) -> Status {
    let only = sandbox.map(Handle::find).transpose()?;
    let only = only.as_ref().map(Handle::id);
    if json {
        print::line(cofferdam_watch::living(only)?.iter().flat_map(Handle::watch).collect::<Value>())?;
    } else {
        cofferdam_watch::run(only)?;
    }
    Ok(0)
}
