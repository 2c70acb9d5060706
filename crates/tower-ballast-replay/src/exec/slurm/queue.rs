//! Slurm's commands. A job is always found by its name, which is known before it is submitted.

use std::{ffi::OsString, io, process::Stdio, time::Duration};

use tokio::{process::Command, time::timeout};

use super::{
    listing::{COLUMNS, Listing},
    script::{Scope, Script},
};
use crate::Attempt;

/// How long one of Slurm's commands may take before it is killed.
const COMMAND_TIMEOUT: Duration = Duration::from_mins(1);

/// Settings that would make a command wait, submit many jobs, pass on variables or hide a job.
const UNWANTED: [&str; 8] = [
    // These two are in the attempt's scope, which every command is given.
    "SBATCH_CLUSTERS",
    "SLURM_CLUSTERS",
    "SBATCH_WAIT",
    "SBATCH_ARRAY",
    "SBATCH_EXPORT",
    "SBATCH_GET_USER_ENV",
    "SQUEUE_",
    "SCANCEL_",
];

pub(super) async fn submit(
    scope: &Scope,
    attempt: &Attempt,
    avoid: Option<&str>,
) -> io::Result<()> {
    let (script, resources) = (Script::of(attempt), attempt.resources());
    let path_option = |option: &str, path: &std::path::Path| {
        // In a log's name `%` starts a pattern, unless it is doubled.
        let path = path.to_string_lossy();
        let path = if option == "output" {
            path.replace('%', "%%")
        } else {
            path.into()
        };
        Some(format!("--{option}={path}"))
    };
    let options = [
        Some(format!("--job-name={}", name(attempt))),
        Some(format!(
            "--time={}",
            attempt.timeout().as_millis().div_ceil(60_000)
        )),
        path_option("chdir", attempt.folder()),
        path_option("output", &script.log()),
        path_option("export-file", &script.environment()),
        resources
            .cpus()
            .map(|cpus| format!("--cpus-per-task={cpus}")),
        resources
            .memory()
            .map(|bytes| format!("--mem={}M", bytes.div_ceil(1 << 20))),
        resources
            .gpus()
            .filter(|gpus| *gpus > 0)
            .map(|gpus| format!("--gres=gpu:{gpus}")),
        avoid.map(|nodes| format!("--exclude={nodes}")),
    ];
    let mut sbatch = command("sbatch", scope, attempt);
    // The runner decides on another attempt, so Slurm must not.
    sbatch.args(["--no-requeue", "--nodes=1", "--ntasks=1"]);
    output(
        sbatch
            .args(options.into_iter().flatten())
            .arg(script.file()),
    )
    .await
    .map(drop)
}

/// Whether a failed submission is down to the controller, and not to the job.
pub(super) fn is_outage(error: &io::Error) -> bool {
    let said = error.to_string().to_ascii_lowercase();
    [
        "unable to contact",
        "timed out",
        "temporarily",
        "zero bytes",
        "connect",
    ]
    .iter()
    .any(|words| said.contains(words))
}

/// The limit on queued jobs that refused a submission, if one did.
///
/// The last line of such a refusal is the same as for a job that is too large. Only the code before it tells.
pub(super) fn submit_limit(error: &io::Error) -> Option<&'static str> {
    const CODES: [&str; 5] = [
        "QOSMaxSubmitJobPerUserLimit",
        "AssocMaxSubmitJobLimit",
        "QOSGrpSubmitJobsLimit",
        "AssocGrpSubmitJobsLimit",
        "MaxSubmitJobsPerAccount",
    ];
    let said = error.to_string();
    CODES.into_iter().find(|code| said.contains(code))
}

/// The jobs that Slurm still remembers. Without a user, the controller has to send everyone's.
pub(super) async fn list(scope: &Scope, attempt: &Attempt) -> io::Result<Listing> {
    let mut squeue = command("squeue", scope, attempt);
    squeue.args(["--noheader", "--all", "--states=all", "--federation"]);
    squeue.args(scope.user.map(|user| format!("--user={user}")));
    Listing::parse(&output(squeue.arg(format!("--Format={COLUMNS}"))).await?)
}

pub(super) async fn cancel(scope: &Scope, attempt: &Attempt) -> io::Result<()> {
    output(command("scancel", scope, attempt).args(["--name", &name(attempt)]))
        .await
        .map(drop)
}

pub(super) fn name(attempt: &Attempt) -> String {
    format!("ballast.{}", attempt.id())
}

fn command(program: &str, scope: &Scope, attempt: &Attempt) -> Command {
    let is_wanted = |(name, _): &(OsString, OsString)| {
        let name = name.to_string_lossy();
        !UNWANTED.iter().any(|start| name.starts_with(start))
            && attempt.secrets().all(|(secret, _)| secret != name)
    };
    let mut command = Command::new(program);
    command
        .env_clear()
        .envs(std::env::vars_os().filter(is_wanted));
    command.args(
        scope
            .clusters
            .iter()
            .map(|names| format!("--clusters={names}")),
    );
    // In a group of its own, so that Ctrl-C reaches only the runner.
    command
        .stdin(Stdio::null())
        .process_group(0)
        .kill_on_drop(true);
    command
}

async fn output(command: &mut Command) -> io::Result<String> {
    let program = command.as_std().get_program().display().to_string();
    let about = |said: &str| io::Error::other(format!("`{program}`: {}", said.trim()));
    // These words make it an outage, after which a submission may be in the queue or not.
    let output = timeout(COMMAND_TIMEOUT, command.output())
        .await
        .map_err(|_| about(&format!("timed out after {COMMAND_TIMEOUT:?}")))?
        .map_err(|error| about(&error.to_string()))?;
    match output.status.success() {
        true => Ok(String::from_utf8_lossy(&output.stdout).into_owned()),
        false => Err(about(&String::from_utf8_lossy(&output.stderr))),
    }
}
