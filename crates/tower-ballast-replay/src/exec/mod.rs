//! Running one attempt of one step. The runner does everything before and after.

mod function;
mod process;

use std::{
    collections::BTreeMap,
    fmt,
    path::{Path, PathBuf},
};

pub(crate) use function::Function;
pub use function::Transient;
pub use process::Processes;

/// `EX_TEMPFAIL`: the exit code by which a step asks to be tried again.
pub(crate) const TEMPFAIL: i32 = 75;
pub(crate) const STDERR: &str = "stderr.log";

/// Runs a step's command. [`Processes`] does so on this machine; implement this to do it on a cluster.
#[async_trait::async_trait]
pub trait Executor: Send + Sync + 'static {
    /// Runs `command` in the attempt's folder, with only its environment, writing to its logs.
    ///
    /// The future is dropped when the step times out or the run is lost. All work must end then.
    async fn execute(&self, command: &[String], attempt: &Attempt) -> Exit;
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
}

/// One attempt of a step: a fresh folder that holds its code and `in/`, and an empty `out/`.
#[derive(Clone)]
pub struct Attempt {
    pub(crate) run_id: String,
    pub(crate) step: String,
    pub(crate) folder: PathBuf,
    pub(crate) logs: PathBuf,
    pub(crate) env: BTreeMap<String, String>,
}

impl Attempt {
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
        self.env
            .iter()
            .map(|(name, value)| (name.as_str(), value.as_str()))
    }

    /// The file for standard output.
    pub fn stdout(&self) -> PathBuf {
        self.logs.join("stdout.log")
    }

    /// The file for standard error.
    pub fn stderr(&self) -> PathBuf {
        self.logs.join(STDERR)
    }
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

/// The end of a log, or nothing if there is none.
pub(crate) fn log_tail(path: &Path) -> String {
    use std::io::{Read, Seek, SeekFrom};
    const TAIL: u64 = 2000;
    let read = || {
        let mut file = std::fs::File::open(path)?;
        file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(TAIL)))?;
        let mut bytes = Vec::new();
        file.take(TAIL).read_to_end(&mut bytes)?;
        std::io::Result::Ok(bytes)
    };
    String::from_utf8_lossy(&read().unwrap_or_default())
        .trim_end()
        .to_owned()
}
