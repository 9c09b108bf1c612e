//! Many servers as one, on Kubernetes, which has the membership, the tenants and the election.
//!
//! A *node* is a server that publishes a report in its Lease. A *gateway* watches those, checks keys, and passes
//! requests on. The *controller* rotates the hosts. None of them calls Kubernetes on behalf of a request.

mod cluster;
mod controller;
mod gateway;
mod keys;
mod member;
mod node;
mod objects;
mod protocol;
mod view;

pub use controller::{Action, ControllerSettings, Rules, controller};
pub use gateway::{GatewaySettings, gateway};
pub use keys::ClusterKeys;
pub(crate) use member::Member;
pub use member::Membership;
pub(crate) use node::join;
pub(crate) use protocol::{Vouched, answer};
