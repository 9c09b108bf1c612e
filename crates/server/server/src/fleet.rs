//! `cofferdam gateway` and `cofferdam controller`.

use cofferdam_fleet as fleet;
use cofferdam_fleet::{ControllerSettings, GatewaySettings, Rules};
use cofferdam_frontend::Tls;
use cofferdam_options::server::fleet::{Action, Controller, Gateway};

use crate::Status;
use crate::serve::listen_settings;

pub fn gateway(arguments: Gateway) -> Status {
    fleet::gateway(GatewaySettings {
        door: listen_settings(arguments.door),
        identity: Tls { certificates: arguments.client_cert, key: arguments.client_key },
        nodes: arguments.node_ca,
        has_store: arguments.with_store,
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
        has_store: arguments.with_store,
    })?;
    Ok(0)
}
