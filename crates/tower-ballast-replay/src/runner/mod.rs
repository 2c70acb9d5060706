//! Taking runs and replays from one stored state to the next.

mod approval;
mod attempt;
mod backfill;
mod delivery;
mod dry_run;
mod gc;
mod governance;
mod interruption;
mod journal;
mod listing;
mod locks;
mod logs;
mod project;
mod publish;
mod replay;
mod resume;
mod reuse;
mod rollback;
mod run;
mod schedule;
mod session;
mod tiers;
mod twins;
mod verify;
mod workplace;

use std::{
    collections::{BTreeMap, HashMap},
    fmt,
    num::NonZeroUsize,
    path::{Path, PathBuf},
    sync::Arc,
};

use tower_ballast::governance::Ledger;
use tower_ballast_store::{
    Database, LedgerStore,
    runs::{Filter, Runs},
};

pub use self::{
    approval::Resolution,
    backfill::Partition,
    dry_run::DryRun,
    gc::{Cleaned, Cleanup},
    listing::{Listed, Query},
    logs::Logs,
    replay::ReplayOptions,
};
use crate::{
    Attempt, Executor, Processes, Progress, Report,
    blobs::Blobs,
    cache::Cache,
    error::{Error, Result},
    exec::{Function, Listener, STDERR},
    inputs::Freezer,
    record::Record,
    remote::Remotes,
};

/// The most runs or replays in a listing.
const MAX_LISTED: u32 = 1000;

type Observer = dyn Fn(&Progress<'_>) + Send + Sync;

/// Runs, replays and rolls back jobs. Clones share everything.
///
/// Dropping one of its futures leaves the run to be [resumed](Runner::resume), and ends the steps
/// unless the executor is [detached](Executor::detached).
/// Wherever a run is named, the start of its id will do, and `last` stands for the one that was started most recently.
#[derive(Clone)]
pub struct Runner {
    database: Database,
    runs: Runs,
    ledger: LedgerStore,
    folder: PathBuf,
    pub(crate) blobs: Blobs,
    cache: Cache,
    pub(crate) remotes: Remotes,
    env: Arc<BTreeMap<String, String>>,
    parallel: NonZeroUsize,
    executor: Arc<dyn Executor>,
    functions: HashMap<String, Function>,
    observer: Option<Arc<Observer>>,
    listener: Option<Arc<Listener>>,
    fresh: bool,
    overwrite_newer: bool,
    until: Option<String>,
    despite: Vec<String>,
}

impl Runner {
    /// A runner that records runs in `database`, and keeps snapshots, logs and lineage in `folder`.
    pub fn new(database: &Database, folder: impl AsRef<Path>) -> Self {
        let folder = std::path::absolute(&folder).unwrap_or_else(|_| folder.as_ref().into());
        let env = std::env::vars_os().filter_map(|(name, value)| {
            Some((name.into_string().ok()?, value.into_string().ok()?))
        });
        let env = Arc::new(env.collect());
        let blobs = Blobs::new(folder.join("snapshots"));
        Self {
            database: database.clone(),
            runs: Runs::new(database),
            ledger: LedgerStore::new(database),
            cache: Cache::new(&folder, &blobs),
            blobs,
            folder,
            remotes: Remotes::new(Arc::clone(&env)),
            env,
            parallel: std::thread::available_parallelism()
                .unwrap_or(NonZeroUsize::MIN)
                .max(NonZeroUsize::MIN.saturating_add(1)),
            executor: Arc::new(Processes),
            functions: HashMap::new(),
            observer: None,
            listener: None,
            fresh: false,
            overwrite_newer: false,
            until: None,
            despite: Vec::new(),
        }
    }

    /// Replaces the process's environment as the source of steps' variables and of every setting.
    #[must_use]
    pub fn environment(
        mut self,
        variables: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
    ) -> Self {
        self.env = Arc::new(
            variables
                .into_iter()
                .map(|(name, value)| (name.into(), value.into()))
                .collect(),
        );
        self.remotes = Remotes::new(Arc::clone(&self.env));
        self
    }

    /// The most steps of one run at a time. By default, the number of cores, and at least two.
    #[must_use]
    pub fn parallel(mut self, steps: NonZeroUsize) -> Self {
        self.parallel = steps;
        self
    }

    /// What runs the steps' commands. By default, [`Processes`].
    #[must_use]
    pub fn executor(mut self, executor: impl Executor) -> Self {
        self.executor = Arc::new(executor);
        self
    }

    /// Provides the closure for steps with `call = "NAME"`. A [`Transient`](crate::Transient) error is retried.
    ///
    /// A closure's code cannot be frozen: a replay runs the one that its own runner provides.
    #[must_use]
    pub fn function<F, Fut>(mut self, name: impl Into<String>, function: F) -> Self
    where
        F: Fn(Attempt) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<(), Box<dyn std::error::Error + Send + Sync>>> + Send + 'static,
    {
        self.functions.insert(name.into(), Function::new(function));
        self
    }

    /// Calls `observer` after each event has been stored, and before it is acted on. It must not block.
    #[must_use]
    pub fn on_progress(mut self, observer: impl Fn(&Progress<'_>) + Send + Sync + 'static) -> Self {
        self.observer = Some(Arc::new(observer));
        self
    }

    /// Calls `listener` with each line that a step writes, as it comes, with secrets masked and control characters escaped.
    #[must_use]
    pub fn on_output(mut self, listener: impl Fn(&Attempt, &str) + Send + Sync + 'static) -> Self {
        self.listener = Some(Arc::new(listener));
        self
    }

    /// Reads every input and runs every step, although the job says `reuse = true`.
    #[must_use]
    pub fn fresh(mut self, fresh: bool) -> Self {
        self.fresh = fresh;
        self
    }

    /// Publishes a run even over the release of one that started later. Otherwise it ends as
    /// [`State::Superseded`](crate::State::Superseded), and can be resumed with this.
    #[must_use]
    pub fn overwrite_newer(mut self, overwrite: bool) -> Self {
        self.overwrite_newer = overwrite;
        self
    }

    /// Runs only this step and those that it depends on, and publishes nothing. The run then rests
    /// as [`Outcome::Paused`](crate::Outcome::Paused), and can be resumed.
    #[must_use]
    pub fn until(mut self, step: impl Into<String>) -> Self {
        self.until = Some(step.into());
        self
    }

    /// Runs irreversible steps although `run`, of the same job and parameters, has run them.
    /// It does not cover a step whose outcome is unknown.
    #[must_use]
    pub fn despite(mut self, run: impl Into<String>) -> Self {
        self.despite.push(run.into());
        self
    }

    /// How a run or replay stands.
    pub async fn status(&self, run: &str) -> Result<Report> {
        self.status_of(&self.load(run).await?).await
    }

    pub(crate) async fn status_of(&self, record: &Record) -> Result<Report> {
        let mut report = self.report(record);
        report.live = self.has_runner(&record.id).await?;
        Ok(report)
    }

    pub(crate) async fn load(&self, run: &str) -> Result<Record> {
        if !is_last(run) {
            let named = run.trim().to_ascii_lowercase();
            return match self.find(&named).await? {
                Some(record) => Ok(record),
                None => self.read(&self.id_starting_with(&named).await?).await,
            };
        }
        for listed in self.runs.list(Filter::default(), MAX_LISTED).await? {
            let record = self.read(&listed.id).await?;
            if !record.is_mere_request() {
                return Ok(record);
            }
        }
        Err(Error::usage("this store has no runs yet"))
    }

    async fn read(&self, id: &str) -> Result<Record> {
        Record::parse(id, &self.runs.entries(id).await?)
    }

    /// The run of a release, unless it is another store's.
    async fn find(&self, id: &str) -> Result<Option<Record>> {
        match self.runs.entries(id).await?.as_slice() {
            [] => Ok(None),
            entries => Record::parse(id, entries).map(Some),
        }
    }

    pub(crate) async fn original_of(&self, record: &Record) -> Result<Option<Record>> {
        match &record.replay {
            Some(replay) => self.load(&replay.original).await.map(Some),
            None => Ok(None),
        }
    }

    /// Newest first.
    pub(crate) async fn replays_of(&self, id: &str) -> Result<Vec<String>> {
        Ok(self
            .runs
            .list(
                Filter {
                    original: Some(id),
                    ..Filter::default()
                },
                MAX_LISTED,
            )
            .await?
            .into_iter()
            .map(|run| run.id)
            .collect())
    }

    pub(crate) fn report(&self, record: &Record) -> Report {
        let failed = record
            .cause
            .as_ref()
            .and_then(|cause| cause.step.as_deref());
        let failed = failed
            .filter(|step| record.step(step).failure.is_some() && record.outputs(step).is_none());
        let log = failed.map(|step| self.stderr_of(&record.id, step, record.step(step).attempts));
        let log = log.filter(|log| log.exists());
        Report::new(
            record,
            self.run_folder(&record.id),
            log.map(|log| (self.log_tail(record, &log), log)),
            self.bundle(record).map(|bundle| bundle.location),
            &self.ledger.location(),
        )
    }

    pub(crate) fn run_folder(&self, id: &str) -> PathBuf {
        self.folder.join("runs").join(id)
    }

    pub(crate) fn stderr_of(&self, id: &str, step: &str, number: u32) -> PathBuf {
        self.step_folder(id, step)
            .join(number.to_string())
            .join(STDERR)
    }

    fn step_folder(&self, id: &str, step: &str) -> PathBuf {
        self.run_folder(id).join("steps").join(step)
    }

    fn freezer<'a>(&'a self, job_folder: &'a Path) -> Freezer<'a> {
        Freezer {
            blobs: &self.blobs,
            remotes: &self.remotes,
            job_folder,
            cache: None,
        }
    }

    /// A variable that is set and not empty.
    fn setting(&self, name: &str) -> Option<&str> {
        self.env
            .get(name)
            .map(String::as_str)
            .filter(|value| !value.is_empty())
    }
}

fn is_last(run: &str) -> bool {
    run.trim().eq_ignore_ascii_case("last")
}

impl fmt::Debug for Runner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Runner")
            .field("database", &self.database)
            .field("folder", &self.folder)
            .finish_non_exhaustive()
    }
}
