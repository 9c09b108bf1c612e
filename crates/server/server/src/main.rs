//! The commands `serve`, `key`, `gateway` and `controller`, which `cofferdam` hands over to this binary. So the one that
//! runs as process 1 in each sandbox links no Kubernetes, SQLite or server.

mod fleet;
mod key;
mod serve;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use cofferdam_options::{Status, manual, print};
use cofferdam_supervisor::status::NEVER_STARTED;

/// A sandbox for code that AI agents run
#[derive(Parser)]
#[command(name = "cofferdam", bin_name = "cofferdam", version, args_override_self = true)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

// With `defer`, a doc comment on a struct of arguments would replace its command's.
#[derive(Subcommand)]
#[command(defer = true)]
enum Command {
    /// Serve E2B's API to several tenants
    Serve(Box<serve::Arguments>),
    /// Create, list and revoke the server's keys
    Key(key::Arguments),
    /// Serve the same API in front of a fleet of servers on Kubernetes
    Gateway(fleet::Gateway),
    /// Rotate a fleet's hosts when they are old, vulnerable or tainted
    Controller(fleet::Controller),
    /// Write these commands' man pages
    #[command(hide = true)]
    Manual { directory: std::path::PathBuf },
}

fn main() -> ExitCode {
    if std::env::args_os().nth(1).is_some_and(|word| word == cofferdam_jail::KEEPER_ARGUMENT) {
        let kept = cofferdam_jail::keep(&[(cofferdam_frontend::ROLE, cofferdam_frontend::main)]);
        return kept.map_or(NEVER_STARTED, |()| 0).into();
    }
    let result = match Arguments::try_parse().map(|arguments| arguments.command) {
        Ok(Command::Serve(arguments)) => serve::run(*arguments),
        Ok(Command::Key(arguments)) => key::run(arguments),
        Ok(Command::Gateway(arguments)) => fleet::gateway(arguments),
        Ok(Command::Controller(arguments)) => fleet::controller(arguments),
        Ok(Command::Manual { directory }) => manual::pages(Arguments::command(), &directory, false),
        Err(usage) => {
            let _ = usage.print();
            Ok(if usage.use_stderr() { NEVER_STARTED } else { 0 })
        }
    };
    let status = result.unwrap_or_else(|error| {
        print::note(error);
        NEVER_STARTED
    });
    status.into()
}
