use std::{collections::BTreeMap, fmt, path::PathBuf};

use serde::Serialize;

use crate::{
    energy::Energy,
    job::Values,
    record::{Approval, Cause, Difference, Event, Permission, Record, Request, RolledBack, State},
    text::{one_line, printable, seconds, some_of},
};

/// How a run or replay stands. `Display` gives a summary, and `Serialize` the JSON of the commands.
#[derive(Debug, Clone, Serialize)]
pub struct Report {
    run_id: String,
    pub(crate) job: String,
    params: Values,
    state: State,
    outcome: Outcome,
    /// Whether a runner other than the one that reports is working on it.
    pub(crate) live: bool,
    paused_after: Option<String>,
    original_run_id: Option<String>,
    reason: Option<String>,
    delta_ok: Option<bool>,
    #[serde(skip)]
    is_verified: bool,
    cause: Option<Cause>,
    /// Every step whose last attempt failed. The cause is that of the first.
    failed_steps: Vec<String>,
    /// The standard error of the attempt that stopped the run.
    log: Option<PathBuf>,
    #[serde(skip)]
    log_tail: Option<String>,
    first_diverged_step: Option<String>,
    pub(crate) differences: Vec<Difference>,
    /// How many steps ran again and gave the same outputs.
    steps_matched: usize,
    not_compared: Vec<String>,
    /// How programs, packages and lock files differ from the original's, or from before a resume.
    environment_changes: Vec<String>,
    /// By step, what it wrote and its `outputs` do not list.
    unlisted_outputs: BTreeMap<String, String>,
    retry_summary: serde_json::Value,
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
    /// It has run [as far as it was asked to](crate::Runner::until), and can be resumed.
    Paused,
}

impl Report {
    pub(crate) fn new(
        record: &Record,
        folder: PathBuf,
        log: Option<(String, PathBuf)>,
        published: Option<String>,
        ledger: &str,
    ) -> Self {
        let (log_tail, log) = log.unzip();
        let (mut environment_changes, mut unlisted_outputs) = (Vec::new(), BTreeMap::new());
        for entry in &record.entries {
            match &entry.event {
                Event::Surveyed { changes, .. } => environment_changes.clone_from(changes),
                Event::Unlisted { step, names } => {
                    unlisted_outputs.insert(step.clone(), names.clone());
                }
                _ => {}
            }
        }
        let steps = record.plan.job.order.iter();
        let failed_steps = steps.filter(|name| record.step(name).has_failed());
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
            _ if record.paused.is_some() => Outcome::Paused,
            _ => Outcome::Unfinished,
        };
        let verdict = record.verdict.clone().unwrap_or_default();
        Self {
            run_id: record.id.clone(),
            job: record.plan.job.name.clone(),
            params: record.plan.job.params.clone(),
            state: record.state,
            outcome,
            live: false,
            paused_after: record.paused.clone(),
            failed_steps: failed_steps.cloned().collect(),
            environment_changes,
            unlisted_outputs,
            retry_summary: record.retry_summary(ledger),
            original_run_id: record.replay.as_ref().map(|replay| replay.original.clone()),
            reason: record.replay.as_ref().map(|replay| replay.reason.clone()),
            delta_ok: record.delta_ok(),
            is_verified: record.verdict.is_some(),
            cause: record.cause.clone(),
            log_tail: log_tail.filter(|tail| !tail.is_empty()),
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

    /// Whether a replay's outputs matched the original's. `None` unless a file was compared.
    pub fn delta_ok(&self) -> Option<bool> {
        self.delta_ok
    }

    /// The folder of its logs and lineage, and of its `outputs` when they are not published.
    pub fn folder(&self) -> &std::path::Path {
        &self.folder
    }

    /// The command that takes it further, if one does.
    pub fn next_command(&self) -> Option<String> {
        let id = &self.run_id;
        if self.retired || self.live {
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
                (State::Escalate, None) if self.original_run_id.is_some() => return None,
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
        let outputs = self
            .is_verified
            .then_some(match (self.delta_ok, self.state) {
                (None, _) => "none was compared with the original's",
                (Some(true), _) => "the same as the original's",
                (Some(false), State::Complete) => {
                    "differ from the original's, by an approved exception"
                }
                (Some(false), _) => "differ from the original's",
            });
        let params = self
            .params
            .iter()
            .map(|(name, value)| format!("{name}={}", one_line(value)));
        let unlisted = self.unlisted_outputs.iter();
        let unlisted = unlisted.map(|(step, names)| format!("{step}: {}", one_line(names)));
        let unlisted: Vec<_> = unlisted.collect();
        let retries = self.retry_summary["retry_attempts"].as_u64();
        let facts = [
            ("params", list(&params.collect::<Vec<_>>())),
            ("original", self.original_run_id.clone()),
            ("reason", self.reason.as_deref().map(one_line)),
            (
                "cause",
                self.cause
                    .as_ref()
                    .map(|cause| format!("{cause} ({})", cause.category.name())),
            ),
            (
                "failed steps",
                (self.failed_steps.len() > 1).then(|| some_of(&self.failed_steps)),
            ),
            (
                "paused",
                (self.paused_after.as_ref()).map(|step| {
                    format!("after `{step}`; the outputs so far are in its folder, under outputs/")
                }),
            ),
            (
                "log",
                self.log.as_ref().map(|log| log.display().to_string()),
            ),
            ("which ends", self.log_tail.clone()),
            ("outputs", outputs.map(Into::into)),
            ("not compared", list(&self.not_compared)),
            (
                "environment",
                (!self.environment_changes.is_empty()).then(|| self.environment_changes.join("\n")),
            ),
            (
                "not kept",
                (!unlisted.is_empty())
                    .then(|| format!("{} (not in `outputs`)", some_of(&unlisted))),
            ),
            (
                "retries",
                retries
                    .filter(|count| *count > 0)
                    .map(|count| count.to_string()),
            ),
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
            ("next", self.next_command()),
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
        write!(f, "{}: {}", self.title(), self.state.described(self.live))?;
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
