//! The commands of the server and of a fleet, which `cofferdam` hands over to this binary. So the one that
//! runs as process 1 in each sandbox links no Kubernetes, SQLite or server.

mod fleet;
mod key;
mod operate;
mod serve;

use std::process::ExitCode;

use clap::Parser;
use cofferdam_broker::selftest;
use cofferdam_options::server::Command;
use cofferdam_options::{Status, print};
use cofferdam_supervisor::status::NEVER_STARTED;

/// A sandbox for code that AI agents run
#[derive(Parser)]
#[command(name = "cofferdam", bin_name = "cofferdam", version, args_override_self = true)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Probe the front end's jail in place of serving
    #[arg(long, hide = true)]
    selftest: bool,
}

fn main() -> ExitCode {
    if std::env::args_os().nth(1).is_some_and(|word| word == cofferdam_jail::KEEPER_ARGUMENT) {
        let kept = cofferdam_jail::keep(
            &[(cofferdam_frontend::ROLE, cofferdam_frontend::main), (selftest::ROLE, selftest::main)],
            None,
        );
        return kept.map_or(NEVER_STARTED, |()| 0).into();
    }
    if std::env::args_os().nth(1).is_some_and(|word| word == cofferdam_tree::job::ARGUMENT) {
        return cofferdam_tree::job::main().map_or(NEVER_STARTED, |()| 0).into();
    }
    let result = match Arguments::try_parse() {
        Ok(Arguments { command, selftest }) => match command {
            Command::Serve(arguments) if selftest => serve::selftest(*arguments),
            Command::Serve(arguments) => serve::run(*arguments),
            Command::Key(arguments) => key::run(arguments),
            Command::Tenant(arguments) => operate::tenant(arguments),
            Command::Drain(arguments) => operate::drain(arguments),
            Command::Backup(arguments) => operate::backup(arguments),
            Command::Restore(arguments) => operate::restore(arguments),
            Command::Gateway(arguments) => fleet::gateway(arguments),
            Command::Controller(arguments) => fleet::controller(arguments),
        },
        Err(usage) => {
            let _ = usage.print();
            Ok(if usage.use_stderr() { NEVER_STARTED } else { 0 })
        }
    };
    cofferdam_api::log::flush();
    let status = result.unwrap_or_else(|error| {
        print::note(error);
        NEVER_STARTED
    });
    status.into()
}
