//! The `[profile]` table, which only a profile has. It says what to look for on the machine.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::network::Secret;
use crate::policy_path::PolicyPath;

/// What a profile finds on this machine. A policy given with `--policy` cannot have it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table, `[profile]`")]
pub struct Profile {
    pub description: String,
    /// For an agent: its program, and the arguments that go before the caller's.
    pub command: Vec<String>,
    /// For a toolchain: `cofferdam agent` adds it if the workspace has one of these files.
    pub markers: Vec<String>,
    /// Further programs to show, with their installations, if they are on `PATH`.
    pub programs: Vec<String>,
    /// Where else to look for those.
    pub places: Vec<PolicyPath>,
    /// Secrets that are used only if they have a value.
    pub keys: Vec<Secret>,
    /// For a key's name, the variable with the URL of a gateway. If that is set, the key goes there and nowhere else.
    pub gateways: std::collections::BTreeMap<String, String>,
    /// A shell script that prints what the caller's own settings add. It runs on the host, in `/`.
    pub discover: Option<String>,
    /// What it prints is kept until one of these files changes, or a variable that starts with one of these words.
    pub settings: Vec<PolicyPath>,
    pub variables: Vec<String>,
}
