//! `cofferdam profile`.

use clap::{Args, FromArgMatches, Subcommand};
use cofferdam_options::options::PolicyOptions;
use cofferdam_options::print;
use cofferdam_options::profiles::{self, Written};
use cofferdam_policy::printable;
use serde_json::{Value, json};

use crate::Status;

#[derive(Subcommand)]
pub enum Command {
    /// List the profiles
    Ls {
        /// Report as JSON
        #[arg(long)]
        json: bool,
    },
    /// Print the policy that a profile adds on this machine
    Show {
        name: String,
        /// Report as JSON
        #[arg(long)]
        json: bool,
    },
    /// Print a secret that a profile finds in your settings
    #[command(hide = true)]
    Secret { profile: String, name: String },
}

/// Those that can be read. The faults in the others are told.
pub fn all() -> Vec<Written> {
    profiles::names().keys().filter_map(|name| Written::read(name).map_err(print::note).ok()).collect()
}

fn facts(Written { name, file, about, .. }: &Written) -> [String; 4] {
    let kind = match () {
        () if !about.command.is_empty() => "agent",
        () if !about.markers.is_empty() => "toolchain",
        () => "other",
    };
    let source = file.as_deref().map_or("built in".into(), cofferdam_state::quoted);
    [name.clone(), kind.into(), source, printable(about.description.as_bytes(), 200)]
}

pub fn run(command: Command) -> Status {
    match command {
        Command::Ls { json: false } => {
            print::table(["NAME", "KIND", "SOURCE", "DESCRIPTION"], all().iter().map(facts))?
        }
        Command::Ls { json: true } => {
            let describe = |[name, kind, source, description]: [String; 4]| json!({ "name": name, "kind": kind, "source": source, "description": description });
            print::line(all().iter().map(facts).map(describe).collect::<Value>())?;
        }
        Command::Show { name, json } => {
            let flags = PolicyOptions::augment_args(clap::Command::new("show")).try_get_matches_from([
                "show",
                "--profile",
                &name,
            ])?;
            return crate::policy::show(PolicyOptions::from_arg_matches(&flags)?.resolve()?, json);
        }
        Command::Secret { profile, name } => print::line(profiles::secret(&profile, &name)?)?,
    }
    Ok(0)
}
