//! `cofferdam exec` and `cofferdam cp`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use clap::Args;
use clap::builder::{OsStringValueParser, TypedValueParser};
use cofferdam_options::print;
use cofferdam_policy::{Terminal, Timeout, Variable};
use cofferdam_state::check_name;
use cofferdam_supervisor::{Exec, Handle};
use cofferdam_wire::Failure;

use crate::Status;

#[derive(Args)]
pub struct Arguments {
    /// A name or an id
    sandbox: String,
    /// The command and its arguments
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
    /// Leave it running with no streams, and print its pid inside
    #[arg(long, short, conflicts_with = "timeout")]
    detach: bool,
    /// Set a variable, or pass in yours
    #[arg(long, short, value_name = "NAME[=VALUE]")]
    #[arg(value_parser = OsStringValueParser::new().try_map(|text| Variable::from_os_str(&text)))]
    env: Vec<Variable>,
    /// Where it starts [default: where `create` was run, or the workspace]
    #[arg(long, short, value_name = "DIR")]
    workdir: Option<OsString>,
    /// End it after this time, such as 90s or 10m
    #[arg(long, value_name = "DURATION")]
    timeout: Option<Timeout>,
    /// Escape sequences to pass to your terminal: filtered or raw [default: the sandbox's]
    #[arg(long, value_name = "MODE", hide_possible_values = true, value_parser = cofferdam_options::options::terminal_modes())]
    terminal: Option<Terminal>,
    /// Do not tell what was refused
    #[arg(long, short)]
    quiet: bool,
    /// Accepted for Docker's sake: the command always has your input, and a terminal if you have one
    #[arg(short = 'i', short_alias = 't', action = clap::ArgAction::Count)]
    _streams: u8,
}

pub fn run(
    Arguments { sandbox, command, detach, env, workdir, timeout, terminal, quiet, .. }: Arguments,
) -> Status {
    let pair = |Variable { name, value }| {
        value.or_else(|| std::env::var_os(&name)).map(|value| (name.into(), value))
    };
    let environment = env.into_iter().filter_map(pair).collect();
    let exec =
        Exec { arguments: command, environment, directory: workdir, timeout: timeout.map(Timeout::duration) };
    let sandbox = Handle::find(&sandbox)?;
    if !detach {
        return Ok(sandbox.attach(exec, terminal, |line| !quiet || !line.starts_with("blocked "))?);
    }
    match sandbox.detach(exec)? {
        Ok(pid) => Ok(print::line(pid).map(|()| 0)?),
        Err(finished) => {
            finished.lines.iter().for_each(print::note);
            Ok(finished.status)
        }
    }
}

#[derive(Args)]
pub struct Copy {
    /// PATH or SANDBOX:PATH; with `/.` at its end, what the directory holds
    from: OsString,
    /// SANDBOX:PATH or PATH
    to: OsString,
}

fn in_sandbox(text: &OsStr) -> Option<(String, &Path)> {
    let (name, path) = text.as_bytes().split_at(text.as_bytes().iter().position(|byte| *byte == b':')?);
    let path = if path.len() == 1 { b"." } else { &path[1..] };
    Some((check_name(str::from_utf8(name).ok()?).ok()?, OsStr::from_bytes(path).as_ref()))
}

pub fn copy(Copy { from, to }: &Copy) -> Status {
    let on_host = |path: &OsString| cofferdam_options::paths::typed_path(path.clone());
    match (in_sandbox(from), in_sandbox(to)) {
        (None, Some((sandbox, to))) => Handle::find(&sandbox)?.copy_in(&on_host(from)?, to)?,
        (Some((sandbox, from)), None) => {
            Handle::find(&sandbox)?.copy_out(from, &on_host(to)?)?.iter().for_each(print::note)
        }
        _ => {
            let remedy = "write one as SANDBOX:PATH, and start a host's path that has a colon with `./`";
            return Err(Failure::new("copy", "exactly one of the two paths must be in a sandbox")
                .remedy(remedy)
                .into());
        }
    }
    Ok(0)
}
