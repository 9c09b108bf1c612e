//! What a sandbox may do: the policy's types, its TOML form, and the egress decision. No I/O.

mod address;
mod compose;
mod destination;
mod egress;
mod entry;
mod home;
mod host;
mod lint;
mod login;
mod network;
mod parse;
mod path;
mod policy;
mod policy_path;
mod profile;
mod refusal;
mod rule;
mod text;
mod units;
mod watch;

pub use address::{is_internal, is_public};
pub use compose::Layers;
pub use destination::Destination;
pub use egress::{Egress, Permit, Route};
pub use entry::Entry;
pub use home::Home;
pub use host::{Host, LOOPBACK_NAME};
pub use login::{Endpoint, Login, SecretSource, Source};
pub use network::{Network, OnDeny, Publish, Secret, UpstreamProxy};
pub use parse::{MAX_FILE_BYTES, ParseError, parse_versioned, toml_text};
pub use path::RequestPath;
pub use policy::{
    Environment, Files, HostRequirements, Isolation, Limits, Policy, Programs, Syscalls, Terminal, Variable,
    Vmm, Workspace, WorkspaceMode, WorkspacePath, defaults,
};
pub use policy_path::{HomePath, PolicyPath};
pub use profile::Profile;
pub use refusal::Refusal;
pub use rule::{Pin, Rule};
pub use text::{InvalidValue, decode, printable};
pub use units::{Age, Cpus, Pids, Size, Timeout};
pub use watch::{Action, AlertRule, RuleSettings, Severity, Trigger, Watch, Webhook};

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() }
}
