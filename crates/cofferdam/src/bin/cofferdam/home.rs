//! `cofferdam home`.

use clap::Subcommand;
use cofferdam_options::print;
use cofferdam_policy::printable;
use cofferdam_state::homes::Home;
use serde_json::{Value, json};

use crate::Status;

#[derive(Subcommand)]
pub enum Command {
    /// List the lasting homes
    Ls {
        /// Report as JSON
        #[arg(long)]
        json: bool,
    },
    /// Remove homes, with the history, caches and logins in them
    Rm {
        #[arg(value_name = "NAME", required = true)]
        names: Vec<String>,
    },
}

fn last_used(home: &Home) -> Option<String> {
    home.last_used().map(|time| humantime::format_rfc3339_seconds(time).to_string())
}

pub fn run(command: Command) -> Status {
    match command {
        Command::Ls { json: true } => {
            let describe = |home: &Home| {
                let path = home.files().to_string_lossy().into_owned();
                json!({ "name": home.name, "bytes": home.bytes(), "used": last_used(home), "workspace": home.workspace(), "path": path })
            };
            print::line(Home::list()?.iter().map(describe).collect::<Value>())?;
        }
        Command::Ls { json: false } => {
            let row = |home: &Home| {
                let workspace = printable(home.workspace().unwrap_or("-").as_bytes(), 300);
                [home.name.clone(), print::size(home.bytes()), last_used(home).unwrap_or_default(), workspace]
            };
            print::table(["NAME", "SIZE", "USED", "WORKSPACE"], Home::list()?.iter().map(row))?;
        }
        Command::Rm { names } => {
            names.iter().try_for_each(|name| Home::remove(name))?;
            // A microVM's disk may have a copy.
            cofferdam_tiers::prune_mirrors();
        }
    }
    Ok(0)
}
