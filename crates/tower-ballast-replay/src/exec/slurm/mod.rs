//! Running attempts as Slurm batch jobs.

mod listing;
mod poll;
mod queue;
mod script;

use std::{collections::HashSet, fs, io, path::PathBuf, sync::Arc, time::Duration};

use tokio::{
    sync::Mutex,
    time::{Instant, sleep},
};

use self::{
    listing::Listed,
    poll::Polls,
    script::{Scope, Script},
};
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
#[derive(Debug, Clone, Default)]
pub struct Slurm(Arc<Shared>);

#[derive(Debug, Default)]
struct Shared {
    polls: Polls,
    /// Held by the one attempt that keeps trying to submit while the queue is at its limit.
    turn: Mutex<()>,
    /// The reasons for waiting that have been logged.
    told: Mutex<HashSet<String>>,
}

#[async_trait::async_trait]
impl Executor for Slurm {
    async fn execute(&self, command: &[String], attempt: &Attempt) -> Exit {
        let script = Script::of(attempt);
        let submitted = match script.write(command) {
            Ok(()) => self.submit_in_turn(attempt).await,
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
        let exit = self.wait(attempt).await;
        exit.unwrap_or_else(|error| Exit::Lost(error.to_string()))
    }

    async fn cancel(&self, attempt: &Attempt) -> io::Result<()> {
        let script = Script::of(attempt);
        let scope = script.scope();
        script.forbid()?;
        queue::cancel(&scope, attempt).await?;
        let since = Instant::now();
        let mut asked = since;
        while self
            .find(asked, &scope, attempt)
            .await?
            .is_some_and(|job| !job.has_ended())
        {
            if since.elapsed() > PATIENCE {
                return Err(io::Error::other(
                    "its job goes on although it was cancelled",
                ));
            }
            asked = Instant::now();
            sleep(pause(since)).await;
        }
        script.remove_secrets();
        Ok(())
    }
}

impl Slurm {
    /// Waits out a limit on queued jobs, which lasts until another job ends.
    async fn submit_in_turn(&self, attempt: &Attempt) -> io::Result<()> {
        let scope = Scope::current();
        let (mut turn, mut since, mut had_jobs) = (None, Instant::now(), Instant::now());
        loop {
            let Err(error) = submit(&scope, attempt).await else {
                return Ok(());
            };
            let Some(limit) = queue::submit_limit(&error) else {
                return Err(error);
            };
            self.tell(limit).await;
            if turn.is_none() {
                turn = Some(self.0.turn.lock().await);
                (since, had_jobs) = (Instant::now(), Instant::now());
                continue;
            }
            let asked = Instant::now();
            sleep(pause(since)).await;
            // A limit of one user's own that refuses an empty queue is zero, and never lifts.
            let is_shared = limit.contains("Grp") || limit.contains("Account");
            let listing = self.0.polls.after(asked, &scope, attempt).await;
            if is_shared || listing.is_ok_and(|listing| listing.has_live_job()) {
                had_jobs = Instant::now();
            } else if had_jobs.elapsed() > PATIENCE {
                return Err(error);
            }
        }
    }

    async fn tell(&self, reason: &str) {
        if self.0.told.lock().await.insert(reason.into()) {
            tracing::warn!(reason, "Slurm makes jobs wait");
        }
    }

    /// `None` if the job was never submitted, or Slurm no longer knows how it ended.
    async fn find(
        &self,
        since: Instant,
        scope: &Scope,
        attempt: &Attempt,
    ) -> io::Result<Option<Listed>> {
        let listing = self.0.polls.after(since, scope, attempt).await?;
        let job = listing.get(&queue::name(attempt));
        let ended_elsewhere =
            |job: &Listed| job.is_elsewhere() && Script::of(attempt).exit().is_some();
        Ok(job.filter(|job| !ended_elsewhere(job)).cloned())
    }

    async fn wait(&self, attempt: &Attempt) -> io::Result<Exit> {
        let (scope, since) = (Script::of(attempt).scope(), Instant::now());
        let (mut asked, mut answered, mut clock) = (since, since, RunningTime::default());
        loop {
            match self.find(asked, &scope, attempt).await {
                Ok(Some(job)) if job.can_never_start() => {
                    self.cancel(attempt).await?;
                    return Ok(Exit::NotStarted(format!(
                        "its job, whose `resources` or `timeout` the cluster does not allow ({})",
                        job.reason
                    )));
                }
                Ok(Some(job)) if !job.has_ended() => {
                    answered = Instant::now();
                    if clock.note(&job, answered) >= attempt.timeout() {
                        self.cancel(attempt).await?;
                        return Ok(Exit::TimedOut);
                    }
                    let is_usual = |code: &&str| ["None", "Priority", "Resources"].contains(code);
                    if let Some(code) = job.pending_for().filter(|code| !is_usual(code)) {
                        self.tell(code).await;
                    }
                }
                Ok(job) => return ending(attempt, job),
                Err(error) if answered.elapsed() > PATIENCE => return Err(error),
                // Jobs go on without the controller, and it tells their true end when it is back.
                Err(error) => tracing::warn!(%error, step = attempt.step(), "waiting for Slurm"),
            }
            asked = Instant::now();
            sleep(pause(since)).await;
        }
    }
}

/// How long a job has been seen to run, for when Slurm cannot say, as with clocks that disagree.
#[derive(Default)]
struct RunningTime {
    seen: Duration,
    last: Option<Instant>,
}

impl RunningTime {
    /// The time for which the job has certainly run, or zero while it does not.
    fn note(&mut self, job: &Listed, now: Instant) -> Duration {
        if job.state != "RUNNING" {
            self.last = None;
            return Duration::ZERO;
        }
        self.seen += now - self.last.replace(now).unwrap_or(now);
        // Slurm subtracts whole seconds, so its figure may be up to one too high.
        job.time_used.map_or(self.seen, |used| {
            used.saturating_sub(Duration::from_secs(1))
        })
    }
}

async fn submit(scope: &Scope, attempt: &Attempt) -> io::Result<()> {
    let failed = fs::read_to_string(failed_node(attempt)).ok();
    match queue::submit(scope, attempt, failed.as_deref()).await {
        // The node that failed may be the only one that fits.
        Err(error)
            if failed.is_some()
                && !queue::is_outage(&error)
                && queue::submit_limit(&error).is_none() =>
        {
            queue::submit(scope, attempt, None).await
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
        _ => match (script.exit(), &job.exit) {
            (Some(exit), _) => exit,
            _ if state == "COMPLETED" => Exit::Code(0),
            (None, None | Some(Exit::Code(0))) => {
                Exit::Lost(format!("Slurm's job {id} failed: {}", job.reason))
            }
            (None, Some(exit)) => exit.clone(),
        },
    })
}
