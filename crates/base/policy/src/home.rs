//! The `[home]` table.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::policy_path::{HomePath, PolicyPath};

/// The sandbox's home. In a file's text, `${NAME}` is a secret's placeholder, and `${WORKSPACE}` the workspace's path.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table, `[home]`")]
pub struct Home {
    /// Keep it under this name. With none, it is fresh and in memory.
    pub name: Option<String>,
    /// What a new lasting home gets from the caller's, less any credentials.
    pub copy: Vec<HomePath>,
    /// Files to make where they are missing. Settings that are also in `copy` get the caller's on top.
    pub defaults: BTreeMap<HomePath, String>,
    /// Files to write at each start.
    pub files: BTreeMap<HomePath, String>,
    /// Host paths at which the sandbox has a directory of its own, which lasts as the home does.
    pub caches: Vec<PolicyPath>,
}
