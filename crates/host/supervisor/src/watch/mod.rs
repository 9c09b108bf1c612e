//! Notices a workload's attempts, weighs them by the policy's rules, and tells the operator.

mod courier;
mod denials;
pub(crate) mod escape;
mod rules;
mod sensors;

pub(crate) use courier::Courier;
pub(crate) use denials::AuditFeed;
pub use rules::effective as effective_rules;
pub(crate) use rules::{Alert, Observation, Rules, trigger};
pub(crate) use sensors::{Attempt, Sensors, Sight};
