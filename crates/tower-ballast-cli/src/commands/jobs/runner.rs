//! The options from which the job commands make their runner.

use std::{
    io::Write,
    num::NonZeroUsize,
    path::{Path, PathBuf},
    time::Duration,
};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tower_ballast::policy::Problem;
use tower_ballast_replay::{Error, ErrorKind, Runner};

use crate::{output::WrongCall, store::StoreArg};

/// Where runs are kept.
#[derive(Debug, clap::Args)]
pub(crate) struct Place {
    #[command(flatten)]
    store: StoreArg,
    /// The folder of snapshots, logs and lineage [default: NAME.jobs beside a SQLite store, else .ballast/state.jobs]
    #[arg(long, value_name = "DIR", env = "BALLAST_JOBS_DIR")]
    jobs_dir: Option<PathBuf>,
}

impl Place {
    pub(super) async fn create(&self) -> anyhow::Result<Runner> {
        Ok(self.runner(&self.store.open().await?))
    }

    /// For `ballast check --run`.
    pub(crate) fn check(&self, run: &str) -> anyhow::Result<Vec<Problem>> {
        let check = async { Ok(self.existing().await?.check(run).await?) };
        tokio::runtime::Runtime::new()?
            .block_on(check)
            .map_err(explain)
    }

    pub(super) async fn existing(&self) -> anyhow::Result<Runner> {
        Ok(self.runner(&self.store.open_existing().await?))
    }

    fn runner(&self, database: &tower_ballast_store::Database) -> Runner {
        let name = database.to_string();
        let beside = || {
            Path::new(if name.contains("://") {
                ".ballast/state"
            } else {
                &name
            })
            .with_extension("jobs")
        };
        Runner::new(database, self.jobs_dir.clone().unwrap_or_else(beside))
    }
}

/// For the commands that run steps.
#[derive(Debug, clap::Args)]
pub(crate) struct Working {
    /// The most steps at a time [default: the number of cores, and at least 2]
    #[arg(long, value_name = "N")]
    parallel: Option<NonZeroUsize>,
    /// Show no progress
    #[arg(long, short)]
    quiet: bool,
}

impl Working {
    /// Progress goes to standard error: a line for each event and, on a terminal, a bar beneath them.
    pub(super) fn apply(&self, runner: Runner) -> Runner {
        let runner = self.parallel.into_iter().fold(runner, Runner::parallel);
        if self.quiet {
            return runner;
        }
        let style = ProgressStyle::with_template("{msg} [{bar:30}] {pos}/{len} steps, {elapsed}");
        let style = style
            .unwrap_or_else(|_| ProgressStyle::default_bar())
            .progress_chars("=> ");
        let bar = ProgressBar::no_length()
            .with_style(style)
            .with_finish(ProgressFinish::AndClear);
        runner.on_progress(move |progress| {
            if bar.length().is_none() {
                bar.enable_steady_tick(Duration::from_secs(1));
            }
            let (finished, all) = progress.steps();
            bar.set_length(all as u64);
            bar.set_position(finished as u64);
            bar.set_message(progress.state().to_string());
            // A closed standard error must not end the run.
            let _ = bar.suspend(|| writeln!(std::io::stderr(), "{progress}"));
        })
    }
}

/// Gives the library's usage errors their exit code.
pub(super) fn explain(error: anyhow::Error) -> anyhow::Error {
    match error.downcast_ref::<Error>() {
        Some(usage) if usage.kind() == ErrorKind::Usage => WrongCall(usage.to_string()).into(),
        _ => error,
    }
}
