//! `cofferdam snapshot`, `rollback` and `fork`.

use clap::{Args, Subcommand};
use cofferdam_options::print;
use cofferdam_state::{Depth, Listed, check_name};
use cofferdam_supervisor::Handle;
use serde_json::{Value, json};

use crate::Status;
use crate::sandboxes::tell_of_wait;

#[derive(Subcommand)]
pub enum Command {
    /// Save all that the sandbox can write, and on gVisor and in a microVM, its processes
    Create {
        /// A name or an id
        sandbox: String,
        /// A name for the snapshot
        #[arg(value_parser = check_name)]
        name: String,
        /// Leave the processes out
        #[arg(long)]
        files_only: bool,
    },
    /// List a sandbox's snapshots, oldest first
    Ls {
        /// A name or an id
        sandbox: String,
        /// Report as JSON
        #[arg(long)]
        json: bool,
    },
    /// Remove snapshots
    Rm {
        /// A name or an id
        sandbox: String,
        #[arg(value_name = "NAME", required = true)]
        names: Vec<String>,
    },
}

#[derive(Args)]
struct Restore {
    /// Restore the files, and start with no processes
    #[arg(long)]
    files_only: bool,
    /// As --files-only, with what can be read of files that fail their checksum
    #[arg(long)]
    salvage: bool,
}

#[derive(Args)]
pub struct Rollback {
    /// A name or an id
    sandbox: String,
    /// The snapshot
    #[arg(value_parser = check_name)]
    name: String,
    #[command(flatten)]
    restore: Restore,
}

#[derive(Args)]
pub struct Fork {
    /// A name or an id
    sandbox: String,
    /// The fork's name; with --count, NAME-1 and so on
    #[arg(long, value_parser = check_name)]
    name: Option<String>,
    /// Start from this snapshot [default: the sandbox as it is now]
    #[arg(long, value_name = "NAME", value_parser = check_name)]
    snapshot: Option<String>,
    /// Start this many, which share their memory
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1000))]
    count: Option<u16>,
    #[command(flatten)]
    restore: Restore,
}

impl Restore {
    fn depth(&self) -> Depth {
        match (self.salvage, self.files_only) {
            (true, _) => Depth::Salvage,
            (_, true) => Depth::FilesOnly,
            _ => Depth::Whole,
        }
    }
}

fn tell_of_files(sandbox: &Handle) {
    if !sandbox.tier().has_own_kernel {
        print::note("the container tier keeps files, and not processes; gvisor and microvm keep both");
    }
}

pub fn run(command: Command) -> Status {
    match command {
        Command::Create { sandbox, name, files_only } => {
            let sandbox = Handle::find(&sandbox)?;
            sandbox.snapshot(&name, Restore { files_only, salvage: false }.depth())?;
            (!files_only).then(|| tell_of_files(&sandbox));
        }
        Command::Ls { sandbox, json } => list(Handle::find(&sandbox)?.snapshots(), json)?,
        Command::Rm { sandbox, names } => {
            let sandbox = Handle::find(&sandbox)?;
            names.iter().try_for_each(|name| sandbox.remove_snapshot(name))?;
        }
    }
    Ok(0)
}

fn list(all: Vec<Listed>, json: bool) -> cofferdam_wire::Result<()> {
    let time = |time| humantime::format_rfc3339_seconds(time).to_string();
    if json {
        let describe = |Listed { name, created, has_memory, bytes, fault }| json!({ "name": name, "created": time(created), "memory": has_memory, "bytes": bytes, "fault": fault });
        return print::line(all.into_iter().map(describe).collect::<Value>());
    }
    let row = |Listed { name, created, has_memory, bytes, fault }| {
        [
            name,
            time(created),
            print::size(bytes),
            fault.unwrap_or_else(|| if has_memory { "files and memory" } else { "files" }.into()),
        ]
    };
    print::table(["NAME", "CREATED", "SIZE", "HOLDS"], all.into_iter().map(row))
}

pub fn roll_back(Rollback { sandbox, name, restore }: &Rollback) -> Status {
    let lines = tell_of_wait(&Handle::find(sandbox)?).roll_back(name, restore.depth())?;
    lines.iter().for_each(print::note);
    Ok(0)
}

pub fn fork(Fork { sandbox, name, snapshot, count, restore }: &Fork) -> Status {
    let numbered = |count| {
        (1..=count)
            .map(|number| name.as_ref().map(|name| check_name(&format!("{name}-{number}"))).transpose())
            .collect()
    };
    let (names, sandbox) = (count.map_or_else(|| Ok(vec![name.clone()]), numbered)?, Handle::find(sandbox)?);
    if let Some(snapshot) = snapshot.as_ref().filter(|_| restore.salvage) {
        sandbox.assess_damage(snapshot)?.iter().for_each(print::note);
    }
    sandbox
        .fork(snapshot.as_deref(), restore.depth(), names, None)?
        .iter()
        .try_for_each(|fork| print::line(fork.id()))?;
    (restore.depth() == Depth::Whole).then(|| tell_of_files(&sandbox));
    Ok(0)
}
