//! The arguments of `cofferdam key`.

use clap::{Args, Subcommand};
use cofferdam_state::check_name;

#[derive(Args)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
    /// A fleet's keys, in the namespace of the current Kubernetes context
    #[arg(long, global = true)]
    pub kubernetes: bool,
}

#[derive(Subcommand)]
pub enum Command {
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
