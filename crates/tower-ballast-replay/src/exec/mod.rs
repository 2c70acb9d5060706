//! Running one attempt of one step. The runner does everything before and after.

mod function;
mod leader;
mod log_limit;
mod output;
mod process;
mod slurm;

use std::{
    collections::BTreeMap,
    fmt, io,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, SystemTime},
};

pub(crate) use function::Function;
pub use function::Transient;
pub(crate) use leader::{GRACE, Leaders};
pub(crate) use log_limit::limit_logs;
pub(crate) use output::{Listener, Log, follow};
pub use process::Processes;
pub use slurm::Slurm;

use crate::job::Resources;

/// `EX_TEMPFAIL`: the exit code by which a step asks to be tried again.
pub(crate) const TEMPFAIL: i32 = 75;
pub(crate) const STDOUT: &str = "stdout.log";
pub(crate) const STDERR: &str = "stderr.log";

/// Runs a step's command. [`Processes`] does so on this machine, and [`Slurm`] on a cluster.
#[async_trait::async_trait]
pub trait Executor: Send + Sync + 'static {
    /// Runs `command` in the attempt's folder, with only its environment, writing to its logs.
    ///
    /// The future is dropped when the step times out or the run is lost. All work must end then,
    /// or by the time [`cancel`](Self::cancel) returns, unless the executor is [detached](Self::detached).
    async fn execute(&self, command: &[String], attempt: &Attempt) -> Exit;

    /// Whether work outlives the future, as a job in a queue does. Such an executor enforces
    /// [`Attempt::timeout`] itself, from the work's start, and provides the methods below.
    fn detached(&self) -> bool {
        false
    }

    /// It is recorded with each detached attempt, which only an executor of the same name may take up.
    fn name(&self) -> &str {
        "custom"
    }

    /// Waits for an attempt that an earlier runner left running. Find it by [`Attempt::id`].
    async fn reattach(&self, _attempt: &Attempt) -> Exit {
        Exit::Lost("its executor cannot find it again".into())
    }

    /// Returns once the attempt has ended and can never start. It is also called for one that was
    /// lost or timed out, and no other attempt of the step starts until it succeeds.
    async fn cancel(&self, _attempt: &Attempt) -> io::Result<()> {
        Ok(())
    }
}

/// How an attempt ended.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Exit {
    /// The command exited with this code.
    Code(i32),
    /// This signal killed it.
    Signal(i32),
    /// It may have run, but what ran it was lost, for this reason.
    Lost(String),
    /// It certainly did not run, for this reason.
    NotStarted(String),
    /// It certainly did not run, for a reason that may pass. In doubt, it is `Lost`.
    Unavailable(String),
    /// It ran for longer than its timeout, and has been ended.
    TimedOut,
}

/// One attempt of a step: a fresh folder that holds its code and `in/`, and an empty `out/`.
#[derive(Clone)]
pub struct Attempt {
    pub(crate) id: String,
    pub(crate) run_id: String,
    pub(crate) step: String,
    pub(crate) folder: PathBuf,
    pub(crate) logs: PathBuf,
    pub(crate) env: BTreeMap<String, String>,
    pub(crate) secrets: BTreeMap<String, String>,
    pub(crate) timeout: Duration,
    pub(crate) resources: Resources,
    pub(crate) leaders: Arc<Leaders>,
}

impl Attempt {
    /// Tells the step when its time, which starts now, runs out: in seconds since 1970.
    pub(crate) fn set_deadline(&mut self) {
        let deadline = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default() + self.timeout;
        let deadline = format!("{}.{:03}", deadline.as_secs(), deadline.subsec_millis());
        self.env.insert("BALLAST_DEADLINE".into(), deadline);
    }

    /// A name that no other attempt has, and that is the same after a resume.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// The run or replay that this attempt belongs to.
    pub fn run_id(&self) -> &str {
        &self.run_id
    }

    /// The step's name.
    pub fn step(&self) -> &str {
        &self.step
    }

    /// The working folder.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The path of an input (`stations`) or of an earlier step's output (`clean/clean.csv`).
    pub fn input(&self, name: &str) -> PathBuf {
        self.folder.join("in").join(name)
    }

    /// Where to write an output.
    pub fn output(&self, name: &str) -> PathBuf {
        self.folder.join("out").join(name)
    }

    /// The step's whole environment, secrets included.
    pub fn env(&self) -> impl Iterator<Item = (&str, &str)> {
        self.public_env().chain(self.secrets())
    }

    /// The variables that may be stored, as a scheduler does. They include `BALLAST_RUN_ID`,
    /// `BALLAST_STEP`, `BALLAST_ATTEMPT` and, unless the executor is detached, `BALLAST_DEADLINE`.
    pub fn public_env(&self) -> impl Iterator<Item = (&str, &str)> {
        pairs(&self.env)
    }

    /// The other variables.
    pub fn secrets(&self) -> impl Iterator<Item = (&str, &str)> {
        pairs(&self.secrets)
    }

    /// How long it may run.
    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// What to reserve for it.
    pub fn resources(&self) -> Resources {
        self.resources
    }

    /// The file for standard output.
    pub fn stdout(&self) -> PathBuf {
        self.logs.join(STDOUT)
    }

    /// The file for standard error.
    pub fn stderr(&self) -> PathBuf {
        self.logs.join(STDERR)
    }
}

fn pairs(variables: &BTreeMap<String, String>) -> impl Iterator<Item = (&str, &str)> {
    variables
        .iter()
        .map(|(name, value)| (name.as_str(), value.as_str()))
}

impl fmt::Debug for Attempt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Attempt")
            .field("run_id", &self.run_id)
            .field("step", &self.step)
            .field("folder", &self.folder)
            .finish_non_exhaustive()
    }
}
