//! Logs, traces and metrics, for the commands that make calls.

use std::path::Path;

use anyhow::Context;
use tower_ballast::telemetry::{RunSummary, Tally};
use tower_ballast_otel::{Setup, Telemetry};
use tower_ballast_proxy::LogQueue;
use tracing::level_filters::LevelFilter;

use crate::output::WrongCall;

/// Keep the result until the command ends. `metrics` says whether anything will serve them.
pub(crate) fn start(log_level: LevelFilter, metrics: bool) -> Result<Telemetry, WrongCall> {
    let setup = Setup::new("ballast").log_level(log_level).metrics(metrics);
    setup.init().map_err(|error| WrongCall(error.to_string()))
}

/// The same for a server, whose calls must not wait for the log's reader.
pub(crate) fn start_serving(log: &LogQueue, metrics: bool) -> Result<Telemetry, WrongCall> {
    let log = log.clone();
    let started = Setup::new("ballast")
        .metrics(metrics)
        .init_with_writer(move || log.clone());
    started.map_err(|error| WrongCall(error.to_string()))
}

#[derive(serde::Serialize)]
struct SummaryFile {
    #[serde(flatten)]
    total: RunSummary,
    runs: Vec<RunSummary>,
}

/// Writes the summary of all calls, under `name`, with that of each run id inside it.
pub(crate) fn write_summary(path: &Path, tally: &Tally, name: &str) -> anyhow::Result<()> {
    let summary = SummaryFile {
        total: tally.total(name),
        runs: tally.runs(),
    };
    std::fs::write(path, serde_json::to_string_pretty(&summary)? + "\n")
        .with_context(|| format!("cannot write --summary {}", path.display()))
}
