//! The commands for jobs, from `ballast run` to `ballast gc`.

mod backfill;
mod display;
mod list;
mod logs;
mod run;
mod runner;

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::Context;
use tower_ballast_replay::{
    Cleanup, Job, Outcome, ReplayOptions, Report, Resolution, Runner, Slurm,
};
use tracing::level_filters::LevelFilter;

pub(super) use self::runner::Place;
use self::{
    display::Display,
    runner::{Working, explain},
};
use crate::output::{self, WrongCall};

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Command {
    /// Freeze a job's inputs, run its steps and publish their outputs
    Run(run::Args),
    /// Run a job again on its frozen inputs, in a separate place, and compare the outputs
    Replay(Replay),
    /// Approve, once, what a replay or rollback has asked for
    Approve(Approve),
    /// Say whether the irreversible step at which a run stopped has happened
    Resolve(Resolve),
    /// Make the release before a run's current again, once approved
    Rollback(Named),
    /// Tell what happened in a run: timeline, cause, differences, rollback path and energy
    Story(Story),
    /// List runs and replays, newest first
    Runs(list::Args),
    /// Show what a step wrote, with the job's secrets masked
    Logs(logs::Args),
    /// Run a job once for each value of a parameter, skipping those that are published
    Backfill(backfill::Args),
    /// End the Slurm jobs that a killed runner left. The run can still be resumed
    Cancel(Named),
    /// Remove the snapshots that no run needs, and with --keep retire old runs
    Gc(Gc),
}

#[derive(Debug, clap::Args)]
pub(crate) struct Common {
    #[command(flatten)]
    place: Place,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Debug, clap::Args)]
pub(crate) struct Named {
    /// The id of a run or replay, the start of it, or `last`
    run: String,
    #[command(flatten)]
    common: Common,
}

/// For the commands that start runs.
#[derive(Debug, clap::Args)]
pub(crate) struct Starting {
    /// A value for one of the job's parameters
    #[arg(long = "param", value_name = "NAME=VALUE", value_parser = assignment)]
    params: Vec<(String, String)>,
    /// Read every input and run every step, although the job says `reuse = true`
    #[arg(long)]
    fresh: bool,
    /// Run irreversible steps although this run, of the same job and parameters, has run them
    #[arg(long, value_name = "RUN")]
    despite: Vec<String>,
}

fn assignment(text: &str) -> Result<(String, String), String> {
    let (name, value) = text.split_once('=').ok_or("expected NAME=VALUE")?;
    Ok((name.trim().into(), value.into()))
}

impl Starting {
    fn apply_to(&self, runner: Runner) -> Runner {
        self.despite
            .iter()
            .fold(runner.fresh(self.fresh), Runner::despite)
    }

    /// `None` once the file's mistakes have been printed.
    fn load(&self, path: &Path) -> anyhow::Result<Option<Job>> {
        crate::policy_file::require_existing(path)?;
        let mut names = std::collections::HashSet::new();
        if let Some((name, _)) = self.params.iter().find(|(name, _)| !names.insert(name)) {
            return Err(WrongCall(format!("--param gives `{name}` twice")).into());
        }
        match Job::load(path) {
            Ok(job) => Ok(Some(job.with_params(self.params.clone())?)),
            // Each line already says where, and that it is an error.
            Err(mistakes) => {
                eprintln!("{mistakes}");
                Ok(None)
            }
        }
    }
}

#[derive(Debug, clap::Args)]
pub(crate) struct Gc {
    /// Also retire the runs of each publish target that are older than its newest N releases
    #[arg(long, value_name = "N")]
    keep: Option<usize>,
    /// Only report what would go
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    common: Common,
}

#[derive(Debug, clap::Args)]
pub(crate) struct Replay {
    #[command(flatten)]
    named: Named,
    /// Why. Required, except to go on with a replay named by its own id
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
    /// Run only this step and those that depend on it
    #[arg(long, value_name = "STEP", requires = "reason")]
    from: Option<String>,
    /// Reuse the outputs of repeatable and irreversible steps, and so need no approval
    #[arg(long, requires = "reason")]
    skip_effects: bool,
    /// Use the recorded models although the job file now names other versions
    #[arg(long, requires = "reason")]
    pinned_models: bool,
    #[command(flatten)]
    working: Working,
}

#[derive(Debug, clap::Args)]
pub(crate) struct Signed {
    /// Who decides
    #[arg(long, value_name = "NAME")]
    by: String,
    /// Why
    #[arg(long, value_name = "TEXT")]
    reason: String,
}

#[derive(Debug, clap::Args)]
pub(crate) struct Approve {
    #[command(flatten)]
    named: Named,
    #[command(flatten)]
    signed: Signed,
    /// The digest that was reviewed, or its first 12 digits [default: the latest request]
    #[arg(long)]
    digest: Option<String>,
}

#[derive(Debug, clap::Args)]
pub(crate) struct Resolve {
    #[command(flatten)]
    named: Named,
    /// What happened
    #[arg(long = "as", value_name = "OUTCOME", value_parser = ["applied", "not-applied"])]
    outcome: String,
    /// Which step, if several are unknown
    #[arg(long)]
    step: Option<String>,
    #[command(flatten)]
    signed: Signed,
}

#[derive(Debug, clap::Args)]
pub(crate) struct Story {
    #[command(flatten)]
    named: Named,
    /// Also write it as one self-contained page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

pub(super) async fn run(command: Command) -> anyhow::Result<ExitCode> {
    let _telemetry = crate::telemetry::start(LevelFilter::WARN, false)?;
    let result = match command {
        Command::Run(args) => run::run(args).await,
        Command::Replay(args) => replay(args).await,
        Command::Approve(Approve {
            named: Named { run, common },
            signed,
            digest,
        }) => {
            let runner = common.place.existing().await?;
            common.decided(
                runner
                    .approve(&run, &signed.by, &signed.reason, digest.as_deref())
                    .await,
            )
        }
        Command::Resolve(Resolve {
            named: Named { run, common },
            outcome,
            step,
            signed,
        }) => {
            let resolution = if outcome == "applied" {
                Resolution::Applied
            } else {
                Resolution::NotApplied
            };
            let runner = common.place.existing().await?;
            common.decided(
                runner
                    .resolve(
                        &run,
                        step.as_deref(),
                        resolution,
                        &signed.by,
                        &signed.reason,
                    )
                    .await,
            )
        }
        Command::Rollback(Named { run, common }) => common.ended(
            common.place.existing().await?.rollback(&run).await,
            Outcome::RolledBack,
        ),
        Command::Story(args) => story(args).await,
        Command::Runs(args) => list::run(args).await,
        Command::Logs(args) => logs::run(args).await,
        Command::Backfill(args) => backfill::run(args).await,
        Command::Cancel(Named { run, common }) => {
            let runner = common.place.existing().await?.executor(Slurm::default());
            common.decided(runner.cancel(&run).await)
        }
        Command::Gc(args) => gc(args).await,
    };
    result.map_err(explain)
}

async fn replay(args: Replay) -> anyhow::Result<ExitCode> {
    let Named { run, common } = args.named;
    let runner = common.place.existing().await?;
    if args.reason.is_none() && runner.status(&run).await?.original_run_id().is_none() {
        return Err(WrongCall("a new replay needs --reason TEXT".into()).into());
    }
    let replay = async |runner: &Runner| {
        let Some(reason) = args.reason else {
            return runner.resume(&run).await;
        };
        let options = ReplayOptions::new(reason)
            .skip_effects(args.skip_effects)
            .pinned_models(args.pinned_models);
        let options = args
            .from
            .into_iter()
            .fold(options, ReplayOptions::from_step);
        runner.replay(&run, options).await
    };
    let report = args
        .working
        .work(runner, &Display::of_steps(), replay)
        .await?;
    common.ended(Ok(report), Outcome::Complete)
}

async fn gc(
    Gc {
        keep,
        dry_run,
        common,
    }: Gc,
) -> anyhow::Result<ExitCode> {
    let cleanup = keep
        .into_iter()
        .fold(Cleanup::default().dry_run(dry_run), Cleanup::keep);
    let cleaned = common.place.existing().await?.gc(cleanup).await?;
    output::print_report(&cleaned, common.json)?;
    let report = serde_json::to_value(&cleaned)?;
    Ok(match report["unreadable_targets"].as_object() {
        Some(targets) if !targets.is_empty() => ExitCode::FAILURE,
        _ => ExitCode::SUCCESS,
    })
}

async fn story(
    Story {
        named: Named { run, common },
        html,
    }: Story,
) -> anyhow::Result<ExitCode> {
    let story = common.place.existing().await?.story(&run).await?;
    if let Some(path) = html {
        std::fs::write(&path, story.to_html())
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    output::print_report(&story, common.json)?;
    Ok(ExitCode::SUCCESS)
}

type Done = Result<Report, tower_ballast_replay::Error>;

impl Common {
    /// For a command whose work is done whatever the run's state.
    fn decided(&self, result: Done) -> anyhow::Result<ExitCode> {
        output::print_report(&result?, self.json)?;
        Ok(ExitCode::SUCCESS)
    }

    fn ended(&self, result: Done, wanted: Outcome) -> anyhow::Result<ExitCode> {
        let report = result?;
        output::print_report(&report, self.json)?;
        Ok(ExitCode::from(match report.outcome() {
            outcome if outcome == wanted => 0,
            Outcome::Paused => 0,
            Outcome::Diverged => 3,
            Outcome::AwaitingApproval => 4,
            Outcome::Unknown => 5,
            _ => 1,
        }))
    }
}
