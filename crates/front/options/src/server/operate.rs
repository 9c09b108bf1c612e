//! The arguments of `cofferdam tenant`, `drain`, `backup` and `restore`.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use cofferdam_policy::Timeout;
use cofferdam_state::check_name;

use crate::paths::path;

#[derive(Args)]
pub struct Tenant {
    #[command(subcommand)]
    pub command: TenantCommand,
}

#[derive(Subcommand)]
pub enum TenantCommand {
    /// List the server's tenants, and what each has
    Ls {
        /// Report as JSON
        #[arg(long)]
        json: bool,
    },
    /// Remove a tenant's keys, sandboxes, snapshots, templates and caches, for good
    Rm {
        #[arg(value_parser = check_name)]
        tenant: String,
        /// From a fleet, in the namespace of the current Kubernetes context
        #[arg(long)]
        kubernetes: bool,
        /// How long to wait for the fleet's nodes
        #[arg(long, value_name = "DURATION", default_value = "2m", requires = "kubernetes")]
        wait: Timeout,
    },
}

#[derive(Args)]
pub struct Drain {
    /// Let the sandboxes run for this long first
    #[arg(long, value_name = "DURATION")]
    pub deadline: Option<Timeout>,
    /// Take sandboxes again, as the server does by itself after a reboot
    #[arg(long, conflicts_with = "deadline")]
    pub cancel: bool,
}

#[derive(Args)]
pub struct Backup {
    #[arg(value_parser = path())]
    pub file: PathBuf,
}
