//! `ballast simulate`

use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;

use crate::output;
use crate::simulation::{Scenario, simulate};

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// A service's policy file
    file: PathBuf,
    /// blip, outage, flaky, slow, throttled, overload, saturated, rate-limited, replica-dead,
    /// replica-failing, replica-slow, tail, or a scenario file
    #[arg(long, default_value = "overload", value_name = "NAME|FILE")]
    scenario: String,
    /// The same seed gives the same output
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Draw the timeline into this file
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
    /// Print JSON, with the timeline second by second
    #[arg(long)]
    json: bool,
    /// Leave out the naive retries, which take longest to simulate
    #[arg(long, conflicts_with = "svg")]
    no_naive: bool,
}

pub(super) fn run(args: Args) -> anyhow::Result<ExitCode> {
    let scenario = Scenario::find(&args.scenario)?;
    let report = simulate(&args.file, scenario, args.seed, !args.no_naive)?;
    output::print_report(&report, args.json)?;
    if let Some(path) = &args.svg {
        fs::write(path, report.svg())
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(ExitCode::SUCCESS)
}
