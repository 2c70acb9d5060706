//! Running attempts as Slurm batch jobs.

mod queue;
mod script;

use std::{fs, io, path::PathBuf, time::Duration};

use tokio::time::{Instant, sleep};

use self::{queue::Listed, script::Script};
use super::{Attempt, Executor, Exit};

const SHORTEST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// How long the controller may stay silent, or a cancelled job go on, before the run is left to be resumed.
const PATIENCE: Duration = Duration::from_mins(10);
const SIGKILL: i32 = 9;
const SIGTERM: i32 = 15;

/// Runs each attempt as a Slurm batch job, through `sbatch`, `squeue` and `scancel` on this process's `PATH`.
///
/// The runner's folder must have the same path on every node. Choose a partition or an account with
/// Slurm's own variables, such as `SBATCH_PARTITION`. Jobs outlive the runner: resume the run to wait
/// for them again, or [cancel](crate::Runner::cancel) it.
#[derive(Debug, Clone, Copy, Default)]
#[non_exhaustive]
pub struct Slurm;

#[async_trait::async_trait]
impl Executor for Slurm {
    async fn execute(&self, command: &[String], attempt: &Attempt) -> Exit {
        let script = Script::of(attempt);
        let submitted = match script.write(command) {
            Ok(()) => submit(attempt).await,
            unwritten => unwritten,
        };
        // A submission whose reply was lost may be in the queue all the same.
        match submitted.map_err(|error| (script.forbid(), error)) {
            Err((Ok(false), error)) if queue::is_outage(&error) => {
                Exit::Unavailable(error.to_string())
            }
            Err((Ok(false), error)) => Exit::NotStarted(format!("its job: {error}")),
            _ => self.reattach(attempt).await,
        }
    }

    fn name(&self) -> &str {
        "slurm"
    }

    fn detached(&self) -> bool {
        true
    }

    async fn reattach(&self, attempt: &Attempt) -> Exit {
        let exit = wait(attempt).await;
        exit.unwrap_or_else(|error| Exit::Lost(error.to_string()))
    }

    async fn cancel(&self, attempt: &Attempt) -> io::Result<()> {
        let (script, since) = (Script::of(attempt), Instant::now());
        script.forbid()?;
        queue::cancel(attempt).await?;
        while queue::find(attempt)
            .await?
            .is_some_and(|job| !job.has_ended())
        {
            if since.elapsed() > PATIENCE {
                return Err(io::Error::other(
                    "its job goes on although it was cancelled",
                ));
            }
            sleep(pause(since)).await;
        }
        script.remove_secrets();
        Ok(())
    }
}

async fn submit(attempt: &Attempt) -> io::Result<()> {
    let failed = fs::read_to_string(failed_node(attempt)).ok();
    match queue::submit(attempt, failed.as_deref()).await {
        // The node that failed may be the only one that fits.
        Err(error) if failed.is_some() && !queue::is_outage(&error) => {
            queue::submit(attempt, None).await
        }
        result => result,
    }
}

/// The file that names the node on which an earlier attempt of the step was lost.
fn failed_node(attempt: &Attempt) -> PathBuf {
    attempt.logs.with_file_name("failed-node")
}

/// A tenth of the time so far: a short job is seen to end soon, and a long one asks seldom.
fn pause(since: Instant) -> Duration {
    (since.elapsed() / 10).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)
}

async fn wait(attempt: &Attempt) -> io::Result<Exit> {
    let (since, mut answered, mut running) = (Instant::now(), Instant::now(), None);
    loop {
        match queue::find(attempt).await {
            Ok(Some(job)) if job.can_never_start() => {
                Slurm.cancel(attempt).await?;
                return Ok(Exit::NotStarted(format!(
                    "its job, whose `resources` or `timeout` the partition cannot give ({})",
                    job.reason
                )));
            }
            Ok(Some(job)) if !job.has_ended() => {
                answered = Instant::now();
                if job.state == "RUNNING"
                    && running.get_or_insert(answered).elapsed() > attempt.timeout()
                {
                    Slurm.cancel(attempt).await?;
                    return Ok(Exit::TimedOut);
                }
            }
            Ok(job) => return ending(attempt, job),
            Err(error) if answered.elapsed() > PATIENCE => return Err(error),
            // Jobs go on without the controller, and it tells their true end when it is back.
            Err(error) => tracing::warn!(%error, step = attempt.step(), "waiting for Slurm"),
        }
        sleep(pause(since)).await;
    }
}

/// The state comes first, because a job whose node died has the exit code 0.
fn ending(attempt: &Attempt, job: Option<Listed>) -> io::Result<Exit> {
    let script = Script::of(attempt);
    let started = script.forbid()?;
    script.remove_secrets();
    let Some(job) = job else {
        return Ok(match script.exit() {
            Some(exit) => exit,
            None if started => {
                Exit::Lost("Slurm has forgotten its job, which left no status".into())
            }
            None => Exit::Unavailable("Slurm has no job for it, and none has started".into()),
        });
    };
    let Listed {
        id, state, nodes, ..
    } = &job;
    Ok(match state.as_str() {
        _ if job.is_lost() => {
            if !nodes.is_empty() {
                fs::write(failed_node(attempt), nodes)?;
            }
            Exit::Lost(format!("Slurm's job {id} on {nodes} ended as {state}"))
        }
        "TIMEOUT" | "DEADLINE" => Exit::TimedOut,
        "OUT_OF_MEMORY" => Exit::Signal(SIGKILL),
        "CANCELLED" => Exit::Signal(SIGTERM),
        _ if !started => Exit::NotStarted(format!(
            "its command in Slurm's job {id}; {nodes} must be able to write to {}",
            attempt.logs.display()
        )),
        // A network file system may show the status late, and Slurm has it too.
        _ => script
            .exit()
            .unwrap_or(match (job.status & 0x7f, job.status >> 8) {
                (0, 0) if state == "FAILED" => {
                    Exit::Lost(format!("Slurm's job {id} failed: {}", job.reason))
                }
                (0, code) => script::exit_of(code),
                (signal, _) => Exit::Signal(signal),
            }),
    })
}
