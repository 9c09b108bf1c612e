//! The flags that make up a policy, and the file that they start from.

use std::error::Error;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use clap::Args;
use clap::builder::{OsStringValueParser, TypedValueParser};
use cofferdam_policy::{
    Action, Cpus, Files, Isolation, Limits, MAX_FILE_BYTES, ParseError, Pids, Pin, Policy, PolicyPath, Rule,
    Size, Timeout, Variable, Vmm, WorkspaceMode,
};
use cofferdam_runtime::{Step, caller_home};

#[derive(Args)]
pub struct PolicyOptions {
    /// A TOML policy, which the other flags add to or override
    #[arg(long, value_name = "FILE")]
    pub policy: Option<PathBuf>,
    /// The tier: container, gvisor or microvm [default: container]
    #[arg(long, value_name = "TIER")]
    isolation: Option<Isolation>,
    /// The microVM's monitor: firecracker or qemu [default: firecracker if it is installed]
    #[arg(long)]
    vmm: Option<Vmm>,
    /// The root filesystem; a microVM needs one [default: the host's system directories]
    #[arg(long, value_name = "NAME")]
    image: Option<String>,
    /// The user inside, such as root [default: the image's, else an unprivileged one]
    #[arg(long, value_name = "USER[:GROUP]", help_heading = "Environment")]
    user: Option<String>,

    /// How the sandbox sees the workspace: write, read-only or none [default: write]
    #[arg(long, value_name = "MODE", help_heading = "Files")]
    workspace_mode: Option<WorkspaceMode>,
    /// Show a host path, read-only
    #[arg(long, value_name = "PATH", help_heading = "Files")]
    read: Vec<PathBuf>,
    /// Show a host path, writable
    #[arg(long, value_name = "PATH", help_heading = "Files")]
    write: Vec<PathBuf>,
    /// Hide a path inside what is shown
    #[arg(long, value_name = "PATH", help_heading = "Files")]
    pub hide: Vec<PathBuf>,

    /// Set a variable, or pass in yours
    #[arg(long, value_name = "NAME[=VALUE]", help_heading = "Environment")]
    #[arg(value_parser = OsStringValueParser::new().try_map(|text| Variable::from_os_str(&text)))]
    env: Vec<Variable>,

    /// Permit egress; no port means 80 and 443, and *.example.com covers subdomains
    #[arg(long, value_name = "HOST[:PORT]", help_heading = "Network")]
    allow: Vec<Rule>,
    /// Pin an allowed name to an address, even a private one
    #[arg(long, value_name = "NAME=ADDRESS", help_heading = "Network")]
    resolve: Vec<Pin>,

    /// Memory, such as 512M or 2GiB [default: 8GiB]
    #[arg(long, value_name = "SIZE", help_heading = "Limits")]
    memory: Option<Size>,
    /// CPU time in cores, such as 2 or 0.5 [default: every core]
    #[arg(long, value_name = "N", help_heading = "Limits")]
    cpus: Option<Cpus>,
    /// Processes and threads [default: 4096]
    #[arg(long, value_name = "N", help_heading = "Limits")]
    pids: Option<Pids>,
    /// Data written [default: 32GiB]
    #[arg(long, value_name = "SIZE", help_heading = "Limits")]
    disk: Option<Size>,
    /// Time, such as 90s or 10m [default: 24h]
    #[arg(long, value_name = "DURATION", help_heading = "Limits")]
    timeout: Option<Timeout>,

    /// What a high-severity alert does: log, freeze or kill [default: log]
    #[arg(long, value_name = "ACTION", help_heading = "Alerts")]
    on_alert: Option<Action>,
}

impl PolicyOptions {
    /// The policy in effect, with absolute paths.
    pub fn resolve(self) -> Result<Policy, Box<dyn Error>> {
        let mut policy = match &self.policy {
            Some(path) => load(path)?.map_err(|fault| located(path, &fault))?,
            None => Policy::default(),
        };
        policy.isolation = self.isolation.unwrap_or(policy.isolation);
        policy.workspace.mode = self.workspace_mode.unwrap_or(policy.workspace.mode);
        policy.vmm = self.vmm.or(policy.vmm);
        policy.image = self.image.or(policy.image);
        policy.user = self.user.or(policy.user);
        policy.watch.on_alert = self.on_alert.unwrap_or(policy.watch.on_alert);
        policy.env.set.extend(self.env);
        policy.network.allow.extend(self.allow);
        policy.network.resolve.extend(self.resolve);
        policy.limits = Limits {
            memory: self.memory.or(policy.limits.memory),
            cpus: self.cpus.or(policy.limits.cpus),
            pids: self.pids.or(policy.limits.pids),
            disk: self.disk.or(policy.limits.disk),
            timeout: self.timeout.or(policy.limits.timeout),
        };

        let paths = |paths: Vec<PathBuf>| paths.into_iter().map(PolicyPath).collect();
        let mut files = Files { read: paths(self.read), write: paths(self.write), hide: paths(self.hide) };
        if files != Files::default() {
            files.anchor(&absolute(Path::new("."))?, caller_home().as_deref())?;
        }
        policy.files.read.extend(files.read);
        policy.files.write.extend(files.write);
        policy.files.hide.extend(files.hide);
        Ok(policy)
    }
}

/// The outer error is a file that cannot be read, and the inner one a fault in what it says.
pub fn load(path: &Path) -> Result<Result<Policy, ParseError>, Box<dyn Error>> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes));
    read.step(format_args!("read the policy {}", path.display()))
        .map_err(|error| error.remedy("check the path, or write a policy with `cofferdam policy init`"))?;
    let mut parsed = Policy::parse(&bytes);
    if let Ok(policy) = &mut parsed {
        cofferdam_runtime::effective_rules(&policy.watch)?;
        policy.files.anchor(absolute(path)?.parent().unwrap_or(Path::new("/")), caller_home().as_deref())?;
    }
    Ok(parsed)
}

pub fn located(path: &Path, fault: &ParseError) -> String {
    format!("{}:{fault}", path.display())
}

pub fn absolute(path: &Path) -> cofferdam_runtime::Result<PathBuf> {
    std::path::absolute(path).step(format_args!("find {}", path.display()))
}
