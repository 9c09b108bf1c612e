//! `cofferdam policy`.

use std::error::Error;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use clap::Subcommand;
use cofferdam_options::load::{Fault, Loaded, load};
use cofferdam_options::options::PolicyOptions;
use cofferdam_options::paths::path;
use cofferdam_options::print;
use cofferdam_policy::{Destination, Egress, Permit, Policy, Refusal, Route, UpstreamProxy};
use cofferdam_wire::Step;
use serde_json::json;

use crate::Status;

const TEMPLATE: &str = include_str!("template.toml");

#[derive(Subcommand)]
pub enum Command {
    /// Write a commented policy that allows nothing
    Init {
        /// A file that does not exist yet, or - for standard output
        #[arg(default_value = "cofferdam.toml", value_parser = path())]
        file: PathBuf,
    },
    /// Check a policy file; exits with 125 if it has a fault
    Check {
        #[arg(value_parser = path())]
        file: PathBuf,
        /// Exit with 1 if a rule has expired or is too broad
        #[arg(long)]
        strict: bool,
        /// Report as JSON
        #[arg(long)]
        json: bool,
    },
    /// Print the policy that a file and flags add up to, with the default limits
    Show {
        /// The same as --policy
        #[arg(conflicts_with = "policy", value_parser = path())]
        file: Option<PathBuf>,
        /// Report as JSON
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        options: PolicyOptions,
    },
    /// Say whether a destination is allowed, and why; exits with 1 if it is not
    Why {
        /// HOST, HOST:PORT or a URL; no port means 443
        destination: String,
        /// Ask about a request with this method [default: GET, if there is a path]
        #[arg(long)]
        method: Option<String>,
        /// Report as JSON
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        options: PolicyOptions,
    },
    /// Print the system call filter in effect, or convert to or from an OCI seccomp profile
    Seccomp(crate::seccomp::Arguments),
    /// Print the JSON Schema of a policy, for editors
    Schema {
        /// Accepted for uniformity: a schema is always JSON
        #[arg(long)]
        json: bool,
    },
}

pub fn run(command: Command) -> Status {
    match command {
        Command::Init { file } => init(&file),
        Command::Check { file, strict, json } => check(&file, json, strict),
        Command::Seccomp(arguments) => crate::seccomp::run(arguments),
        Command::Show { file, json, mut options } => {
            options.policy = options.policy.or(file);
            show(options.resolve()?, json)
        }
        Command::Why { destination, method, json, options } => {
            why(&options.resolve()?, &destination, method.as_deref(), json)
        }
        Command::Schema { .. } => {
            print::line(format_args!("{:#}", Policy::schema().as_value()))?;
            Ok(0)
        }
    }
}

fn init(path: &Path) -> Status {
    if path == "-" {
        print::line(TEMPLATE.trim_end())?;
        return Ok(0);
    }
    let written = File::create_new(path).and_then(|mut file| file.write_all(TEMPLATE.as_bytes()));
    written
        .step(format_args!("write {}", path.display()))
        .map_err(|error| error.remedy("name a new file, or - to print it"))?;
    print::note(format_args!("wrote {0}; use it with `cofferdam run --policy {0}`", path.display()));
    Ok(0)
}

fn check(path: &Path, json: bool, is_strict: bool) -> Status {
    let loaded = load(path).and_then(|Loaded { policy, .. }| {
        cofferdam_blueprint::narrowing::filter(&policy, cofferdam_tiers::capabilities(policy.isolation))?;
        Ok(policy)
    });
    let warnings = loaded.as_ref().map(Policy::warnings).unwrap_or_default();
    if json {
        let describe = |error: &(dyn Error + 'static)| match error.downcast_ref() {
            Some(Fault { file, error }) => {
                json!({ "file": file.to_string_lossy(), "line": error.line, "column": error.column, "message": error.message })
            }
            None => json!({ "message": error.to_string() }),
        };
        let errors: Vec<_> =
            loaded.as_ref().err().map(|error| describe(error.as_ref())).into_iter().collect();
        print::line(
            json!({ "file": path.to_string_lossy(), "valid": errors.is_empty(), "errors": errors, "warnings": warnings }),
        )?;
    }
    loaded?;
    if !json {
        warnings.iter().for_each(|warning| print::note(format_args!("warning: {warning}")));
        print::line(format_args!("{} is a valid policy", path.display()))?;
    }
    Ok(u8::from(is_strict && !warnings.is_empty()))
}

pub fn show(mut policy: Policy, json: bool) -> Status {
    if let Some(UpstreamProxy::At { credentials: Some(credentials), .. }) = &mut policy.network.upstream_proxy
    {
        *credentials = "HIDDEN".into();
    }
    let asked: std::collections::HashSet<_> = policy.to_toml()?.lines().map(String::from).collect();
    policy.limits = policy.effective_limits();
    // Written out, a default limit would become one that the host must enforce.
    let line = |line: &str| {
        if asked.contains(line) { format!("{line}\n") } else { format!("# {line} (the default)\n") }
    };
    let text = if json {
        serde_json::to_string_pretty(&policy)?
    } else {
        policy.to_toml()?.lines().map(line).collect()
    };
    print::line(text.trim_end())?;
    Ok(0)
}

fn why(policy: &Policy, target: &str, method: Option<&str>, json: bool) -> Status {
    let (destination, egress) = (&Destination::parse_leniently(target)?, Egress::new(&policy.network));
    let rest = target
        .split_once("://")
        .map_or(target, |(_, rest)| rest)
        .split(['?', '#'])
        .next()
        .unwrap_or_default();
    let path = rest.find('/').map(|start| &rest[start..]).or(method.map(|_| "/"));
    let method = method.unwrap_or("GET").to_ascii_uppercase();
    let decision = egress.decide(destination).and_then(|permit| match path {
        Some(path) => egress.decide_request(destination, &method, path).map(|_| permit),
        None => Ok(permit),
    });
    // Rules about requests are named whole.
    let rule = |permit: &Permit| {
        let about_requests = policy
            .network
            .allow
            .iter()
            .filter(|entry| entry.hosts == permit.rule && entry.requests.is_some());
        let names: Vec<_> = about_requests.map(ToString::to_string).collect();
        if names.is_empty() { vec![permit.rule.to_string()] } else { names }
    };
    let (permit, refusal) = (decision.as_ref().ok(), decision.as_ref().err());
    let remedy = refusal.and_then(|refusal| refusal.remedy(destination));
    let address =
        permit.and_then(|permit| if let Route::Fixed(address) = permit.route { Some(address) } else { None });
    match &decision {
        _ if json => print::line(json!({
            "host": destination.host,
            "port": destination.port,
            "allowed": permit.is_some(),
            "reason": refusal.map_or("allowed-by-rule", Refusal::code),
            "rule": permit.map(|permit| rule(permit).join(" or ")),
            "address": address,
        "inspected": permit.map(|permit| permit.inspects),
            "remedy": remedy,
        }))?,
        Ok(permit) => {
            let route = address
                .map_or("if it resolves to a public address".into(), |address| format!("at {address}"));
            let inspection =
                if permit.inspects { "; the proxy reads each request, for its rules or secrets" } else { "" };
            print::line(format_args!(
                "{destination} is allowed by the rule `{}`, {route}{inspection}",
                rule(permit).join("` or `")
            ))?;
        }
        Err(refusal) => {
            let remedy = remedy.map(|flag| format!("; to permit it, add {flag}")).unwrap_or_default();
            print::line(format_args!("{destination} is denied: {refusal}{remedy}"))?;
        }
    }
    Ok(u8::from(permit.is_none()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_template_is_the_default_policy_and_its_examples_are_valid() {
        assert_eq!(Policy::parse(TEMPLATE.as_bytes()), Ok(Policy::default()));
        let examples = TEMPLATE
            .lines()
            .map(|line| line.strip_prefix("# ").filter(|rest| rest.contains(" = ")).unwrap_or(line));
        let policy = Policy::parse(examples.collect::<Vec<_>>().join("\n").as_bytes()).unwrap();
        assert_eq!((policy.network.allow.len(), policy.limits.pids.unwrap().count()), (4, 512));
    }
}
