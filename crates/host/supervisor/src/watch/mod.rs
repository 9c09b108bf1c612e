//! Notices a workload's attempts, weighs them by the policy's rules, and tells the operator.

mod denials;
pub(crate) mod escape;
mod notifier;
mod rules;
mod sensors;

pub(crate) use denials::AuditFeed;
pub(crate) use notifier::Notifier;
pub use rules::effective as effective_rules;
pub(crate) use rules::{Alert, Observation, Rules, trigger};
pub(crate) use sensors::{Attempt, Coverage, Sensors};
