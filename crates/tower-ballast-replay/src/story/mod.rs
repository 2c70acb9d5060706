//! What happened in a run, for a person: as text, JSON or one HTML page.

mod dag;
mod escape;
mod html;

use std::{collections::BTreeSet, fmt, sync::Arc};

use jiff::Timestamp;
use serde::Serialize;

use crate::{
    Report, Runner,
    environment::Environment,
    error::Result,
    inputs::Identity,
    job::{Action, StepEffect},
    record::{Event, Finish, Record, State},
    text::{one_line, printable, seconds},
};

/// A run's timeline, cause, affected items, differences, rollback path and energy.
///
/// `Display` gives it as text, `Serialize` as JSON, and [`Story::to_html`] as a page.
#[derive(Debug, Clone, Serialize)]
pub struct Story {
    #[serde(flatten)]
    report: Report,
    timeline: Vec<Moment>,
    steps: Vec<StepStory>,
    inputs: Vec<InputStory>,
    /// Programs, packages and lock files, as its last runner found them.
    environment: Option<Arc<Environment>>,
    rollback_path: String,
    replays: Vec<String>,
}

#[derive(Debug, Clone, Serialize)]
struct Moment {
    at: Timestamp,
    what: String,
    /// The end of a failed attempt's standard error.
    #[serde(skip_serializing_if = "String::is_empty")]
    log: String,
    #[serde(skip)]
    trouble: bool,
}

#[derive(Debug, Clone, Serialize)]
struct StepStory {
    name: String,
    status: &'static str,
    effect: StepEffect,
    /// The file that its command resolved to, unless that is part of its code.
    program: Option<String>,
    attempts: u32,
    /// That of its last attempt.
    tier: Option<u8>,
    /// Of all its attempts.
    duration_ms: u128,
    /// The run that really made its outputs.
    reused_from: Option<String>,
    after: Vec<String>,
    inputs: Vec<String>,
    /// It is the step that went wrong, or depends on it.
    affected: bool,
}

#[derive(Debug, Clone, Serialize)]
struct InputStory {
    name: String,
    source: String,
    sha256: String,
    model_version: Option<String>,
    stac: Option<Identity>,
    /// It fed the step that went wrong, or one that depends on that step.
    affected: bool,
}

impl InputStory {
    fn description(&self) -> String {
        match (&self.stac, &self.model_version) {
            (Some(item), _) => format!(
                "STAC item {}, version {}, of {}",
                item.id, item.version, item.datetime
            ),
            (_, Some(version)) => format!("{}, model version {version}", self.source),
            _ => self.source.clone(),
        }
    }
}

impl Runner {
    /// Tells the story of a run or replay, whether or not it has ended.
    pub async fn story(&self, run: &str) -> Result<Story> {
        let record = self.load(run).await?;
        let original = self.original_of(&record).await?;
        let job = &record.plan.job;
        let culprit = record
            .cause
            .as_ref()
            .and_then(|cause| cause.step.as_deref());
        let downstream = culprit.map(|step| job.downstream(step)).unwrap_or_default();
        let upstream = culprit.map(|step| job.upstream(step)).unwrap_or_default();
        let fed: BTreeSet<_> = upstream
            .union(&downstream)
            .flat_map(|step| &job.steps[*step].inputs)
            .collect();
        let diverged: BTreeSet<_> = record
            .verdict
            .iter()
            .flat_map(|v| &v.differences)
            .map(|d| d.step.as_str())
            .collect();
        let report = self.status_of(&record).await?;
        let program = |action: &Action| match (action, &record.environment) {
            (Action::Run(command), Some(found)) => {
                Some(found.programs.get(command.first()?)?.path.clone())
            }
            _ => None,
        };
        let steps = job.ordered().map(|(name, step)| StepStory {
            name: name.into(),
            status: if diverged.contains(name) {
                "diverged"
            } else {
                status(&record, name, report.live)
            },
            effect: step.effect,
            program: program(&step.action),
            attempts: record.step(name).attempts,
            tier: Some(record.step(name).tier).filter(|tier| *tier > 0),
            duration_ms: record.step(name).duration.as_millis(),
            reused_from: record.step(name).made_by.clone(),
            after: step.after.clone(),
            inputs: step.inputs.clone(),
            affected: downstream.contains(name),
        });
        let inputs = job.inputs.iter().map(|(name, input)| InputStory {
            name: name.clone(),
            source: input.source.to_string(),
            sha256: record.plan.inputs[name].digest(),
            model_version: input.model.as_ref().map(|model| model.version.clone()),
            stac: record.plan.inputs[name].stac.clone(),
            affected: fed.contains(name),
        });
        Ok(Story {
            steps: steps.collect(),
            report,
            timeline: self.timeline(&record),
            environment: record.environment.clone(),
            inputs: inputs.collect(),
            rollback_path: self
                .rollback_path(original.as_ref().unwrap_or(&record))
                .await,
            replays: self.replays_of(&record.id).await?,
        })
    }

    async fn rollback_path(&self, run: &Record) -> String {
        let previous = run
            .publication
            .as_ref()
            .map(|publication| &publication.previous);
        let path = match (&run.rolled_back, previous) {
            (Some(done), _) => format!(
                "release {} was withdrawn, and {} restored",
                done.withdrawn, done.restored
            ),
            (_, Some(Some(previous))) => match self.load(previous).await {
                Ok(earlier) if earlier.retired => format!("none: release {previous} was retired"),
                _ => format!(
                    "`ballast rollback {}` would restore release {previous}",
                    run.id
                ),
            },
            (_, Some(None)) => "none: this was the first release".into(),
            (_, None) => "none: nothing was published".into(),
        };
        match run.effects().as_slice() {
            [] => path,
            effects => format!("{path}; cannot be undone: {}", effects.join(", ")),
        }
    }

    fn timeline(&self, record: &Record) -> Vec<Moment> {
        let mut numbers = std::collections::HashMap::new();
        let mut timeline = Vec::new();
        for entry in &record.entries {
            let mut log = String::new();
            match &entry.event {
                event if !event.is_news() => continue,
                Event::AttemptStarted { step, number, .. } => drop(numbers.insert(step, *number)),
                Event::AttemptFailed { step, .. } => {
                    let number = numbers.get(step).copied().unwrap_or_default();
                    log = self.log_tail(record, &self.stderr_of(&record.id, step, number));
                }
                _ => {}
            }
            let trouble = matches!(entry.event, Event::AttemptFailed { .. } | Event::Stopped(_));
            timeline.push(Moment {
                at: entry.at,
                what: entry.event.to_string(),
                log,
                trouble,
            });
        }
        timeline
    }
}

fn status(record: &Record, name: &str, live: bool) -> &'static str {
    let step = record.step(name);
    match &step.finished {
        Some((_, Finish::Reused)) => "reused",
        Some(_) => "finished",
        None if step.running && (live || step.detached.is_some()) => "running",
        None if step.running => "interrupted",
        None if record.state == State::Unknown && record.is_unknown(name) => "unknown",
        None if step.has_failed() => "failed",
        None if step.failure.is_some() => "interrupted",
        None if step.held => "held",
        None => "not run",
    }
}

impl fmt::Display for Story {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mark = |affected| if affected { " [affected]" } else { "" };
        write!(f, "{}\n\nTimeline (UTC)", self.report)?;
        for moment in &self.timeline {
            write!(
                f,
                "\n  {}  {}",
                moment.at.strftime("%F %T%.3f"),
                one_line(&moment.what)
            )?;
            printable(&moment.log)
                .lines()
                .try_for_each(|line| write!(f, "\n      | {line}"))?;
        }
        f.write_str("\n\nSteps")?;
        for step in &self.steps {
            write!(
                f,
                "\n  {}: {}, {}, attempts: {}",
                step.name, step.status, step.effect, step.attempts
            )?;
            match &step.reused_from {
                Some(run) => write!(f, ", made by run {run}")?,
                None if step.attempts > 0 => write!(f, ", {}", seconds(step.duration_ms))?,
                None => {}
            }
            if !step.after.is_empty() {
                write!(f, ", after {}", step.after.join(", "))?;
            }
            f.write_str(mark(step.affected))?;
        }
        if !self.inputs.is_empty() {
            f.write_str("\n\nInputs")?;
        }
        for input in &self.inputs {
            write!(
                f,
                "\n  {}: {} ({:.12}){}",
                input.name,
                one_line(&input.description()),
                input.sha256,
                mark(input.affected)
            )?;
        }
        if !self.replays.is_empty() {
            write!(f, "\n\nReplays\n  {}", self.replays.join("\n  "))?;
        }
        write!(f, "\n\nRollback path\n  {}", self.rollback_path)
    }
}
