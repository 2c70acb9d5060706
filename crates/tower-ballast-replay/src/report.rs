use std::{fmt, path::PathBuf};

use serde::Serialize;

use crate::{
    energy::Energy,
    exec::log_tail,
    job::Values,
    record::{Approval, Cause, Difference, Permission, Record, Request, RolledBack, State},
    text::{printable, seconds},
};

/// How a run or replay stands. `Display` gives a summary, and `Serialize` the JSON of the commands.
#[derive(Debug, Clone, Serialize)]
pub struct Report {
    run_id: String,
    pub(crate) job: String,
    params: Values,
    state: State,
    outcome: Outcome,
    original_run_id: Option<String>,
    reason: Option<String>,
    delta_ok: Option<bool>,
    cause: Option<Cause>,
    /// The standard error of the attempt that stopped the run.
    log: Option<PathBuf>,
    #[serde(skip)]
    log_tail: Option<String>,
    first_diverged_step: Option<String>,
    pub(crate) differences: Vec<Difference>,
    /// How many steps ran again and gave the same outputs.
    steps_matched: usize,
    not_compared: Vec<String>,
    awaiting: Option<Request>,
    approvals: Vec<Approval>,
    replay_request: Option<String>,
    published: Option<String>,
    rollback: Option<RolledBack>,
    folder: PathBuf,
    energy: Option<Energy>,
    duration_ms: u128,
    /// `gc` has removed its files.
    retired: bool,
}

/// What a [`Report`] comes to.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Outcome {
    /// It is complete.
    Complete,
    /// It failed or was refused.
    Failed,
    /// A replay's outputs differ from the original's, and no exception has been used.
    Diverged,
    /// It goes on once someone has approved.
    AwaitingApproval,
    /// An irreversible step may have happened.
    Unknown,
    /// What was published has been withdrawn.
    RolledBack,
    /// It is running, or waits to be resumed.
    Unfinished,
    /// It published nothing, because a run that started later had done so first.
    Superseded,
}

impl Report {
    pub(crate) fn new(
        record: &Record,
        folder: PathBuf,
        log: Option<PathBuf>,
        published: Option<String>,
    ) -> Self {
        let awaiting = record.open_requests().next_back().cloned();
        let outcome = match record.state {
            _ if awaiting
                .as_ref()
                .is_some_and(|request| request.kind != Permission::Exception) =>
            {
                Outcome::AwaitingApproval
            }
            State::Complete => Outcome::Complete,
            State::Escalate if record.delta_ok() == Some(false) => Outcome::Diverged,
            State::Fail | State::Escalate => Outcome::Failed,
            State::Unknown => Outcome::Unknown,
            State::Superseded => Outcome::Superseded,
            State::Rollback if record.rolled_back.is_some() => Outcome::RolledBack,
            _ => Outcome::Unfinished,
        };
        let verdict = record.verdict.clone().unwrap_or_default();
        Self {
            run_id: record.id.clone(),
            job: record.plan.job.name.clone(),
            params: record.plan.job.params.clone(),
            state: record.state,
            outcome,
            original_run_id: record.replay.as_ref().map(|replay| replay.original.clone()),
            reason: record.replay.as_ref().map(|replay| replay.reason.clone()),
            delta_ok: record.delta_ok(),
            cause: record.cause.clone(),
            log_tail: log.as_deref().map(log_tail).filter(|tail| !tail.is_empty()),
            log,
            first_diverged_step: verdict.differences.first().map(|first| first.step.clone()),
            differences: verdict.differences,
            steps_matched: verdict.matched,
            not_compared: verdict.not_compared,
            awaiting,
            approvals: record.approvals.clone(),
            replay_request: record.replay_request.clone(),
            published,
            rollback: record.rolled_back.clone(),
            folder,
            energy: record.energy.clone(),
            duration_ms: record.duration().as_millis(),
            retired: record.retired,
        }
    }

    /// The run's id, a UUID.
    pub fn run_id(&self) -> &str {
        &self.run_id
    }

    /// The name of its job.
    pub fn job(&self) -> &str {
        &self.job
    }

    /// The run that it replays, if it is a replay.
    pub fn original_run_id(&self) -> Option<&str> {
        self.original_run_id.as_deref()
    }

    /// Its state.
    pub fn state(&self) -> State {
        self.state
    }

    /// What it comes to.
    pub fn outcome(&self) -> Outcome {
        self.outcome
    }

    /// Whether a replay's outputs matched the original's, once they have been compared.
    pub fn delta_ok(&self) -> Option<bool> {
        self.delta_ok
    }

    /// The folder of its logs and lineage, and of its `outputs` when they are not published.
    pub fn folder(&self) -> &std::path::Path {
        &self.folder
    }

    /// The command that takes it further, if one does.
    fn next(&self) -> Option<String> {
        let id = &self.run_id;
        if self.retired {
            return None;
        }
        if self.awaiting.is_some() {
            return Some(format!("ballast approve {id} --by NAME --reason TEXT"));
        }
        let approved = self
            .approvals
            .iter()
            .rfind(|approval| approval.by.is_some() && !approval.spent);
        Some(
            match (self.state, approved.map(|approval| approval.request.kind)) {
                (State::Unknown, _) => {
                    format!("ballast resolve {id} --as applied|not-applied --by NAME --reason TEXT")
                }
                (State::Rollback, _) if self.rollback.is_some() => return None,
                (State::Rollback, _) | (_, Some(Permission::Rollback)) => {
                    format!("ballast rollback {id}")
                }
                (State::Escalate, None) => format!(
                    "ballast replay {} --reason TEXT",
                    self.replay_request.as_ref()?
                ),
                (State::Complete, _) => return None,
                (State::Superseded, _) => format!("ballast run --resume {id} --overwrite-newer"),
                _ if self.original_run_id.is_some() => format!("ballast replay {id}"),
                _ => format!("ballast run --resume {id}"),
            },
        )
    }

    pub(crate) fn title(&self) -> String {
        let kind = if self.original_run_id.is_some() {
            "replay"
        } else {
            "run"
        };
        format!("{kind} {} of {}", self.run_id, self.job)
    }

    /// The labelled lines of the summary.
    pub(crate) fn facts(&self) -> Vec<(&'static str, String)> {
        let list = |items: &[String]| (!items.is_empty()).then(|| items.join(", "));
        let outputs = self.delta_ok.map(|same| match (same, self.state) {
            (true, _) if self.steps_matched == 0 => "none was compared with the original's",
            (true, _) => "the same as the original's",
            (false, State::Complete) => "differ from the original's, by an approved exception",
            (false, _) => "differ from the original's",
        });
        let params = self
            .params
            .iter()
            .map(|(name, value)| format!("{name}={value}"));
        let facts = [
            ("params", list(&params.collect::<Vec<_>>())),
            ("original", self.original_run_id.clone()),
            ("reason", self.reason.clone()),
            (
                "cause",
                self.cause
                    .as_ref()
                    .map(|cause| format!("{cause} ({})", cause.category.name())),
            ),
            (
                "log",
                self.log.as_ref().map(|log| log.display().to_string()),
            ),
            ("which ends", self.log_tail.clone()),
            ("outputs", outputs.map(Into::into)),
            ("not compared", list(&self.not_compared)),
            (
                "published",
                self.published
                    .clone()
                    .filter(|_| self.state != State::Rollback && !self.retired),
            ),
            (
                "retired",
                self.retired
                    .then(|| "`ballast gc` has removed its files".into()),
            ),
            (
                "restored",
                self.rollback.as_ref().map(|done| done.restored.clone()),
            ),
            (
                "cannot undo",
                self.rollback
                    .as_ref()
                    .and_then(|done| list(&done.cannot_undo)),
            ),
            (
                "to approve",
                self.awaiting
                    .as_ref()
                    .map(|request| request.summary.clone()),
            ),
            (
                "digest",
                self.awaiting.as_ref().map(|request| request.digest.clone()),
            ),
            ("took", Some(seconds(self.duration_ms))),
            ("energy", self.energy.as_ref().map(ToString::to_string)),
            ("folder", Some(self.folder.display().to_string())),
            ("next", self.next()),
        ];
        facts
            .into_iter()
            .filter_map(|(label, value)| Some((label, value?)))
            .collect()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 5;
        write!(f, "{}: {}", self.title(), self.state)?;
        for (label, value) in self.facts() {
            write!(
                f,
                "\n  {label:<13}{}",
                printable(&value).replace('\n', "\n               ")
            )?;
        }
        for Difference {
            step, file, diff, ..
        } in self.differences.iter().take(SHOWN)
        {
            write!(f, "\n\n{}", printable(&format!("{step}/{file}\n{diff}")))?;
        }
        match self.differences.len().saturating_sub(SHOWN) {
            0 => Ok(()),
            more => write!(f, "\n\n… and {more} more files, which --json lists"),
        }
    }
}
