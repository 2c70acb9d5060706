//! `ballast logs`

use std::{io, process::ExitCode};

use super::Named;
use crate::output;

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    named: Named,
    /// One of its steps
    step: String,
    /// Which attempt, from 1 [default: the last]
    #[arg(long, value_name = "N")]
    attempt: Option<u32>,
}

pub(super) async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let Named { run, common } = args.named;
    let runner = common.place.existing().await?;
    let logs = runner.logs(&run, &args.step, args.attempt).await?;
    if common.json {
        output::print_json(&logs)?;
    } else if let Err(error) = logs.write_to(io::stdout().lock())
        && error.kind() != io::ErrorKind::BrokenPipe
    {
        return Err(error.into());
    }
    Ok(ExitCode::SUCCESS)
}
