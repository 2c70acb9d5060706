//! Not public API: the `ballast` command as a library, so that its tests can reach the argument parser.
#![doc(hidden)]
#![allow(rustdoc::all, reason = "the comments on flags are their help")]

mod admin;
mod admin_client;
mod commands;
mod output;
mod policy_file;
mod signals;
mod simulation;
mod store;
mod sync;
mod table;
mod telemetry;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};

/// Retries, timeouts and circuit breakers that never repeat unsafe work.
#[derive(Debug, Parser)]
#[command(name = "ballast", version)]
struct Cli {
    #[command(subcommand)]
    command: commands::Command,
}

/// The command line, without running anything.
pub fn command() -> clap::Command {
    Cli::command()
}

/// The problems of a scenario file.
pub fn check_scenario(path: &std::path::Path) -> Vec<tower_ballast::policy::Problem> {
    simulation::scenario_file::check(path)
}

/// Runs the command that the process was given.
pub fn main() -> ExitCode {
    Cli::parse()
        .command
        .run()
        .unwrap_or_else(|error| output::report_error(&error))
}
