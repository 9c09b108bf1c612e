//! `cofferdam key`.

use clap::{Args, Subcommand};
use cofferdam_api::{Key, Keys};
use cofferdam_broker::Store;
use cofferdam_fleet::ClusterKeys;
use cofferdam_options::print;
use cofferdam_state::check_name;
use serde_json::{Value, json};

use crate::Status;

#[derive(Args)]
pub struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// A fleet's keys, in the namespace of the current Kubernetes context
    #[arg(long, global = true)]
    kubernetes: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Print a new key, which is not shown again
    Create {
        /// Whose sandboxes and quotas it stands for
        #[arg(value_parser = check_name)]
        tenant: String,
    },
    /// List the keys' ids and tenants
    Ls {
        /// Report as JSON
        #[arg(long)]
        json: bool,
    },
    /// Refuse a key from now on
    Revoke {
        /// Its id, or the key
        key: String,
    },
}

pub fn run(Arguments { command, kubernetes }: Arguments) -> Status {
    let store: Box<dyn Keys> = if kubernetes { Box::new(ClusterKeys) } else { Box::new(Store::open()?) };
    match command {
        Command::Create { tenant } => print::line(store.create_key(&tenant)?)?,
        Command::Ls { json: true } => {
            let describe =
                |Key { id, tenant, created }| json!({ "id": id, "tenant": tenant, "created": created });
            print::line(store.keys()?.into_iter().map(describe).collect::<Value>())?;
        }
        Command::Ls { .. } => print::table(
            ["ID", "TENANT", "CREATED"],
            store.keys()?.into_iter().map(|key| [key.id, key.tenant, key.created]),
        )?,
        Command::Revoke { key } => store.revoke_key(&key)?,
    }
    Ok(0)
}
