//! `cofferdam gateway` and `cofferdam controller`.

use cofferdam_fleet as fleet;
use cofferdam_fleet::{ControllerSettings, GatewaySettings, Rules};
use cofferdam_frontend::Tls;
use cofferdam_jail::{Filter, Hearer, Profile, enforce_filter};
use cofferdam_options::server::fleet::{Action, Controller, Gateway};
use cofferdam_wire::Step;

use crate::Status;
use crate::serve::listen_settings;

pub fn gateway(arguments: Gateway) -> Status {
    // No thread has started yet, so all inherit the filter.
    rustix::thread::set_no_new_privs(true).step("confine the gateway")?;
    enforce_filter(
        Profile { filter: Filter::Gateway, refuse_set_id: false, refuse_root: false },
        Hearer::Nobody,
    )?;
    fleet::gateway(GatewaySettings {
        door: listen_settings(arguments.door),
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
