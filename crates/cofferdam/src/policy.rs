//! `cofferdam policy`.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use clap::Subcommand;
use cofferdam_policy::{Destination, Egress, Policy, Refusal, Route};
use cofferdam_runtime::{Step, status};
use serde_json::json;

use crate::options::{PolicyOptions, load, located};
use crate::{Status, print};

const TEMPLATE: &str = include_str!("template.toml");

#[derive(Subcommand)]
pub enum Command {
    /// Write a commented policy that allows nothing
    Init {
        /// A file that does not exist yet, or - for standard output
        #[arg(default_value = "cofferdam.toml")]
        file: PathBuf,
    },
    /// Check a policy file; exits with 125 if it has a fault
    Check {
        file: PathBuf,
        /// Report as JSON
        #[arg(long)]
        json: bool,
    },
    /// Print the policy that a file and flags add up to, with the default limits
    Show {
        /// The same as --policy
        #[arg(conflicts_with = "policy")]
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
        #[arg(value_parser = Destination::parse_leniently)]
        destination: Destination,
        /// Report as JSON
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        options: PolicyOptions,
    },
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
        Command::Check { file, json } => check(&file, json),
        Command::Show { file, json, mut options } => {
            options.policy = options.policy.or(file);
            show(options.resolve()?, json)
        }
        Command::Why { destination, json, options } => why(&options.resolve()?, &destination, json),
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

fn check(path: &Path, json: bool) -> Status {
    let file = path.to_string_lossy();
    match (load(path)?, json) {
        (Ok(_), false) => print::line(format_args!("{file} is a valid policy"))?,
        (Ok(_), true) => print::line(json!({ "file": file, "valid": true, "errors": [] }))?,
        (Err(fault), _) => {
            if json {
                let error = json!({ "line": fault.line, "column": fault.column, "message": fault.message });
                print::line(json!({ "file": file, "valid": false, "errors": [error] }))?;
            }
            print::note(located(path, &fault));
            return Ok(status::NEVER_STARTED);
        }
    }
    Ok(0)
}

fn show(mut policy: Policy, json: bool) -> Status {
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

fn why(policy: &Policy, destination: &Destination, json: bool) -> Status {
    let decision = Egress::new(&policy.network).decide(destination);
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
            "rule": permit.map(|permit| &permit.rule),
            "address": address,
            "remedy": remedy,
        }))?,
        Ok(permit) => {
            let route = address
                .map_or("if it resolves to a public address".into(), |address| format!("at {address}"));
            print::line(format_args!("{destination} is allowed by the rule `{}`, {route}", permit.rule))?;
        }
        Err(refusal) => {
            print::line(format_args!(
                "{destination} is denied: {refusal}; to permit it, add {}",
                remedy.unwrap_or_default()
            ))?;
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
        assert_eq!((policy.network.allow.len(), policy.limits.pids.unwrap().count()), (2, 512));
    }
}
