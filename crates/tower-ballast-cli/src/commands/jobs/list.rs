//! `ballast runs`

use std::process::ExitCode;

use tower_ballast_replay::{Query, State};

use super::{Common, assignment};
use crate::output;

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// Only those whose id starts so
    prefix: Option<String>,
    /// Only those of the job with this name
    #[arg(long, value_name = "NAME")]
    job: Option<String>,
    /// Only those in one of these states, such as complete or escalate
    #[arg(long = "state", value_name = "STATE", value_delimiter = ',')]
    states: Vec<State>,
    /// Only those whose parameter has this value
    #[arg(long = "param", value_name = "NAME=VALUE", value_parser = assignment)]
    params: Vec<(String, String)>,
    /// The most to list
    #[arg(long, default_value_t = 50)]
    limit: usize,
    #[command(flatten)]
    common: Common,
}

pub(super) async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let mut query = Query::default().limit(args.limit);
    query = args
        .prefix
        .as_deref()
        .into_iter()
        .fold(query, Query::prefix);
    query = args.job.into_iter().fold(query, Query::job);
    query = args.states.into_iter().fold(query, Query::state);
    for (name, value) in args.params {
        query = query.param(name, value);
    }
    let runs = args.common.place.existing().await?.list(&query).await?;
    if args.common.json {
        output::print_json(&runs)?;
    } else if runs.is_empty() {
        output::print("no runs")?;
    } else {
        runs.iter().try_for_each(output::print)?;
    }
    Ok(ExitCode::SUCCESS)
}
