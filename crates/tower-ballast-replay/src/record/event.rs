//! The entries of a run's journal. Its state, lineage and story all derive from them.

use std::{fmt, path::PathBuf, sync::Arc};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::State;
use crate::{
    blobs::{Contents, Tree},
    energy::Energy,
    environment::Environment,
    inputs::Plan,
    job::Target,
    text::some_of,
};

/// The version of everything in this file, of [`Plan`], and of the layout of the runner's folder,
/// which is read only by way of a journal.
pub(crate) const FORMAT: u32 = 3;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Entry {
    pub(crate) format: u32,
    pub(crate) at: Timestamp,
    pub(crate) event: Event,
}

impl Entry {
    pub(crate) fn now(event: Event) -> Self {
        Self {
            format: FORMAT,
            at: Timestamp::now(),
            event,
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Event {
    Opened {
        plan: Arc<Plan>,
        namespace: String,
        replay: Option<Replaying>,
        #[serde(default)]
        origin: Origin,
    },
    /// Someone took up a pending replay request, on their own terms.
    Amended(Replaying),
    /// A runner began or resumed the work.
    Started {
        trace: Option<Trace>,
        sends_lineage: bool,
    },
    /// What a runner found, and how it differs from what the run or its original had before.
    Surveyed {
        environment: Arc<Environment>,
        changes: Vec<String>,
    },
    Moved(State),
    /// A person gave these failed steps new attempts.
    Reopened {
        steps: Vec<String>,
        /// As in [`Origin`].
        despite: Vec<String>,
    },
    /// The runner was asked to go only this far.
    Paused {
        until: String,
    },
    Stopped(Cause),
    AttemptStarted {
        step: String,
        number: u32,
        tier: u8,
        /// The executor in which it lives on without the runner.
        detached: Option<String>,
    },
    AttemptFailed {
        step: String,
        cause: Cause,
        may_have_run: bool,
    },
    StepFinished {
        step: String,
        #[serde(flatten)]
        outputs: Contents,
        how: Finish,
        /// The run that made the outputs, if they are reused.
        made_by: Option<String>,
    },
    /// A step wrote what its `outputs` do not list, which is not kept.
    Unlisted {
        step: String,
        /// The first few, for people.
        names: String,
    },
    /// A replay did not let a step change the world.
    StepHeld {
        step: String,
        why: String,
    },
    Resolved {
        step: String,
        applied: bool,
        by: Signature,
    },
    Verified(Verdict),
    ApprovalRequested(Request),
    Approved {
        digest: String,
        by: Signature,
    },
    ApprovalSpent {
        digest: String,
    },
    Published(Publication),
    RolledBack(RolledBack),
    ReplayRequested {
        replay_id: String,
    },
    Used(Energy),
    /// Its snapshots, logs and published files are given up.
    Retired,
}

impl Event {
    /// Whether a person who follows the run is told of it.
    pub(crate) fn is_news(&self) -> bool {
        match self {
            Self::Used(_) => false,
            Self::Surveyed { changes, .. } => !changes.is_empty(),
            _ => true,
        }
    }
}

/// How a run was started. Its replays have the same.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Origin {
    /// Where the runner's folder was, which tells later whether the project has moved.
    pub(crate) jobs_folder: Option<PathBuf>,
    /// It reuses nothing.
    pub(crate) fresh: bool,
    /// The runs whose irreversible steps a person chose to repeat.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) despite: Vec<String>,
}

/// What a replay is of, and on which terms.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Replaying {
    pub(crate) original: String,
    pub(crate) reason: String,
    pub(crate) terms: Terms,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Terms {
    pub(crate) from: Option<String>,
    pub(crate) skip_effects: bool,
    pub(crate) pinned_models: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Trace {
    pub(crate) trace_id: String,
    pub(crate) span_id: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Signature {
    pub(crate) name: String,
    pub(crate) reason: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Finish {
    Ran,
    Reused,
    Resolved,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Cause {
    pub(crate) category: Category,
    pub(crate) step: Option<String>,
    pub(crate) message: String,
}

impl Cause {
    pub(crate) fn new(category: Category, step: Option<&str>, message: impl fmt::Display) -> Self {
        Self {
            category,
            step: step.map(Into::into),
            message: message.to_string(),
        }
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.step {
            Some(step) => write!(f, "step `{step}`: {}", self.message),
            None => f.write_str(&self.message),
        }
    }
}

impl std::error::Error for Cause {}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Category {
    /// Its runner was stopped, which is no fault of the step.
    Interrupted,
    Transient,
    Timeout,
    Killed,
    LostRunner,
    CorruptInput,
    Deterministic,
    Refused,
    Diverged,
}

impl Category {
    /// The first tier that deals with it.
    pub(crate) fn tier(self) -> u8 {
        match self {
            Self::Interrupted | Self::Transient | Self::Timeout => 1,
            Self::Killed | Self::LostRunner | Self::CorruptInput => 2,
            Self::Deterministic | Self::Refused | Self::Diverged => 3,
        }
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Interrupted => "interrupted",
            Self::Transient => "transient",
            Self::Timeout => "timeout",
            Self::Killed => "killed",
            Self::LostRunner => "lost_runner",
            Self::CorruptInput => "corrupt_input",
            Self::Deterministic => "deterministic",
            Self::Refused => "refused",
            Self::Diverged => "diverged",
        }
    }
}

/// What VERIFY found.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Verdict {
    pub(crate) matched: usize,
    /// In the order of the steps, so the first is where the divergence began.
    pub(crate) differences: Vec<Difference>,
    /// Steps that only one of the two runs finished.
    pub(crate) not_compared: Vec<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Difference {
    pub(crate) step: String,
    pub(crate) file: String,
    pub(crate) original_sha256: Option<String>,
    pub(crate) replay_sha256: Option<String>,
    pub(crate) diff: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Permission {
    Effects,
    Exception,
    Rollback,
}

/// Something that needs approval. The digest covers exactly what would be allowed.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Request {
    pub(crate) kind: Permission,
    pub(crate) digest: String,
    pub(crate) summary: String,
}

/// An entry of the rollback registry. The release is named after its run.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Publication {
    pub(crate) target: Target,
    /// Where readers find it.
    pub(crate) location: String,
    pub(crate) previous: Option<String>,
    pub(crate) manifest: Tree,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct RolledBack {
    pub(crate) withdrawn: String,
    pub(crate) restored: String,
    pub(crate) cannot_undo: Vec<String>,
}

/// One line of the timeline.
impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let short = |digest: &str| digest.chars().take(12).collect::<String>();
        match self {
            Self::Opened {
                plan,
                replay: None,
                origin,
                ..
            } => {
                write!(
                    f,
                    "froze the job; inputs: {}, pieces of code: {}",
                    plan.inputs.len(),
                    plan.code.len()
                )?;
                write_despite(f, &origin.despite)
            }
            Self::Opened {
                replay: Some(replay),
                ..
            }
            | Self::Amended(replay) => {
                write!(
                    f,
                    "replay of {} requested: {}",
                    replay.original, replay.reason
                )
            }
            Self::Started { .. } => f.write_str("a runner took it up"),
            Self::Surveyed { changes, .. } => {
                write!(f, "the environment differs: {}", some_of(changes))
            }
            Self::Moved(state) => state.fmt(f),
            Self::Reopened { steps, despite } => {
                f.write_str("resumed after it failed")?;
                if !steps.is_empty() {
                    write!(f, ", with new attempts for {}", some_of(steps))?;
                }
                write_despite(f, despite)
            }
            Self::Paused { until } => write!(f, "paused after {until}"),
            Self::Unlisted { step, names } => {
                write!(
                    f,
                    "{step}: not kept, as `outputs` does not list it: {names}"
                )
            }
            Self::Stopped(cause) => write!(f, "stopped: {cause}"),
            Self::AttemptStarted {
                step, number, tier, ..
            } => {
                write!(f, "{step}: attempt {number}, tier {tier}")
            }
            Self::AttemptFailed { step, cause, .. } => write!(f, "{step}: {}", cause.message),
            Self::StepFinished {
                step,
                made_by: Some(run),
                ..
            } => write!(f, "{step}: reused the output of run {run}"),
            Self::StepFinished {
                step,
                how: Finish::Reused,
                ..
            } => write!(f, "{step}: reused the original's output"),
            Self::StepFinished { step, .. } => write!(f, "{step}: finished"),
            Self::StepHeld { step, why } => write!(f, "{step}: not run, because {why}"),
            Self::Resolved { step, applied, by } => {
                let outcome = if *applied { "applied" } else { "not applied" };
                write!(
                    f,
                    "{step}: resolved as {outcome} by {}: {}",
                    by.name, by.reason
                )
            }
            Self::Verified(verdict) => match verdict.differences.first() {
                Some(first) => write!(f, "outputs first diverged at step `{}`", first.step),
                None => write!(f, "steps compared and found the same: {}", verdict.matched),
            },
            Self::ApprovalRequested(request) => write!(
                f,
                "approval {} asked: {}",
                short(&request.digest),
                request.summary
            ),
            Self::Approved { digest, by } => write!(
                f,
                "approval {} given by {}: {}",
                short(digest),
                by.name,
                by.reason
            ),
            Self::ApprovalSpent { digest } => write!(f, "approval {} used", short(digest)),
            Self::Published(publication) => write!(f, "published to {}", publication.location),
            Self::RolledBack(done) => write!(
                f,
                "withdrew {} and restored {}",
                done.withdrawn, done.restored
            ),
            Self::ReplayRequested { replay_id } => {
                write!(f, "tier 3: opened replay request {replay_id}")
            }
            Self::Used(energy) => write!(f, "used {energy}"),
            Self::Retired => f.write_str("retired by `ballast gc`"),
        }
    }
}

fn write_despite(f: &mut fmt::Formatter<'_>, runs: &[String]) -> fmt::Result {
    runs.iter()
        .try_for_each(|run| write!(f, "; despite run {run}"))
}
