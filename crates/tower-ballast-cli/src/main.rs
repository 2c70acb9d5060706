//! The `ballast` command. It exits 0 on success, 1 on a finding or a failure, 2 on a wrong call.

mod admin;
mod commands;
#[cfg(all(test, unix))]
mod flags;
mod log_queue;
#[cfg(all(test, unix))]
mod manual;
mod output;
mod policy_file;
mod proxy;
mod simulation;
mod store;
mod table;
mod telemetry;

use std::process::ExitCode;

use clap::Parser;

/// Retries, timeouts and circuit breakers that never repeat unsafe work.
#[derive(Debug, Parser)]
#[command(name = "ballast", version)]
struct Cli {
    #[command(subcommand)]
    command: commands::Command,
}

fn main() -> ExitCode {
    Cli::parse()
        .command
        .run()
        .unwrap_or_else(|error| output::report_error(&error))
}
