//! `ballast run`

use std::{path::PathBuf, process::ExitCode};

use tower_ballast_replay::{Job, Outcome, Runner};

use super::{Common, Starting, display::Display, runner::Working};
use crate::output::{self, WrongCall};

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// A job file
    #[arg(required_unless_present = "resume")]
    job: Option<PathBuf>,
    /// Take this run further, with the job as it was frozen. Failed steps get new attempts
    #[arg(long, value_name = "RUN", conflicts_with = "params")]
    resume: Option<String>,
    /// Only say which steps would run, and why
    #[arg(long, conflicts_with = "resume")]
    dry_run: bool,
    /// Run only this step and those that it depends on, and publish nothing
    #[arg(long, value_name = "STEP")]
    until: Option<String>,
    /// Publish even over the release of a run that started later
    #[arg(long)]
    overwrite_newer: bool,
    #[command(flatten)]
    starting: Starting,
    #[command(flatten)]
    working: Working,
    #[command(flatten)]
    common: Common,
}

pub(super) async fn run(args: Args) -> anyhow::Result<ExitCode> {
    if let Some(run) = &args.resume {
        return args.resume(run).await;
    }
    let Some(job) = args.starting.load(&args.job.clone().unwrap_or_default())? else {
        return Ok(ExitCode::FAILURE);
    };
    args.common.place.check_fits(&job).await?;
    if args.dry_run {
        let scratch = tempfile::tempdir()?;
        let runner = args.common.place.existing_or_in(scratch.path()).await?;
        output::print_report(
            &args.apply_to(runner).dry_run(&job).await?,
            args.common.json,
        )?;
        return Ok(ExitCode::SUCCESS);
    }
    let runner = args.apply_to(args.common.place.create().await?);
    let run = async |runner: &Runner| runner.run(&job).await;
    let report = args.working.work(runner, &Display::of_steps(), run).await?;
    args.common.ended(Ok(report), Outcome::Complete)
}

impl Args {
    fn apply_to(&self, runner: Runner) -> Runner {
        let runner = self.starting.apply_to(runner);
        (self.until.iter()).fold(runner.overwrite_newer(self.overwrite_newer), Runner::until)
    }

    async fn resume(&self, run: &str) -> anyhow::Result<ExitCode> {
        let runner = self.apply_to(self.common.place.existing().await?);
        let found = runner.status(run).await?;
        // The frozen job is what runs, so a file that has since gone or broken is no obstacle.
        if let Some(Ok(job)) = self.job.as_ref().map(Job::load)
            && job.name() != found.job()
        {
            let (id, its, named) = (found.run_id(), found.job(), job.name());
            return Err(WrongCall(format!("run {id} is of the job `{its}`, not `{named}`")).into());
        }
        let retry = async |runner: &Runner| runner.retry(found.run_id()).await;
        let report = self
            .working
            .work(runner, &Display::of_steps(), retry)
            .await?;
        self.common.ended(Ok(report), Outcome::Complete)
    }
}
