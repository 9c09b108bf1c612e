//! `cofferdam serve`.

use std::error::Error;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgGroup, Args};
use cofferdam_advisory::Root;
use cofferdam_api::Tenancy;
use cofferdam_broker::{Maintenance, Membership, Settings};
use cofferdam_frontend::{ListenSettings, Tls};
use cofferdam_options::load;
use cofferdam_options::load::{Fault, load};
use cofferdam_options::options::PolicyOptions;
use cofferdam_options::paths::{path, typed_path};
use cofferdam_policy::{Isolation, Size, Timeout};
use cofferdam_state::check_name;
use cofferdam_wire::Step;

use crate::Status;

#[derive(Args)]
pub struct DoorOptions {
    /// An IP address and a port; any but loopback needs TLS
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:3000")]
    listen: SocketAddr,
    /// The certificate chain, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_key", value_parser = path())]
    tls_cert: Option<PathBuf>,
    /// Its key
    #[arg(long, value_name = "FILE", requires = "tls_cert", value_parser = path())]
    tls_key: Option<PathBuf>,
    /// Listen beyond loopback without TLS
    #[arg(long)]
    allow_plain_http: bool,
    /// Also reach ports inside at PORT-ID.DOMAIN
    #[arg(long)]
    domain: Option<String>,
    /// Close a connection on which nothing has moved for this long
    #[arg(long, value_name = "DURATION", default_value = "10m")]
    idle_timeout: Timeout,
}

impl From<DoorOptions> for ListenSettings {
    fn from(options: DoorOptions) -> Self {
        Self {
            listen: options.listen,
            tls: options.tls_cert.zip(options.tls_key).map(|(certificates, key)| Tls { certificates, key }),
            allows_plain_http: options.allow_plain_http,
            domain: options.domain,
            idle_time: options.idle_timeout.duration(),
        }
    }
}

#[derive(Args)]
#[command(mut_arg("isolation", |argument| argument.help("The tier: container, gvisor or microvm [default: microvm]")))]
#[command(mut_arg("workspace_mode", |argument| argument.hide(true)))]
#[command(mut_arg("terminal", |argument| argument.hide(true)))]
#[command(mut_arg("memory", |argument| argument.help("The most memory for a sandbox [default: 512MiB, and up to 8GiB on request]")))]
#[command(mut_arg("disk", |argument| argument.help("Data written [default: 4GiB; but for a microVM, no more than 3/4 of its memory]")))]
#[command(group(ArgGroup::new("rotated").args(["max_host_age", "node"])))]
pub struct Arguments {
    #[command(flatten)]
    door: DoorOptions,
    /// Start even if the host's kernel is known to be vulnerable
    #[arg(long)]
    allow_unpatched_host: bool,
    /// A template with a policy of its own, which names its image
    #[arg(long, value_name = "NAME=POLICY")]
    template: Vec<String>,
    /// The tenants' allowlists and quotas, in TOML
    #[arg(long, value_name = "FILE", value_parser = path())]
    tenants: Option<PathBuf>,
    /// The most sandboxes, of all tenants together
    #[arg(long, value_name = "N")]
    max_sandboxes: Option<u64>,
    /// The most that their memory limits may add up to
    #[arg(long, value_name = "SIZE")]
    max_memory: Option<Size>,
    /// Run microVMs without KVM, which is slow and no security boundary
    #[arg(long)]
    emulate: bool,
    /// Drain once the host was booted this long ago, or at once if it is tainted
    #[arg(long, value_name = "DURATION", value_parser = crate::fleet::host_age)]
    max_host_age: Option<Duration>,
    /// How long the sandboxes then have to finish
    #[arg(long, value_name = "DURATION", default_value = "1h", requires = "max_host_age")]
    drain_deadline: Timeout,
    /// Make this file once the host is drained and is to be rebooted
    #[arg(long, value_name = "FILE", requires = "rotated", value_parser = path())]
    reboot_sentinel: Option<PathBuf>,
    /// Merge in these advisories every hour, as `doctor --update` does
    #[arg(long, value_name = "FILE|URL", value_parser = path())]
    advisory_feed: Option<PathBuf>,
    /// Judge the host by the proc, etc, run and var/lib beneath DIR
    #[arg(long, value_name = "DIR", value_parser = path())]
    host_root: Option<PathBuf>,
    /// Join a fleet on Kubernetes, as this Node
    #[arg(long, value_name = "NAME", requires = "gateway_ca", conflicts_with_all = ["tenants", "drain_deadline"])]
    node: Option<String>,
    /// The authority of the gateways' certificates
    #[arg(long, value_name = "FILE", requires_all = ["node", "tls_cert"], value_parser = path())]
    gateway_ca: Option<PathBuf>,
    /// The node counts as lost once it has been silent for this long
    #[arg(long, value_name = "DURATION", default_value = "20s", value_parser = crate::fleet::lease_time, requires = "node")]
    lease_duration: Duration,
    #[command(flatten)]
    options: PolicyOptions,
}

pub fn run(mut arguments: Arguments) -> Status {
    let core = std::env::current_exe().step("find the server's binary")?.with_file_name("cofferdam");
    core.metadata().step(format_args!("find {}, which runs the sandboxes", core.display()))?;
    cofferdam_blueprint::Program::substitute(core);
    // Only the flag chooses a weaker tier.
    arguments.options.isolation.get_or_insert(Isolation::Microvm);
    let template = |text: &String| -> Result<_, Box<dyn Error>> {
        let (name, path) = text.split_once('=').ok_or("write it as NAME=POLICY").step("read --template")?;
        Ok((check_name(name).step("read --template")?, load(&typed_path(path.into())?)?.policy))
    };
    let read = |path: &PathBuf| -> Result<_, Box<dyn Error>> {
        let bytes = load::read(path).step(format_args!("read the tenants file {}", path.display()))?;
        Ok(Tenancy::parse(&bytes).map_err(|error| Fault { file: path.clone(), error })?)
    };
    let settings = Settings {
        door: arguments.door.into(),
        allows_unpatched_host: arguments.allow_unpatched_host,
        upkeep: Maintenance {
            root: arguments.host_root.as_deref().map_or(Ok(Root::LIVE), Root::beneath)?,
            feed: arguments.advisory_feed.map(Into::into),
            sentinel: arguments.reboot_sentinel,
            max_age: arguments.max_host_age,
            drain_time: arguments.drain_deadline.duration(),
        },
        fleet: arguments.node.zip(arguments.gateway_ca).map(|(node, gateways)| Membership {
            node,
            gateways,
            lease_time: arguments.lease_duration,
        }),
        emulate: arguments.emulate,
        max_sandboxes: arguments.max_sandboxes,
        max_memory: arguments.max_memory,
        policy: arguments.options.resolve()?,
        templates: arguments.template.iter().map(template).collect::<Result<_, _>>()?,
        tenancy: arguments.tenants.as_ref().map(read).transpose()?.unwrap_or_default(),
    };
    cofferdam_broker::serve(settings)?;
    Ok(0)
}
