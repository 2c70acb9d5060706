//! The options from which the job commands make their runner.

use std::{
    collections::BTreeSet,
    num::NonZeroUsize,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, PoisonError},
};

use clap::builder::{PathBufValueParser, TypedValueParser};
use tokio::signal::unix::{SignalKind, signal};
use tower_ballast::policy::Problem;
use tower_ballast_replay::{Error, ErrorKind, Job, Progress, Query, Report, Runner, Slurm, State};
use tower_ballast_store::Database;

use super::display::Display;
use crate::{output::WrongCall, store::StoreArg};

/// On a cluster, this machine's cores say nothing of how many steps can run.
const QUEUED_STEPS: NonZeroUsize = NonZeroUsize::new(64).unwrap();

/// Where runs are kept.
#[derive(Debug, clap::Args)]
pub(crate) struct Place {
    #[command(flatten)]
    store: StoreArg,
    /// The folder of snapshots, logs and lineage [default: NAME.jobs beside a SQLite store, else .ballast/state.jobs]
    #[arg(long, value_name = "DIR", env = "BALLAST_JOBS_DIR", value_parser = PathBufValueParser::new().try_map(folder))]
    jobs_dir: Option<PathBuf>,
}

fn folder(path: PathBuf) -> Result<PathBuf, &'static str> {
    match path.to_string_lossy().contains("://") {
        true => Err("give a folder's path, not a URL; machines share the folder by mounting it"),
        false => Ok(path),
    }
}

impl Place {
    pub(super) async fn create(&self) -> anyhow::Result<Runner> {
        Ok(self.runner(&self.store.open().await?))
    }

    /// Refuses a default store that may not be the one with the job's earlier runs. A retry from
    /// another working folder would find none of them there, and repeat an irreversible step.
    pub(super) async fn check_fits(&self, job: &Job) -> anyhow::Result<()> {
        if !self.store.is_default()
            || !job.has_irreversible_step()
            || Path::new(".").canonicalize()? == job.folder()
        {
            return Ok(());
        }
        if !self.store.is_missing_file() {
            let its_runs = Query::default().job(job.name()).limit(1);
            if !self.existing().await?.list(&its_runs).await?.is_empty() {
                return Ok(());
            }
        }
        anyhow::bail!(WrongCall(format!(
            "the job `{}` has an irreversible step, and the working folder has no store with its runs, \
             so a retry could repeat that step.\n  \
             Run it from the job file's folder, or name the store that every try uses, as in:\n  \
             --store {:?}",
            job.name(),
            job.folder().join(crate::store::DEFAULT)
        )))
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

    /// For a command that must leave nothing behind: a store that is not there yet is made in `scratch`.
    pub(super) async fn existing_or_in(&self, scratch: &Path) -> anyhow::Result<Runner> {
        match self.store.is_missing_file() {
            true => {
                let location = scratch.join("state.db");
                Ok(self.runner(&Database::open(&location.to_string_lossy()).await?))
            }
            false => self.existing().await,
        }
    }

    fn runner(&self, database: &Database) -> Runner {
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
    /// The most steps at a time [default: the number of cores, and at least 2; on Slurm, 64]
    #[arg(long, value_name = "N")]
    parallel: Option<NonZeroUsize>,
    /// Show no progress
    #[arg(long, short)]
    quiet: bool,
    /// Copy each line of the steps' output to standard error as it comes
    #[arg(long)]
    stream: bool,
    /// What runs the steps
    #[arg(long, value_name = "NAME", default_value = "local")]
    executor: Executor,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Executor {
    Local,
    Slurm,
}

impl Working {
    /// Does `work` with these options. Ctrl-C or SIGTERM ends its steps, and says how to go on.
    pub(super) async fn work<T>(
        &self,
        mut runner: Runner,
        display: &Display,
        work: impl AsyncFnOnce(&Runner) -> Result<T, Error>,
    ) -> anyhow::Result<T> {
        if self.executor == Executor::Slurm {
            runner = runner.executor(Slurm::default()).parallel(QUEUED_STEPS);
        }
        runner = self.parallel.into_iter().fold(runner, Runner::parallel);
        if self.stream {
            let display = display.clone();
            runner = runner.on_output(move |attempt, line| {
                display.line(format_args!("{} | {line}", attempt.step()));
            });
        }
        let open = OpenRuns::default();
        let (seen, shown) = (open.clone(), (!self.quiet).then(|| display.clone()));
        shown.iter().for_each(Display::show_bar);
        let runner = runner.on_progress(move |progress| {
            seen.note(progress);
            shown.iter().for_each(|display| display.event(progress));
        });
        let result = cancel_on_signal(&runner, &open, display, work(&runner)).await;
        display.clear();
        result
    }
}

/// The runs that this process has taken up, and that may have steps under way.
#[derive(Clone, Default)]
struct OpenRuns(Arc<Mutex<BTreeSet<String>>>);

impl OpenRuns {
    fn note(&self, progress: &Progress<'_>) {
        let mut ids = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        match progress.state() {
            State::Execute | State::Verify => ids.insert(progress.run_id().into()),
            _ => ids.remove(progress.run_id()),
        };
    }

    fn ids(&self) -> BTreeSet<String> {
        self.0
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .clone()
    }
}

async fn cancel_on_signal<T>(
    runner: &Runner,
    open: &OpenRuns,
    display: &Display,
    work: impl Future<Output = Result<T, Error>>,
) -> anyhow::Result<T> {
    let (mut interrupt, mut terminate) = (
        signal(SignalKind::interrupt())?,
        signal(SignalKind::terminate())?,
    );
    let mut stopped = async || {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    };
    tokio::select! {
        result = work => return Ok(result?),
        () = stopped() => {}
    }
    display.line("stopping the steps; signal again to leave without waiting for them");
    let mut cancellations = tokio::task::JoinSet::new();
    for id in open.ids() {
        let runner = runner.clone();
        cancellations.spawn(async move { runner.cancel(&id).await });
    }
    let left = || {
        let resumes = open.ids().into_iter();
        let resumes: String = resumes
            .map(|id| format!("\n  ballast run --resume {id}"))
            .collect();
        format!(
            "stopped before its steps were seen to end; `ballast cancel RUN` ends any that are left in Slurm. \
             To go on:{resumes}"
        )
    };
    let reports = tokio::select! {
        results = cancellations.join_all() => results.into_iter().collect::<Result<Vec<_>, _>>(),
        () = stopped() => anyhow::bail!(left()),
    };
    let reports = reports.map_err(|error| anyhow::anyhow!("{error}\n{}", left()))?;
    let next = reports.iter().filter_map(Report::next_command);
    match next
        .map(|command| format!("\n  {command}"))
        .collect::<String>()
    {
        next if next.is_empty() => {
            anyhow::bail!("stopped while no step was running; to go on, repeat the command")
        }
        next => anyhow::bail!("stopped, and its steps have ended. To go on:{next}"),
    }
}

/// Gives the library's usage errors their exit code.
pub(super) fn explain(error: anyhow::Error) -> anyhow::Error {
    match error.downcast_ref::<Error>() {
        Some(usage) if usage.kind() == ErrorKind::Usage => WrongCall(usage.to_string()).into(),
        _ => error,
    }
}
