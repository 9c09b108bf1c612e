//! The flags of `cofferdam gateway` and `cofferdam controller`.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, ValueEnum};
use cofferdam_policy::{Isolation, Timeout};

use super::listen::ListenOptions;
use crate::paths::path;

#[derive(Args)]
pub struct Gateway {
    #[command(flatten)]
    pub door: ListenOptions,
    /// The certificate that it shows to nodes, in PEM
    #[arg(long, value_name = "FILE", value_parser = path())]
    pub client_cert: PathBuf,
    /// Its key
    #[arg(long, value_name = "FILE", value_parser = path())]
    pub client_key: PathBuf,
    /// The authority of the certificates of nodes that are given one with --tls-cert
    #[arg(long, value_name = "FILE", value_parser = path())]
    pub node_ca: Option<PathBuf>,
    /// The nodes have an object store, so follow what moves between them
    #[arg(long)]
    pub with_store: bool,
    /// The tier for a Tenant that names none
    #[arg(long, value_name = "TIER", default_value = "microvm")]
    pub isolation: Isolation,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Action {
    /// The node makes its --reboot-sentinel
    Reboot,
    /// The Node is left cordoned, empty and labelled
    Replace,
}

#[derive(Args)]
pub struct Controller {
    /// Rotate a host that was booted this long ago
    #[arg(long, value_name = "DURATION", default_value = "7d", value_parser = host_age)]
    pub max_host_age: Duration,
    /// Do not rotate one that is younger, unless it is tainted
    #[arg(long, value_name = "DURATION", default_value = "1h")]
    pub min_host_age: Timeout,
    /// How long the sandboxes on a host have to finish
    #[arg(long, value_name = "DURATION", default_value = "1h")]
    pub drain_deadline: Timeout,
    /// The most hosts that are rotated at once, besides the tainted
    #[arg(long, value_name = "N", default_value = "1")]
    pub max_rotating: usize,
    /// What follows a drain; a tainted host is always replaced
    #[arg(long, value_enum, default_value = "reboot")]
    pub action: Action,
    /// The image of the Pods that make `kubectl drain` wait
    #[arg(long, value_name = "IMAGE")]
    pub guard_image: String,
    /// Another replica takes over once the leader has been silent for this long
    #[arg(long, value_name = "DURATION", default_value = "20s", value_parser = lease_time)]
    pub lease_duration: Duration,
    /// The nodes have an object store, so move what is saved off a node that is going
    #[arg(long)]
    pub with_store: bool,
}

pub(super) fn host_age(text: &str) -> Result<Duration, String> {
    let time = text.parse::<Timeout>().map_err(|error| error.to_string())?.duration();
    (time >= Duration::from_mins(30))
        .then_some(time)
        .ok_or_else(|| "it is at least 30m; give a unit, as in 7d".into())
}

pub(super) fn lease_time(text: &str) -> Result<Duration, String> {
    let time = text.parse::<Timeout>().map_err(|error| error.to_string())?.duration();
    (4..=300).contains(&time.as_secs()).then_some(time).ok_or_else(|| "it is from 4s to 5m".into())
}
