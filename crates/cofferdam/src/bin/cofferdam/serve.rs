//! `cofferdam serve` and `cofferdam key`.

use std::error::Error;
use std::net::SocketAddr;
use std::path::PathBuf;

use clap::{Args, Subcommand};
use cofferdam_policy::{Isolation, Size, Timeout};
use cofferdam_runtime::{Step, check_name};
use cofferdam_server::{Key, Settings, Store, Tenancy, Tls};
use serde_json::{Value, json};

use crate::load::load;
use crate::options::PolicyOptions;
use crate::{Status, print};

#[derive(Args)]
#[command(mut_arg("isolation", |argument| argument.help("The tier: container, gvisor or microvm [default: microvm]")))]
#[command(mut_arg("workspace_mode", |argument| argument.hide(true)))]
#[command(mut_arg("memory", |argument| argument.help("The most memory for a sandbox [default: 512MiB, and up to 8GiB on request]")))]
#[command(mut_arg("disk", |argument| argument.help("Data written [default: 4GiB; but for a microVM, no more than 3/4 of its memory]")))]
pub struct Arguments {
    /// An IP address and a port; any but loopback needs TLS
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:3000")]
    listen: SocketAddr,
    /// The certificate chain, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// Its key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Listen beyond loopback without TLS
    #[arg(long)]
    allow_plain_http: bool,
    /// Start even if the host's kernel is known to be vulnerable
    #[arg(long)]
    allow_unpatched_host: bool,
    /// Also reach ports inside at PORT-ID.DOMAIN
    #[arg(long)]
    domain: Option<String>,
    /// A template with a policy of its own, which names its image
    #[arg(long, value_name = "NAME=POLICY")]
    template: Vec<String>,
    /// The tenants' allowlists and quotas, in TOML
    #[arg(long, value_name = "FILE")]
    tenants: Option<PathBuf>,
    /// The most sandboxes, of all tenants together
    #[arg(long, value_name = "N")]
    max_sandboxes: Option<u64>,
    /// The most that their memory limits may add up to
    #[arg(long, value_name = "SIZE")]
    max_memory: Option<Size>,
    /// Close a connection on which nothing has moved for this long
    #[arg(long, value_name = "DURATION", default_value = "10m")]
    idle_timeout: Timeout,
    /// Run microVMs without KVM, which is slow and no security boundary
    #[arg(long)]
    emulate: bool,
    #[command(flatten)]
    options: PolicyOptions,
}

#[derive(Subcommand)]
pub enum KeyCommand {
    /// Print a new key, which is not shown again
    Create {
        #[arg(value_parser = check_name)]
        tenant: String,
    },
    /// List the keys' ids and tenants
    Ls {
        /// Report as JSON
        #[arg(long)]
        json: bool,
    },
    /// Refuse a key from now on
    Revoke {
        /// Its id, or the key
        key: String,
    },
}

pub fn run(mut arguments: Arguments) -> Status {
    // Only the flag chooses a weaker tier.
    arguments.options.isolation.get_or_insert(Isolation::Microvm);
    let template = |text: &String| -> Result<_, Box<dyn Error>> {
        let (name, path) = text.split_once('=').ok_or("write it as NAME=POLICY").step("read --template")?;
        Ok((check_name(name).step("read --template")?, load(path.as_ref())?.policy))
    };
    let read = |path: &PathBuf| {
        Tenancy::parse(&std::fs::read_to_string(path).step(format_args!("read {}", path.display()))?)
    };
    let settings = Settings {
        listen: arguments.listen,
        tls: arguments.tls_cert.zip(arguments.tls_key).map(|(certificates, key)| Tls { certificates, key }),
        allows_plain_http: arguments.allow_plain_http,
        allows_unpatched_host: arguments.allow_unpatched_host,
        domain: arguments.domain,
        idle_time: arguments.idle_timeout.duration(),
        emulate: arguments.emulate,
        max_sandboxes: arguments.max_sandboxes,
        max_memory: arguments.max_memory,
        policy: arguments.options.resolve()?,
        templates: arguments.template.iter().map(template).collect::<Result<_, _>>()?,
        tenancy: arguments.tenants.as_ref().map(read).transpose()?.unwrap_or_default(),
    };
    cofferdam_server::serve(settings)?;
    Ok(0)
}

pub fn key(command: KeyCommand) -> Status {
    let store = Store::open()?;
    match command {
        KeyCommand::Create { tenant } => print::line(store.create_key(&tenant)?)?,
        KeyCommand::Ls { json: true } => {
            let describe =
                |Key { id, tenant, created }| json!({ "id": id, "tenant": tenant, "created": created });
            print::line(store.keys()?.into_iter().map(describe).collect::<Value>())?;
        }
        KeyCommand::Ls { .. } => print::table(
            ["ID", "TENANT", "CREATED"],
            store.keys()?.into_iter().map(|key| [key.id, key.tenant, key.created]),
        )?,
        KeyCommand::Revoke { key } => store.revoke_key(&key)?,
    }
    Ok(0)
}
