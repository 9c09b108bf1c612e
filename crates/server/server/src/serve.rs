//! `cofferdam serve`.

use std::error::Error;
use std::path::Path;

use cofferdam_advisory::Root;
use cofferdam_api::Tenancy;
use cofferdam_frontend::{ListenSettings, Tls};
use cofferdam_manager::{Bucket, Maintenance, Membership, Settings};
use cofferdam_options::load;
use cofferdam_options::load::{Fault, load};
use cofferdam_options::paths::typed_path;
use cofferdam_options::server::listen::ListenOptions;
use cofferdam_options::server::serve::Arguments;
use cofferdam_policy::Isolation;
use cofferdam_state::check_name;
use cofferdam_wire::Step;

use crate::Status;

pub fn listen_settings(options: ListenOptions) -> ListenSettings {
    ListenSettings {
        listen: options.listen,
        tls: options.tls_cert.zip(options.tls_key).map(|(certificates, key)| Tls { certificates, key }),
        allows_plain_http: options.allow_plain_http,
        domain: options.domain,
        idle_time: options.idle_timeout.duration(),
    }
}

pub fn run(arguments: Arguments) -> Status {
    cofferdam_broker::serve(settings(arguments)?)?;
    Ok(0)
}

/// For `cofferdam selftest --front-end`, which reads what this prints.
pub fn selftest(arguments: Arguments) -> Status {
    let outcomes = cofferdam_broker::selftest::run(settings(arguments)?)?;
    cofferdam_options::print::line(serde_json::to_string(&outcomes)?)?;
    Ok(0)
}

fn settings(mut arguments: Arguments) -> Result<Settings, Box<dyn Error>> {
    let core = std::env::current_exe().step("find the server's binary")?.with_file_name("cofferdam");
    core.metadata().step(format_args!("find {}, which runs the sandboxes", core.display()))?;
    cofferdam_blueprint::Program::substitute(core);
    // Only the flag chooses a weaker tier.
    arguments.options.isolation.get_or_insert(Isolation::Microvm);
    let template = |text: &String| -> Result<_, Box<dyn Error>> {
        let (name, path) = text.split_once('=').ok_or("write it as NAME=POLICY").step("read --template")?;
        Ok((check_name(name).step("read --template")?, load(&typed_path(path.into())?)?.policy))
    };
    let tenants = arguments.tenants.map(std::path::absolute).transpose().step("find the tenants file")?;
    let bucket = arguments
        .store
        .map(|url| Bucket::new(&url, arguments.door.allow_plain_http).map(Into::into))
        .transpose()?;
    Ok(Settings {
        door: listen_settings(arguments.door),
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
            bucket,
        }),
        emulate: arguments.emulate,
        max_sandboxes: arguments.max_sandboxes,
        max_memory: arguments.max_memory,
        policy: arguments.options.resolve()?,
        templates: arguments.template.iter().map(template).collect::<Result<_, _>>()?,
        tenancy: Box::new(move || tenants.as_deref().map_or_else(|| Ok(Tenancy::default()), read_tenants)),
    })
}

fn read_tenants(path: &Path) -> cofferdam_wire::Result<Tenancy> {
    let bytes = load::read(path).step(format_args!("read the tenants file {}", path.display()))?;
    Tenancy::parse(&bytes).map_err(|error| Fault { file: path.into(), error }).step("read the tenants file")
}
