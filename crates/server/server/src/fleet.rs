//! `cofferdam gateway` and `cofferdam controller`.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, ValueEnum};
use cofferdam_fleet as fleet;
use cofferdam_fleet::{ControllerSettings, GatewaySettings, Rules};
use cofferdam_frontend::Tls;
use cofferdam_jail::{Filter, Hearer, Profile, enforce_filter};
use cofferdam_options::paths::path;
use cofferdam_policy::{Isolation, Timeout};
use cofferdam_wire::Step;

use crate::Status;
use crate::serve::DoorOptions;

#[derive(Args)]
pub struct Gateway {
    #[command(flatten)]
    door: DoorOptions,
    /// The certificate that it shows to nodes, in PEM
    #[arg(long, value_name = "FILE", value_parser = path())]
    client_cert: PathBuf,
    /// Its key
    #[arg(long, value_name = "FILE", value_parser = path())]
    client_key: PathBuf,
    /// The authority of the nodes' certificates
    #[arg(long, value_name = "FILE", value_parser = path())]
    node_ca: PathBuf,
    /// The tier for a Tenant that names none
    #[arg(long, value_name = "TIER", default_value = "microvm")]
    isolation: Isolation,
}

#[derive(Clone, Copy, ValueEnum)]
enum Action {
    /// The node makes its --reboot-sentinel
    Reboot,
    /// The Node is left cordoned, empty and labelled
    Replace,
}

#[derive(Args)]
pub struct Controller {
    /// Rotate a host that was booted this long ago
    #[arg(long, value_name = "DURATION", default_value = "7d", value_parser = host_age)]
    max_host_age: Duration,
    /// Do not rotate one that is younger, unless it is tainted
    #[arg(long, value_name = "DURATION", default_value = "1h")]
    min_host_age: Timeout,
    /// How long the sandboxes on a host have to finish
    #[arg(long, value_name = "DURATION", default_value = "1h")]
    drain_deadline: Timeout,
    /// The most hosts that are rotated at once, besides the tainted
    #[arg(long, value_name = "N", default_value = "1")]
    max_rotating: usize,
    /// What follows a drain; a tainted host is always replaced
    #[arg(long, value_enum, default_value = "reboot")]
    action: Action,
    /// The image of the Pods that make `kubectl drain` wait
    #[arg(long, value_name = "IMAGE")]
    guard_image: String,
    /// Another replica takes over once the leader has been silent for this long
    #[arg(long, value_name = "DURATION", default_value = "20s", value_parser = lease_time)]
    lease_duration: Duration,
}

pub fn host_age(text: &str) -> Result<Duration, String> {
    let time = text.parse::<Timeout>().map_err(|error| error.to_string())?.duration();
    (time >= Duration::from_mins(30))
        .then_some(time)
        .ok_or_else(|| "it is at least 30m; give a unit, as in 7d".into())
}

pub fn lease_time(text: &str) -> Result<Duration, String> {
    let time = text.parse::<Timeout>().map_err(|error| error.to_string())?.duration();
    (4..=300).contains(&time.as_secs()).then_some(time).ok_or_else(|| "it is from 4s to 5m".into())
}

pub fn gateway(arguments: Gateway) -> Status {
    // No thread has started yet, so all inherit the filter.
    rustix::thread::set_no_new_privs(true).step("confine the gateway")?;
    enforce_filter(
        Profile { filter: Filter::Gateway, refuse_set_id: false, refuse_root: false },
        Hearer::Nobody,
    )?;
    fleet::gateway(GatewaySettings {
        door: arguments.door.into(),
        identity: Tls { certificates: arguments.client_cert, key: arguments.client_key },
        nodes: arguments.node_ca,
        isolation: arguments.isolation,
    })?;
    Ok(0)
}

pub fn controller(arguments: Controller) -> Status {
    let rules = Rules {
        max_age: arguments.max_host_age,
        min_age: arguments.min_host_age.duration(),
        drain_time: arguments.drain_deadline.duration(),
        max_at_once: arguments.max_rotating,
        action: match arguments.action {
            Action::Reboot => fleet::Action::Reboot,
            Action::Replace => fleet::Action::Replace,
        },
    };
    fleet::controller(ControllerSettings {
        rules,
        guard_image: arguments.guard_image,
        lease_time: arguments.lease_duration,
    })?;
    Ok(0)
}
