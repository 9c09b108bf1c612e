//! `cofferdam run`.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::Args;
use cofferdam_runtime::{Outcome, Sandbox, Spec};

use crate::load::Loaded;
use crate::options::{PolicyOptions, absolute};
use crate::{Status, print};

#[derive(Args)]
pub struct Arguments {
    /// The command and its arguments
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
    /// A name by which to find the sandbox's log
    #[arg(long, value_parser = parse_name)]
    name: Option<String>,
    /// Write a copy of the audit log here
    #[arg(long, value_name = "FILE")]
    log: Option<PathBuf>,
    /// Print no summary
    #[arg(long, short)]
    pub quiet: bool,
    /// Run a microVM without KVM, which is slow and no security boundary
    #[arg(long)]
    emulate: bool,
    /// The task's directory, at the same path inside [default: the current directory]
    #[arg(long, value_name = "DIR", help_heading = "Files")]
    workspace: Option<PathBuf>,
    #[command(flatten)]
    pub options: PolicyOptions,
}

fn parse_name(text: &str) -> Result<String, &'static str> {
    let plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
    if plain && text.len() <= 64 && text.starts_with(|first: char| first.is_ascii_alphanumeric()) {
        Ok(text.into())
    } else {
        Err("a name is up to 64 letters, digits, `.`, `_` and `-`, and starts with a letter or digit")
    }
}

impl Arguments {
    /// Also says what the caller should know before anything starts.
    pub fn into_spec(self) -> Result<Spec, Box<dyn std::error::Error>> {
        let Self { command, name, log, quiet, emulate, workspace, options } = self;
        // A policy may name what only some checkouts have, but in a flag it is likely a slip.
        for path in
            options.hide.iter().filter(|path| !path.starts_with("~") && path.symlink_metadata().is_err())
        {
            print::note(format_args!("--hide {} hides nothing: no such path", path.display()));
        }
        let anchored = |path: &Option<PathBuf>| path.as_deref().map(absolute).transpose();
        let Loaded { policy, files } = options.resolve_with_files()?;
        if !quiet && !policy.host.require_patched {
            cofferdam_runtime::host_warning().into_iter().for_each(print::note);
        }
        if !quiet {
            policy.unreachable_secrets().for_each(print::note);
        }
        if emulate {
            print::note("--emulate: an emulated machine is no security boundary; only the jail around it is");
        }
        Ok(Spec {
            policy_files: files,
            policy,
            workspace: anchored(&workspace)?,
            command,
            name,
            emulate,
            log_copy: anchored(&log)?,
            trial: None,
            is_learning: false,
        })
    }
}

pub fn run(arguments: Arguments) -> Status {
    let quiet = arguments.quiet;
    Ok(supervise(arguments.into_spec()?, quiet)?.status)
}

pub fn supervise(spec: Spec, quiet: bool) -> cofferdam_runtime::Result<Outcome> {
    let sandbox = Sandbox::start(spec)?;
    let notices = if quiet { Vec::new() } else { sandbox.notices() };
    let outcome = sandbox.run();
    outcome.errors.iter().for_each(print::note);
    if !quiet {
        outcome.summary.iter().chain(&notices).for_each(print::note);
    }
    outcome.pass_on_interrupt();
    Ok(outcome)
}
