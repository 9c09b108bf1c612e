//! `cofferdam policy seccomp`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use clap::Args;
use cofferdam_jail::{Narrowed, import_oci};
use cofferdam_options::options::PolicyOptions;
use cofferdam_options::paths::path;
use cofferdam_options::{load, print};
use cofferdam_wire::Step;
use serde_json::json;

use crate::Status;

#[derive(Args)]
pub struct Arguments {
    /// The same as --policy
    #[arg(conflicts_with = "policy", value_parser = path())]
    file: Option<PathBuf>,
    /// Export the filter as an OCI seccomp profile, for runc or Docker
    #[arg(long, visible_alias = "oci")]
    json: bool,
    /// Print a policy that allows the calls which this OCI profile does
    #[arg(long, value_name = "PROFILE", conflicts_with_all = ["file", "policy"], value_parser = path())]
    import: Option<PathBuf>,
    #[command(flatten)]
    options: PolicyOptions,
}

pub fn run(Arguments { file, json, import, mut options }: Arguments) -> Status {
    if let Some(profile) = import {
        return convert(&profile, json);
    }
    options.policy = options.policy.or(file);
    let filter = Narrowed::new(options.resolve()?.syscalls.allow.as_deref())?;
    if json {
        print::line(format_args!("{:#}", filter.to_oci()?))?;
    } else {
        print::line(
            "# The first line that matches wins. An error's name refuses the call, and `as` reports it.",
        )?;
        filter.describe()?.iter().try_for_each(print::line)?;
    }
    Ok(0)
}

fn convert(profile: &Path, json: bool) -> Status {
    let step = format!("read {} as an OCI seccomp profile", profile.display());
    let imported = import_oci(&cofferdam_policy::decode(&load::read(profile).step(&step)?)).step(step)?;
    let note = |names: &BTreeSet<&str>, what: &str| {
        if !names.is_empty() {
            print::note(format_args!("{what}: {}", names.iter().copied().collect::<Vec<_>>().join(", ")));
        }
    };
    note(&imported.widened, "allowed with Cofferdam's conditions on their arguments, not the profile's");
    note(&imported.kept, "refused by the profile, but always allowed");
    if json {
        print::line(json!({ "version": 1, "syscalls": { "allow": imported.allowed } }))?;
    } else {
        let lines: String = imported.allowed.iter().map(|name| format!("    \"{name}\",\n")).collect();
        print::line(format_args!("version = 1\n\n[syscalls]\nallow = [\n{lines}]"))?;
    }
    Ok(0)
}
