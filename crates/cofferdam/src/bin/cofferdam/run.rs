//! `cofferdam run`.

use std::ffi::OsString;
use std::io::{IsTerminal, stderr, stdin};
use std::os::fd::AsFd;
use std::path::PathBuf;

use clap::Args;
use cofferdam_blueprint::Spec;
use cofferdam_options::load::Loaded;
use cofferdam_options::options::PolicyOptions;
use cofferdam_options::paths::{absolute, path};
use cofferdam_options::print;
use cofferdam_policy::OnDeny;
use cofferdam_supervisor::{Outcome, Oversight, Sandbox};

use crate::Status;

#[derive(Args)]
pub struct Arguments {
    /// The command and its arguments [default: the image's entry point and command]
    #[arg(value_name = "CMD", required_unless_present_any = ["image", "policy"], trailing_var_arg = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    pub launch: LaunchOptions,
}

// What `run` and `create` share.
#[derive(Args)]
pub struct LaunchOptions {
    /// A name for later commands
    #[arg(long, value_parser = cofferdam_state::check_name)]
    name: Option<String>,
    /// Write a copy of the audit log here
    #[arg(long, value_name = "FILE", value_parser = path())]
    log: Option<PathBuf>,
    /// Print no summary
    #[arg(long, short)]
    pub quiet: bool,
    /// Run a microVM without KVM, which is slow and no security boundary
    #[arg(long)]
    emulate: bool,
    /// Boot a microVM, and do not start it from the cached snapshot of a boot
    #[arg(long)]
    cold: bool,
    /// The task's directory, at the same path inside [default: the current directory]
    #[arg(long, value_name = "DIR", help_heading = "Files", value_parser = path())]
    pub workspace: Option<PathBuf>,
    #[command(flatten)]
    pub options: PolicyOptions,
}

impl Arguments {
    pub fn into_spec(self) -> Result<Spec, Box<dyn std::error::Error>> {
        let mut spec = self.launch.into_spec(self.command)?;
        if spec.command.is_empty() {
            let own = crate::provide::image(&spec.policy)?.map(|image| image.config.command);
            let cause =
                own.as_ref().map_or("none is given", |_| "none is given, and the image has no entry point");
            let missing =
                || cofferdam_wire::Failure::new("run a command", cause).remedy("name one after `--`");
            spec.command =
                own.filter(|own| !own.is_empty()).ok_or_else(missing)?.into_iter().map(Into::into).collect();
            spec.is_entry_point = true;
        }
        Ok(spec)
    }
}

impl LaunchOptions {
    /// Also says what the caller should know before anything starts.
    pub fn into_spec(self, command: Vec<OsString>) -> Result<Spec, Box<dyn std::error::Error>> {
        let Self { name, log, quiet, emulate, cold, workspace, options } = self;
        let absent: Vec<_> =
            options.hide.iter().filter(|path| path.symlink_metadata().is_err()).cloned().collect();
        let anchored = |path: &Option<PathBuf>| path.as_deref().map(absolute).transpose();
        let Loaded { mut policy, files } = options.resolve_in(anchored(&workspace)?.as_deref())?;
        if policy.network.on_deny == OnDeny::Ask || !policy.profiles.is_empty() {
            crate::allowed::add_to(&mut policy, workspace.as_deref())?;
        }
        // A policy may name what only some checkouts have, but in a flag it is likely a slip.
        for path in absent {
            print::note(format_args!("--hide {} hides nothing: no such path", path.display()));
        }
        if !quiet && !policy.host.require_patched {
            cofferdam_supervisor::host_warning().into_iter().for_each(print::note);
        }
        if !quiet {
            policy.unreachable_secrets().for_each(print::note);
        }
        if emulate {
            print::note("--emulate: an emulated machine is no security boundary; only the jail around it is");
        }
        crate::provide::provide(&mut policy, emulate)?;
        Ok(Spec {
            policy_files: files,
            policy,
            workspace: anchored(&workspace)?,
            command,
            name,
            emulate,
            log_copy: anchored(&log)?,
            is_cold: cold,
            ..Spec::default()
        })
    }
}

pub fn run(arguments: Arguments) -> Status {
    let quiet = arguments.launch.quiet;
    Ok(supervise(arguments.into_spec()?, Oversight::default(), quiet, |_| None)?.status)
}

/// `last_word` ends the summary.
pub fn supervise(
    spec: Spec,
    oversight: Oversight,
    quiet: bool,
    last_word: impl FnOnce(&Outcome) -> Option<String>,
) -> cofferdam_wire::Result<Outcome> {
    let sandbox = Sandbox::start(spec, Oversight { tells_denials: !quiet, ..oversight })?;
    let notices = if quiet { Vec::new() } else { sandbox.notices() };
    let outcome = sandbox.run();
    outcome.errors.iter().for_each(print::note);
    if !quiet {
        outcome.summary.iter().chain(&notices).chain(&last_word(&outcome)).for_each(print::note);
    }
    outcome.pass_on_interrupt();
    let is_watched = stdin().is_terminal()
        && stderr().is_terminal()
        && !cofferdam_sys::process::in_background(stdin().as_fd());
    if is_watched && !quiet {
        crate::review::offer(&outcome.held).unwrap_or_else(print::note);
    }
    Ok(outcome)
}
