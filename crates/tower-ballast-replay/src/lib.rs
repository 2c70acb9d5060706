//! Jobs with three retry tiers, verified replay, rollback and lineage. Unix only.
//!
//! A [`Job`] is a DAG of steps, each a command or an async closure. A [`Runner`] freezes what the
//! job reads, runs the steps, and records every move in a store. A replay runs the same steps on the
//! same frozen inputs, in a separate place, and fails on any difference.
//!
//! ```
//! use tower_ballast_replay::{Job, ReplayOptions, Runner, State};
//! use tower_ballast_store::Database;
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let temporary = tempfile::tempdir()?;
//! # let folder = temporary.path();
//! # std::fs::write(folder.join("rain.csv"), "4\n7\n")?;
//! let job = Job::parse(r#"
//!     name = "rain"
//!     inputs.rain.path = "rain.csv"
//!     steps.count = { call = "count", inputs = ["rain"], outputs = ["days"] }
//! "#, folder)?;
//!
//! let database = Database::open(&folder.join("state.db").to_string_lossy()).await?;
//! let runner = Runner::new(&database, folder.join("state.jobs")).function("count", |attempt| async move {
//!     let days = tokio::fs::read_to_string(attempt.input("rain")).await?.lines().count();
//!     Ok(tokio::fs::write(attempt.output("days"), days.to_string()).await?)
//! });
//!
//! let run = runner.run(&job).await?;
//! let replay = runner.replay(run.run_id(), ReplayOptions::new("audit")).await?;
//! assert_eq!((replay.state(), replay.delta_ok()), (State::Complete, Some(true)));
//! # Ok(()) }
//! ```
//!
//! | Tier | When | Then |
//! | --- | --- | --- |
//! | 1 | exit 75, a [`Transient`] error, a timeout, or a listed exit code | at most 3 attempts, full jitter |
//! | 2 | a signal, a lost node, a corrupt snapshot, or tier 1 used up | one more attempt, on inputs verified anew |
//! | 3 | any other failure, or tier 2 failed | no further attempt until a person [retries](Runner::retry); a replay request is opened |
//!
//! Stopping the runner spends no tier. An irreversible step that may have run has no tiers: the run stops as [`State::Unknown`].
#![cfg(unix)]

mod blobs;
mod cache;
mod diff;
mod energy;
mod environment;
mod error;
mod exec;
mod files;
mod gate;
mod inputs;
mod job;
mod local_check;
mod progress;
mod provenance;
mod record;
mod remote;
mod report;
mod runner;
mod secrets;
mod story;
mod text;

pub use error::{Error, ErrorKind};
pub use exec::{Attempt, Executor, Exit, Processes, Slurm, Transient};
pub use job::{Job, Resources};
pub use progress::Progress;
pub use record::State;
pub use report::{Outcome, Report};
pub use runner::{
    Cleaned, Cleanup, DryRun, Listed, Logs, Partition, Query, ReplayOptions, Resolution, Runner,
};
pub use story::Story;
