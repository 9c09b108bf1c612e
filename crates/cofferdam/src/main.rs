//! The `cofferdam` command.

mod doctor;
mod image;
mod kernel;
mod learn;
mod load;
mod log;
mod options;
mod policy;
mod print;
mod report;
mod run;
mod seccomp;
mod selftest;

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use cofferdam_runtime::status;

/// A sandbox for code that AI agents run
#[derive(Parser)]
#[command(name = "cofferdam", version, args_override_self = true)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run one command in a sandbox, then destroy the sandbox
    Run(run::Arguments),
    /// Run a trusted command, and write the least policy that it needed
    Learn(learn::Arguments),
    /// Import, pull, list and remove root filesystems
    #[command(subcommand)]
    Image(image::Command),
    /// Write, check and explain policies
    #[command(subcommand)]
    Policy(policy::Command),
    /// Add, list and remove the kernels that microVMs boot
    #[command(subcommand)]
    Kernel(kernel::Command),
    /// Read and verify audit logs
    #[command(subcommand)]
    Log(log::Command),
    /// Probe each layer of a sandbox; exits with 1 if one gives way, or 2 if a group of probes cannot run
    Selftest(selftest::Arguments),
    /// Write one HTML page: the layers, the probes, the host, and a sandbox's timeline
    Report(report::Arguments),
    /// Check that the host's kernel is patched, and that it can isolate
    Doctor(doctor::Arguments),
}

/// A command's exit status, or the reason that it could not do its job.
type Status = Result<u8, Box<dyn std::error::Error>>;

fn main() -> ExitCode {
    if let Some(status) =
        cofferdam_runtime::play_internal_role().or_else(cofferdam_selftest::play_internal_role)
    {
        return status.into();
    }
    let result = match Arguments::try_parse().map(|arguments| arguments.command) {
        Ok(Command::Run(arguments)) => run::run(arguments),
        Ok(Command::Learn(arguments)) => learn::run(arguments),
        Ok(Command::Image(command)) => image::run(command),
        Ok(Command::Policy(command)) => policy::run(command),
        Ok(Command::Kernel(command)) => kernel::run(command),
        Ok(Command::Log(command)) => log::run(command),
        Ok(Command::Selftest(arguments)) => selftest::run(arguments),
        Ok(Command::Report(arguments)) => report::run(arguments),
        Ok(Command::Doctor(arguments)) => doctor::run(arguments),
        Err(usage) => {
            let _ = usage.print();
            Ok(if usage.use_stderr() { status::NEVER_STARTED } else { 0 })
        }
    };
    let status = result.unwrap_or_else(|error| {
        print::note(error);
        status::NEVER_STARTED
    });
    status.into()
}
