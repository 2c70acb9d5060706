//! Slurm's commands. A job is always found by its name, which is known before it is submitted.

use std::{ffi::OsString, io, process::Stdio, time::Duration};

use tokio::{process::Command, time::timeout};

use super::script::Script;
use crate::Attempt;

/// How long one of Slurm's commands may take before it is killed.
const COMMAND_TIMEOUT: Duration = Duration::from_mins(1);

/// Settings that would make a command wait, submit many jobs, pass on variables or hide a job.
const UNWANTED: [&str; 6] = [
    "SBATCH_WAIT",
    "SBATCH_ARRAY",
    "SBATCH_EXPORT",
    "SBATCH_GET_USER_ENV",
    "SQUEUE_",
    "SCANCEL_",
];

/// A job, as `squeue` lists it.
pub(super) struct Listed {
    pub(super) id: String,
    pub(super) state: String,
    /// As `wait` gives it.
    pub(super) status: i32,
    pub(super) nodes: String,
    pub(super) reason: String,
}

impl Listed {
    pub(super) fn has_ended(&self) -> bool {
        matches!(
            self.state.as_str(),
            "COMPLETED" | "FAILED" | "CANCELLED" | "TIMEOUT" | "DEADLINE" | "OUT_OF_MEMORY"
        ) || self.is_lost()
    }

    pub(super) fn is_lost(&self) -> bool {
        matches!(self.state.as_str(), "NODE_FAIL" | "BOOT_FAIL" | "PREEMPTED")
    }

    /// It was accepted, but asks for more than its partition can ever give.
    pub(super) fn can_never_start(&self) -> bool {
        self.state == "PENDING"
            && matches!(
                self.reason.as_str(),
                "PartitionConfig" | "PartitionTimeLimit" | "PartitionNodeLimit" | "BadConstraints"
            )
    }
}

pub(super) async fn submit(attempt: &Attempt, avoid: Option<&str>) -> io::Result<()> {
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
    let mut sbatch = command("sbatch", attempt);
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
        "submit limit",
    ]
    .iter()
    .any(|words| said.contains(words))
}

/// `None` if it was never submitted, or ended so long ago that Slurm has forgotten it.
pub(super) async fn find(attempt: &Attempt) -> io::Result<Option<Listed>> {
    let mut squeue = command("squeue", attempt);
    squeue.args([
        "--noheader",
        "--all",
        "--states=all",
        "--name",
        &name(attempt),
    ]);
    let columns = "--Format=JobID:0|,State:0|,exit_code:0|,NodeList:0|,Reason:0|";
    let listing = output(squeue.arg(columns)).await?;
    let Some(line) = listing.lines().next() else {
        return Ok(None);
    };
    match line.split('|').map(str::trim).collect::<Vec<_>>()[..] {
        [id, state, status, nodes, reason, ..] => Ok(Some(Listed {
            id: id.into(),
            state: state.into(),
            status: status.parse().unwrap_or(-1),
            nodes: nodes.into(),
            reason: reason.into(),
        })),
        _ => Err(io::Error::other(format!("`squeue` gave {line:?}"))),
    }
}

pub(super) async fn cancel(attempt: &Attempt) -> io::Result<()> {
    output(command("scancel", attempt).args(["--name", &name(attempt)]))
        .await
        .map(drop)
}

fn name(attempt: &Attempt) -> String {
    format!("ballast.{}", attempt.id())
}

fn command(program: &str, attempt: &Attempt) -> Command {
    let is_wanted = |(name, _): &(OsString, OsString)| {
        let name = name.to_string_lossy();
        !UNWANTED.iter().any(|start| name.starts_with(start))
            && attempt.secrets().all(|(secret, _)| secret != name)
    };
    let mut command = Command::new(program);
    command
        .env_clear()
        .envs(std::env::vars_os().filter(is_wanted));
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
