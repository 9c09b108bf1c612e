//! Many servers as one, on Kubernetes: gateways in front of the nodes, and a controller that rotates their hosts.

pub mod cluster;
mod controller;
pub mod copies;
mod gateway;
pub mod keys;
pub mod objects;
mod protocol;
mod removal;
mod view;

pub use controller::{Action, ControllerSettings, Rules, controller};
pub use gateway::{GatewaySettings, gateway};
pub use keys::ClusterKeys;
pub use protocol::{NODE_NAME, fingerprint};
pub use removal::remove_tenant;
