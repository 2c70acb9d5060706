//! `ballast simulate`

use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;

use crate::output;
use crate::simulation::{Columns, scenario_file, simulate};

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// A service's policy file
    file: PathBuf,
    /// blip, outage, flaky, slow, throttled, overload, saturated, rate-limited, replica-dead,
    /// replica-failing, replica-slow, tail, noisy-tenant, failing-route, or a scenario file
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
    /// Add a column for the retry, breaker, limit and timeout layers, built by hand with no settings
    #[arg(long, conflicts_with = "svg")]
    by_hand: bool,
}

pub(super) fn run(args: Args) -> anyhow::Result<ExitCode> {
    let scenario = scenario_file::find(&args.scenario)?;
    let columns = Columns {
        naive: !args.no_naive,
        by_hand: args.by_hand,
    };
    let report = simulate(&args.file, scenario, args.seed, columns)?;
    output::print_report(&report, args.json)?;
    if let Some(path) = &args.svg {
        fs::write(path, report.svg())
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(ExitCode::SUCCESS)
}
