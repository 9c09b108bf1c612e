//! The server's commands. `cofferdam` needs their flags too, for its help, its man pages and its completions.

pub mod fleet;
pub mod key;
pub mod listen;
pub mod operate;
pub mod serve;

// With `defer`, a doc comment on a struct of arguments would replace its command's.
#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Serve E2B's API to several tenants
    Serve(Box<serve::Arguments>),
    /// Create, list and revoke the server's keys
    Key(key::Arguments),
    /// List and remove the server's tenants
    Tenant(operate::Tenant),
    /// Have the server take no new sandbox, and save those that it has
    Drain(operate::Drain),
    /// Write the server's keys, sandboxes, templates, images and logs to one file, while it runs
    Backup(operate::Backup),
    /// Fill an empty state directory from such a file
    Restore(operate::Backup),
    /// Serve the same API in front of a fleet of servers on Kubernetes
    Gateway(fleet::Gateway),
    /// Rotate a fleet's hosts when they are old, vulnerable or tainted
    Controller(fleet::Controller),
}
