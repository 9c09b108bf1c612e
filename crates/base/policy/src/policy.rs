//! The policy's structure. The doc comments on its fields are the descriptions in its JSON Schema.

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::home::Home;
use crate::login::Source;
use crate::network::Network;
use crate::policy_path::PolicyPath;
use crate::profile::Profile;
use crate::text::{InvalidValue, keywords, text_value};
use crate::units::{Cpus, Pids, Size, Timeout};
use crate::watch::Watch;

/// The limits of a sandbox whose policy sets none.
pub mod defaults {
    use std::time::Duration;

    use crate::units::{Age, Pids, Size, Timeout};

    pub const MEMORY: Size = Size(8 << 30);
    pub const MICROVM_MEMORY: Size = Size(2 << 30);
    pub const PIDS: Pids = Pids(4096);
    pub const DISK: Size = Size(32 << 30);
    pub const TIMEOUT: Timeout = Timeout(Duration::from_hours(24));
    pub const LOG: Size = Size(1 << 30);
    /// These two are for all the logs of one user or tenant.
    pub const LOG_RETENTION: Age = Age(Duration::from_hours(90 * 24));
    pub const LOG_RETENTION_SIZE: Size = Size(10 << 30);
}

/// What a Cofferdam sandbox may do.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Policy {
    /// The version of the policy format.
    #[schemars(extend("const" = Policy::VERSION))]
    pub version: u32,
    /// Policies that this one adds to and overrides, relative to its own directory.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub extends: Vec<PolicyPath>,
    /// Profiles that this one adds to and overrides, by name.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub profiles: Vec<String>,
    /// The tier.
    #[serde(default)]
    pub isolation: Isolation,
    /// The microVM's monitor. By default, Firecracker if it is installed.
    #[serde(default)]
    pub vmm: Option<Vmm>,
    /// The image to use as the root filesystem, in place of the host's system directories.
    #[serde(default)]
    pub image: Option<String>,
    /// The user inside: a name or a number, with an optional `:GROUP`.
    #[serde(default)]
    pub user: Option<String>,
    /// Which escape sequences reach the caller's terminal.
    #[serde(default)]
    pub terminal: Terminal,
    /// The workload may trace its own processes.
    #[serde(default)]
    pub debugger: bool,
    /// In a microVM, the workload may run containers and sandboxes of its own.
    #[serde(default)]
    pub nested: bool,
    #[serde(default)]
    pub workspace: Workspace,
    #[serde(default)]
    pub files: Files,
    #[serde(default)]
    pub home: Home,
    #[serde(default)]
    pub env: Environment,
    #[serde(default)]
    pub network: Network,
    #[serde(default)]
    pub limits: Limits,
    #[serde(default)]
    pub syscalls: Syscalls,
    #[serde(default)]
    pub programs: Programs,
    #[serde(default)]
    pub watch: Watch,
    #[serde(default)]
    pub host: HostRequirements,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub profile: Option<Profile>,
}

/// What the host must be for a sandbox to start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table, `[host]`")]
pub struct HostRequirements {
    /// Refuse to start on a host whose kernel is vulnerable or unknown, or that is tainted.
    pub require_patched: bool,
}

/// The task's directory.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table, `[workspace]`")]
pub struct Workspace {
    /// How the sandbox sees the workspace.
    pub mode: WorkspaceMode,
    /// More paths to protect, relative to the workspace.
    pub protect: Vec<WorkspacePath>,
    /// Protected paths to release, relative to the workspace.
    pub unprotect: Vec<WorkspacePath>,
}

/// Host paths. A relative one starts at the policy file's directory, and `~` is the caller's home.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table, `[files]`")]
pub struct Files {
    /// Paths to show read-only.
    pub read: Vec<PolicyPath>,
    /// Paths to show writable.
    pub write: Vec<PolicyPath>,
    /// Paths to hide inside what is shown.
    pub hide: Vec<PolicyPath>,
}

/// Environment variables.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table, `[env]`")]
pub struct Environment {
    /// `NAME=VALUE` sets a variable; `NAME` passes in the caller's.
    pub set: Vec<Variable>,
}

/// Narrows the system calls that the command may make.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table, `[syscalls]`")]
pub struct Syscalls {
    /// If given, only these of the calls that Cofferdam allows.
    pub allow: Option<Vec<String>>,
}

/// Narrows the programs that the command may execute.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table, `[programs]`")]
pub struct Programs {
    /// If given, only these files and what is beneath these directories, as the sandbox sees them.
    pub allow: Option<Vec<PolicyPath>>,
}

/// Limits. One that the host cannot enforce stops the launch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table, `[limits]`")]
pub struct Limits {
    /// Memory, including the files in private directories.
    pub memory: Option<Size>,
    /// CPU time, in cores.
    pub cpus: Option<Cpus>,
    /// Processes and threads.
    pub pids: Option<Pids>,
    /// Data written.
    pub disk: Option<Size>,
    /// Time from start to end.
    pub timeout: Option<Timeout>,
    /// The size of the audit log at which egress stops.
    pub log: Option<Size>,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            version: Self::VERSION,
            isolation: Isolation::default(),
            vmm: None,
            image: None,
            user: None,
            terminal: Terminal::default(),
            debugger: false,
            nested: false,
            workspace: Workspace::default(),
            files: Files::default(),
            env: Environment::default(),
            network: Network::default(),
            limits: Limits::default(),
            watch: Watch::default(),
            extends: Vec::new(),
            profiles: Vec::new(),
            home: Home::default(),
            profile: None,
            syscalls: Syscalls::default(),
            programs: Programs::default(),
            host: HostRequirements::default(),
        }
    }
}

impl Policy {
    /// The newest version of the format.
    pub const VERSION: u32 = 1;

    /// The limits, with the defaults where none is set.
    pub fn effective_limits(&self) -> Limits {
        let Limits { memory, cpus, pids, disk, timeout, log } = self.limits;
        let usual_memory =
            if self.isolation == Isolation::Microvm { defaults::MICROVM_MEMORY } else { defaults::MEMORY };
        Limits {
            memory: memory.or(Some(usual_memory)),
            cpus,
            pids: pids.or(Some(defaults::PIDS)),
            disk: disk.or(Some(defaults::DISK)),
            timeout: timeout.or(Some(defaults::TIMEOUT)),
            log: log.or(Some(defaults::LOG)),
        }
    }

    /// Makes every path on the host absolute.
    pub fn anchor(&mut self, base: &Path, home: Option<&Path>) -> Result<(), InvalidValue> {
        let Files { read, write, hide } = &mut self.files;
        let lists =
            [read, write, hide, &mut self.extends, &mut self.network.upstream_ca, &mut self.home.caches];
        let of_profile =
            self.profile.iter_mut().flat_map(|profile| [&mut profile.places, &mut profile.settings]);
        let secrets = self.network.secret_from.iter_mut().filter_map(|secret| match &mut secret.source {
            Source::File(path) => Some(path),
            _ => None,
        });
        lists
            .into_iter()
            .chain(of_profile)
            .flatten()
            .chain(secrets)
            .try_for_each(|path| path.anchor(base, home))
    }

    pub fn schema() -> schemars::Schema {
        schemars::schema_for!(Self)
    }

    pub fn to_toml(&self) -> Result<String, toml::ser::Error> {
        toml::to_string(self)
    }
}

keywords!(
    /// What stands between the workload and the host's kernel.
    Isolation, "an isolation tier", { Container = "container", Gvisor = "gvisor", Microvm = "microvm" }
);

keywords!(
    /// How the sandbox sees the workspace.
    WorkspaceMode, "a workspace mode", { Write = "write", Review = "review", ReadOnly = "read-only", None = "none" }
);

keywords!(
    /// The program that runs a microVM.
    Vmm, "a VMM", { Firecracker = "firecracker", Qemu = "qemu" }
);

keywords!(
    /// Which escape sequences reach the caller's terminal: those that draw, or all.
    Terminal, "a terminal mode", { Filtered = "filtered", Raw = "raw" }
);

/// A path inside the workspace, relative to its top.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WorkspacePath(pub PathBuf);

impl FromStr for WorkspacePath {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let PolicyPath(path) = text.parse()?;
        let path: PathBuf = path.components().filter(|part| *part != Component::CurDir).collect();
        let inside =
            path.components().all(|part| matches!(part, Component::Normal(_))) && !path.starts_with("~");
        if !inside || path.as_os_str().is_empty() {
            let problem =
                "is not inside the workspace; write a relative path without `..`, such as `scripts/deploy`";
            return Err(InvalidValue::new(text, problem));
        }
        Ok(Self(path))
    }
}

impl fmt::Display for WorkspacePath {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.display().fmt(formatter)
    }
}

text_value!(WorkspacePath, "a path in quotes, relative to the workspace");

/// `NAME=VALUE`, or `NAME` for the caller's value.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Variable {
    pub name: String,
    pub value: Option<OsString>,
}

impl Variable {
    /// As `from_str`, for a value that need not be UTF-8.
    pub fn from_os_str(text: &OsStr) -> Result<Self, InvalidValue> {
        let mut parts = text.as_bytes().splitn(2, |byte| *byte == b'=');
        let name = String::from_utf8_lossy(parts.next().unwrap_or_default());
        let plain = name.bytes().all(|byte| byte.is_ascii_graphic() && !b"*,$".contains(&byte));
        if name.is_empty() || !plain || text.as_bytes().contains(&0) {
            return Err(InvalidValue::new(&name, "is not a variable; write `NAME` or `NAME=VALUE`"));
        }
        Ok(Self { name: name.into_owned(), value: parts.next().map(|value| OsStr::from_bytes(value).into()) })
    }
}

impl FromStr for Variable {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        Self::from_os_str(text.as_ref())
    }
}

impl fmt::Display for Variable {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.name)?;
        self.value.as_ref().map_or(Ok(()), |value| write!(formatter, "={}", value.display()))
    }
}

text_value!(Variable, "a variable in quotes, as \"NAME\" or \"NAME=VALUE\"");
