//! `ballast explain`

use std::path::PathBuf;
use std::process::ExitCode;

use crate::{output, policy_file};

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// A service's policy file. The defaults.toml beside it and the environment apply too
    file: PathBuf,
    /// Print JSON, with durations in milliseconds and sizes in bytes
    #[arg(long)]
    json: bool,
}

pub(super) fn run(args: Args) -> anyhow::Result<ExitCode> {
    let (_, policy) = policy_file::load(&args.file)?;
    output::print_report(&policy.explain(), args.json)?;
    Ok(ExitCode::SUCCESS)
}
