//! `cofferdam allowed`: the hosts to which the user has answered "always".

use std::path::Path;

use clap::Subcommand;
use cofferdam_options::print;
use cofferdam_policy::{Entry, Policy, Rule, WorkspaceMode};
use cofferdam_state::allowed::{self, Allowed, Scope};
use cofferdam_state::quoted;
use cofferdam_wire::{Failure, Result};

use crate::Status;

#[derive(Subcommand)]
pub enum Command {
    /// List them, each with its workspace or profile
    Ls {
        /// Report as JSON
        #[arg(long)]
        json: bool,
    },
    /// Forget a host everywhere; a sandbox that is running keeps it until `revoke`
    Rm {
        #[arg(value_name = "HOST[:PORT]")]
        rule: Rule,
    },
}

/// With no `workspace`, that is the current directory.
pub fn add_to(policy: &mut Policy, workspace: Option<&Path>) -> Result<()> {
    let workspace = workspace
        .unwrap_or(".".as_ref())
        .canonicalize()
        .ok()
        .filter(|_| policy.workspace.mode != WorkspaceMode::None);
    let applies = |allowed: &Allowed| match &allowed.scope {
        Scope::Workspace(path) => Some(path) == workspace.as_ref(),
        Scope::Profile(name) => policy.profiles.contains(name),
    };
    let rules: Vec<_> = allowed::list()?.into_iter().filter(applies).collect();
    policy.network.allow.extend(rules.into_iter().map(|allowed| Entry {
        hosts: allowed.rule,
        requests: None,
        expires: None,
    }));
    Ok(())
}

pub fn run(command: Command) -> Status {
    match command {
        Command::Ls { json: true } => print::line(serde_json::json!(allowed::list()?))?,
        Command::Ls { json: false } => {
            let row = |Allowed { rule, scope }| match scope {
                Scope::Workspace(path) => [rule.to_string(), format!("in {}", quoted(&path))],
                Scope::Profile(name) => [rule.to_string(), format!("with the profile {name}")],
            };
            print::table(["HOST", "WHERE"], allowed::list()?.into_iter().map(row))?;
        }
        Command::Rm { rule } => {
            if allowed::change(|all| all.extract_if(.., |allowed| allowed.rule == rule).count())? == 0 {
                let failure =
                    Failure::new(format_args!("forget {rule}"), "it is not always allowed anywhere");
                return Err(failure.remedy("see `cofferdam allowed ls`").into());
            }
            if !cofferdam_watch::living(None)?.is_empty() {
                print::note(format_args!(
                    "a running sandbox that has {rule} keeps it until `cofferdam revoke SANDBOX {rule}`"
                ));
            }
        }
    }
    Ok(0)
}
