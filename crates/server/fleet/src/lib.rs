//! Many servers as one, on Kubernetes: gateways in front of the nodes, and a controller that rotates their hosts.

pub mod cluster;
mod controller;
mod gateway;
pub mod keys;
pub mod objects;
mod protocol;
mod view;

pub use controller::{Action, ControllerSettings, Rules, controller};
pub use gateway::{GatewaySettings, gateway};
pub use keys::ClusterKeys;
