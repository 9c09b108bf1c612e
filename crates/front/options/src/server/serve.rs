//! The flags of `cofferdam serve`.

use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgGroup, Args};
use cofferdam_policy::{Size, Timeout};

use super::fleet::{host_age, lease_time};
use super::listen::ListenOptions;
use crate::options::PolicyOptions;
use crate::paths::path;

#[derive(Args)]
#[command(mut_arg("isolation", |argument| argument.help("The tier: container, gvisor or microvm [default: microvm]")))]
#[command(mut_arg("workspace_mode", |argument| argument.hide(true)))]
#[command(mut_arg("terminal", |argument| argument.hide(true)))]
#[command(mut_arg("memory", |argument| argument.help("The most memory for a sandbox [default: 512MiB, and up to 8GiB on request]")))]
#[command(mut_arg("disk", |argument| argument.help("Data written [default: 4GiB; but for a microVM, no more than 3/4 of its memory]")))]
#[command(group(ArgGroup::new("rotated").args(["max_host_age", "node"])))]
pub struct Arguments {
    #[command(flatten)]
    pub door: ListenOptions,
    /// Start even if the host's kernel is known to be vulnerable
    #[arg(long)]
    pub allow_unpatched_host: bool,
    /// A template with a policy of its own, which names its image
    #[arg(long, value_name = "NAME=POLICY")]
    pub template: Vec<String>,
    /// The tenants' allowlists and quotas, in TOML; SIGHUP reads it again
    #[arg(long, value_name = "FILE", value_parser = path())]
    pub tenants: Option<PathBuf>,
    /// The most sandboxes, of all tenants together
    #[arg(long, value_name = "N")]
    pub max_sandboxes: Option<u64>,
    /// The most that their memory limits may add up to
    #[arg(long, value_name = "SIZE")]
    pub max_memory: Option<Size>,
    /// Run microVMs without KVM, which is slow and no security boundary
    #[arg(long)]
    pub emulate: bool,
    /// Drain once the host was booted this long ago, or at once if it is tainted
    #[arg(long, value_name = "DURATION", value_parser = host_age)]
    pub max_host_age: Option<Duration>,
    /// How long the sandboxes then have to finish
    #[arg(long, value_name = "DURATION", default_value = "1h", requires = "max_host_age")]
    pub drain_deadline: Timeout,
    /// Make this file once the host is drained and is to be rebooted
    #[arg(long, value_name = "FILE", requires = "rotated", value_parser = path())]
    pub reboot_sentinel: Option<PathBuf>,
    /// Merge in these advisories every hour, as `doctor --update` does
    #[arg(long, value_name = "FILE|URL", value_parser = path())]
    pub advisory_feed: Option<PathBuf>,
    /// Judge the host by the proc, etc, run and var/lib beneath DIR
    #[arg(long, value_name = "DIR", value_parser = path())]
    pub host_root: Option<PathBuf>,
    /// Join a fleet on Kubernetes, as this Node
    #[arg(long, value_name = "NAME", requires = "gateway_ca", conflicts_with_all = ["tenants", "drain_deadline"])]
    pub node: Option<String>,
    /// The authority of the gateways' certificates
    #[arg(long, value_name = "FILE", requires = "node", value_parser = path())]
    pub gateway_ca: Option<PathBuf>,
    /// The node counts as lost once it has been silent for this long
    #[arg(long, value_name = "DURATION", default_value = "20s", value_parser = lease_time, requires = "node")]
    pub lease_duration: Duration,
    /// Keep the node's paused sandboxes, snapshots and templates in this S3 bucket too, as https://HOST/BUCKET
    #[arg(long, value_name = "URL", requires = "node")]
    pub store: Option<String>,
    #[command(flatten)]
    pub options: PolicyOptions,
}
