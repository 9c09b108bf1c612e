//! The flags that make up a policy, and the file that they start from.

use std::error::Error;
use std::path::{Path, PathBuf};

use clap::Args;
use clap::builder::{OsStringValueParser, PossibleValue, TypedValueParser};
use cofferdam_policy::{
    Action, Cpus, Entry, Files, InvalidValue, Isolation, Layers, Limits, OnDeny, Pids, Pin, Policy,
    PolicyPath, Publish, Rule, SecretSource, Size, Source, Terminal, Timeout, Variable, Vmm, WorkspaceMode,
    WorkspacePath,
};

use cofferdam_wire::Failure;

use crate::load::{Loaded, load, load_over};
use crate::paths::{absolute, path, typed_path};
use crate::profiles::Written;

/// Parses as the type does, and gives completions the words to offer.
#[derive(Clone)]
struct Words<T>(&'static str, fn(&str) -> Result<T, InvalidValue>);

impl<T: Clone + Send + Sync + 'static> TypedValueParser for Words<T> {
    type Value = T;

    fn parse_ref(
        &self,
        command: &clap::Command,
        argument: Option<&clap::Arg>,
        value: &std::ffi::OsStr,
    ) -> Result<T, clap::Error> {
        self.1.parse_ref(command, argument, value)
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        Some(Box::new(self.0.split(' ').map(PossibleValue::new)))
    }
}

pub fn terminal_modes() -> impl TypedValueParser<Value = Terminal> {
    Words("filtered raw", str::parse::<Terminal>)
}

#[derive(Args)]
pub struct PolicyOptions {
    /// A TOML policy, which the other flags add to or override
    #[arg(long, value_name = "FILE", value_parser = path())]
    pub policy: Option<PathBuf>,
    /// Add a profile, such as node or github; `cofferdam profile ls` lists them
    #[arg(long, value_name = "NAME")]
    pub profile: Vec<String>,
    /// The tier: container, gvisor or microvm [default: container]
    #[arg(long, value_name = "TIER", hide_possible_values = true)]
    #[arg(value_parser = Words("container gvisor microvm", str::parse::<Isolation>))]
    pub isolation: Option<Isolation>,
    /// The microVM's monitor: firecracker or qemu [default: firecracker if it is installed]
    #[arg(long, hide_possible_values = true, value_parser = Words("firecracker qemu", str::parse::<Vmm>))]
    vmm: Option<Vmm>,
    /// The root filesystem, which is pulled if need be [default: the host's system directories, or Debian in a microVM]
    #[arg(long, value_name = "NAME")]
    image: Option<String>,
    /// The user inside, such as root [default: the image's, else an unprivileged one]
    #[arg(long, value_name = "USER[:GROUP]", help_heading = "Environment")]
    user: Option<String>,
    /// Escape sequences to pass to your terminal: filtered, which only draw, or raw [default: filtered]
    #[arg(long, value_name = "MODE", help_heading = "Environment", hide_possible_values = true)]
    #[arg(value_parser = terminal_modes())]
    terminal: Option<Terminal>,
    /// Let the workload trace its own processes, as gdb, strace and LeakSanitizer do
    #[arg(long, help_heading = "Environment")]
    debugger: bool,
    /// In a microVM, let the workload be root of its guest, and run containers and sandboxes of its own
    #[arg(long, help_heading = "Environment")]
    nested: bool,

    /// How the sandbox sees the workspace: write, review, read-only or none [default: write]
    #[arg(long, value_name = "MODE", help_heading = "Files", hide_possible_values = true)]
    #[arg(value_parser = Words("write review read-only none", str::parse::<WorkspaceMode>))]
    pub workspace_mode: Option<WorkspaceMode>,
    /// Show a host path, read-only
    #[arg(long, value_name = "PATH", help_heading = "Files", value_parser = path())]
    read: Vec<PathBuf>,
    /// Show a host path, writable
    #[arg(long, value_name = "PATH", help_heading = "Files", value_parser = path())]
    write: Vec<PathBuf>,
    /// Hide a path inside what is shown; a pattern is refused
    #[arg(long, value_name = "PATH", help_heading = "Files", value_parser = path())]
    pub hide: Vec<PathBuf>,
    /// Let changes to a protected path of the workspace reach the host
    #[arg(long, value_name = "PATH", help_heading = "Files")]
    unprotect: Vec<WorkspacePath>,
    /// Keep the sandbox's home under this name [default: a fresh one]
    #[arg(long, value_name = "NAME", help_heading = "Files", value_parser = cofferdam_state::check_name)]
    home: Option<String>,

    /// Set a variable, or pass in yours
    #[arg(long, value_name = "NAME[=VALUE]", help_heading = "Environment")]
    #[arg(value_parser = OsStringValueParser::new().try_map(|text| Variable::from_os_str(&text)))]
    env: Vec<Variable>,

    /// Permit egress; no port means 80 and 443, *.example.com covers subdomains, and 'GET HOST/PATH' only requests
    #[arg(long, value_name = "HOST[:PORT]", help_heading = "Network")]
    allow: Vec<Entry>,
    /// Refuse a host or requests, whatever is allowed
    #[arg(long, value_name = "HOST[:PORT]", help_heading = "Network")]
    deny: Vec<Entry>,
    /// Give the sandbox a placeholder for $NAME, which the proxy fills in for that host
    #[arg(long, value_name = "NAME@HOST", help_heading = "Network")]
    secret: Vec<String>,
    /// Take a secret's value from file:PATH or command:CMD, in place of $NAME
    #[arg(long, value_name = "NAME=SOURCE", help_heading = "Network")]
    secret_from: Vec<String>,
    /// Let SSH to this host use your SSH agent, which stays outside
    #[arg(long, value_name = "HOST[:PORT]", help_heading = "Network")]
    ssh: Vec<Rule>,
    /// What a connection that no rule allows gets: refuse, or ask in `cofferdam watch` [default: refuse]
    #[arg(long, value_name = "CHOICE", help_heading = "Network", hide_possible_values = true)]
    #[arg(value_parser = Words("refuse ask", str::parse::<OnDeny>))]
    pub on_deny: Option<OnDeny>,
    /// Reach a port inside from the host's loopback
    #[arg(long, value_name = "[HOSTPORT:]PORT", help_heading = "Network")]
    publish: Vec<Publish>,
    /// Go through this HTTP proxy, or with `env`, through your $https_proxy
    #[arg(long, value_name = "URL", help_heading = "Network")]
    upstream_proxy: Option<String>,
    /// Reach this host without that proxy
    #[arg(long, value_name = "HOST", help_heading = "Network")]
    upstream_except: Vec<Rule>,
    /// Trust this certificate authority too
    #[arg(long, value_name = "FILE", help_heading = "Network", value_parser = path())]
    upstream_ca: Vec<PathBuf>,
    /// Pin an allowed name to an address, even a private one
    #[arg(long, value_name = "NAME=ADDRESS", help_heading = "Network")]
    resolve: Vec<Pin>,

    /// Memory, such as 512M or 2GiB [default: 8GiB, or 2GiB for a microVM]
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
    /// The size of the audit log at which egress stops [default: 1GiB]
    #[arg(long, value_name = "SIZE", help_heading = "Limits")]
    log_limit: Option<Size>,

    /// What a high-severity alert does: log, freeze, rollback or kill [default: log]
    #[arg(long, value_name = "ACTION", help_heading = "Alerts", hide_possible_values = true)]
    #[arg(value_parser = Words("log freeze rollback kill", str::parse::<Action>))]
    on_alert: Option<Action>,
}

impl PolicyOptions {
    /// The policy in effect, with absolute paths.
    pub fn resolve(self) -> Result<Policy, Box<dyn Error>> {
        self.resolve_in(None).map(|loaded| loaded.policy)
    }

    /// The policy's file over its profiles and those of the flags.
    fn load(&self) -> Result<(Loaded, Vec<Written>), Box<dyn Error>> {
        let alone = self.policy.as_deref().map(load).transpose()?.unwrap_or_default();
        let (mut profiles, mut layers) = (Vec::<Written>::new(), Layers::default());
        let mut wanted: std::collections::VecDeque<_> =
            self.profile.iter().chain(&alone.policy.profiles).cloned().collect();
        while let Some(name) = wanted.pop_front() {
            if profiles.iter().all(|known| known.name != name) {
                let profile = Written::read(&name)?;
                if !profile.policy.extends.is_empty() {
                    return Err(format!(
                        "the profile {name} cannot have `extends`; name other profiles in `profiles`"
                    )
                    .into());
                }
                wanted.extend(profile.policy.profiles.iter().cloned());
                profiles.push(profile);
            }
        }
        // One that is named earlier overrides those after it.
        for profile in profiles.iter().rev() {
            layers.add(&profile.bytes, &profile.policy)?;
        }
        let mut loaded = match &self.policy {
            _ if profiles.is_empty() => alone,
            Some(path) => load_over(layers, path)?,
            None => Loaded { policy: layers.finish()?, files: Vec::new() },
        };
        loaded.policy.profiles = profiles.iter().map(|profile| profile.name.clone()).collect();
        loaded.files.extend(profiles.iter().filter_map(|profile| profile.file.clone()));
        Ok((loaded, profiles))
    }

    /// With no `workspace`, that is the current directory.
    pub fn resolve_in(self, workspace: Option<&Path>) -> Result<Loaded, Box<dyn Error>> {
        let (Loaded { mut policy, files }, profiles) = self.load()?;
        policy.home.name = self.home.or(policy.home.name);
        policy.workspace.unprotect.extend(self.unprotect);
        policy.network.on_deny = self.on_deny.unwrap_or(policy.network.on_deny);
        policy.network.ssh.extend(self.ssh);
        for text in &self.secret_from {
            let mut secret: SecretSource = text.parse()?;
            if let Source::File(path) = &mut secret.source {
                path.0 = absolute(&typed_path(path.0.clone().into())?)?;
            }
            policy.network.secret_from.push(secret);
        }
        policy.isolation = self.isolation.unwrap_or(policy.isolation);
        policy.workspace.mode = self.workspace_mode.unwrap_or(policy.workspace.mode);
        policy.vmm = self.vmm.or(policy.vmm);
        policy.image = self.image.or(policy.image);
        policy.user = self.user.or(policy.user);
        policy.terminal = self.terminal.unwrap_or(policy.terminal);
        policy.debugger |= self.debugger;
        policy.nested |= self.nested;
        policy.watch.on_alert = self.on_alert.unwrap_or(policy.watch.on_alert);
        policy.env.set.extend(self.env);
        policy.network.allow.extend(self.allow);
        policy.network.deny.extend(self.deny);
        policy.network.publish.extend(self.publish);
        policy.network.upstream_except.extend(self.upstream_except);
        // These two are parsed here, since clap's error would repeat a value that may hold a secret.
        policy
            .network
            .secrets
            .extend(self.secret.iter().map(|text| text.parse()).collect::<Result<Vec<_>, _>>()?);
        policy.network.upstream_proxy =
            self.upstream_proxy.map(|url| url.parse()).transpose()?.or(policy.network.upstream_proxy);
        policy.network.resolve.extend(self.resolve);
        policy.limits = Limits {
            memory: self.memory.or(policy.limits.memory),
            cpus: self.cpus.or(policy.limits.cpus),
            pids: self.pids.or(policy.limits.pids),
            disk: self.disk.or(policy.limits.disk),
            timeout: self.timeout.or(policy.limits.timeout),
            log: self.log_limit.or(policy.limits.log),
        };

        let Files { read, write, hide } = &mut policy.files;
        for (list, paths) in [
            (read, self.read),
            (write, self.write),
            (hide, self.hide),
            (&mut policy.network.upstream_ca, self.upstream_ca),
        ] {
            for path in paths {
                list.push(PolicyPath(absolute(&path)?.components().collect()));
            }
        }
        let untrusted = cofferdam_blueprint::untrusted(&policy, workspace);
        for profile in &profiles {
            profile.add_found(&mut policy, &untrusted)?;
        }
        let is_secret = |name: &&str| policy.network.secrets.iter().any(|secret| secret.name == *name);
        if let Some(name) = self
            .secret_from
            .iter()
            .filter_map(|text| Some(text.split_once('=')?.0.trim()))
            .find(|name| !is_secret(name))
        {
            let keys: Vec<_> = profiles
                .iter()
                .flat_map(|profile| &profile.about.keys)
                .map(|key| format!("name {}, or ", key.name))
                .collect();
            let remedy = format!("{}add --secret {name}@HOST", keys.first().map_or("", String::as_str));
            return Err(Failure::new(format_args!("get the secret {name}"), "there is none of that name")
                .remedy(remedy)
                .into());
        }
        for host in policy.network.ssh.iter().filter_map(|rule| rule.destination(22)) {
            policy.network.allow.push(host.to_string().parse()?);
        }
        cofferdam_blueprint::check_hidden(&policy)?;
        Ok(Loaded { policy, files })
    }
}
