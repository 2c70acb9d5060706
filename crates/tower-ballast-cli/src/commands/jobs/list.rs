//! `ballast runs`

use std::process::ExitCode;

use serde_json::{Value, json};
use tower_ballast_store::runs::{Listed, Runs};

use crate::{output, store::StoreArg};

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// The most to list
    #[arg(long, default_value_t = 50)]
    limit: u32,
    #[command(flatten)]
    store: StoreArg,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub(super) async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let runs = Runs::new(&args.store.open_existing().await?)
        .list(None, args.limit)
        .await?;
    let created = |run: &Listed| jiff::Timestamp::try_from(run.created_at).unwrap_or_default();
    if args.json {
        let as_json = |run: &Listed| json!({ "run_id": run.id, "job": run.job, "state": run.state, "original_run_id": run.original, "created_at": created(run) });
        output::print_json(&runs.iter().map(as_json).collect::<Value>())?;
    } else if runs.is_empty() {
        output::print("no runs")?;
    } else {
        for run in &runs {
            let replays = run
                .original
                .as_ref()
                .map(|original| format!(", replaying {original}"))
                .unwrap_or_default();
            output::print(format_args!(
                "{}  {:.0}  {:<8}  {}{replays}",
                run.id,
                created(run),
                run.state,
                run.job
            ))?;
        }
    }
    Ok(ExitCode::SUCCESS)
}
