//! The CI gate for a recorded run.

use serde_json::Value;
use tower_ballast::policy::Problem;

use crate::{
    Runner,
    error::Result,
    job::{MAX_ATTEMPTS, StepEffect},
    provenance::lineage,
    record::{Event, Finish, Permission, Record, State},
};

impl Runner {
    /// What should block a pipeline about a recorded run or replay: its ending, retries, approvals,
    /// lineage and its delivery, telemetry, and published bundle.
    pub async fn check(&self, run: &str) -> Result<Vec<Problem>> {
        let record = self.load(run).await?;
        let original = self.original_of(&record).await?;
        let (mut errors, mut warnings) = (Vec::new(), Vec::new());
        if record.state != State::Complete {
            let cause = record
                .cause
                .as_ref()
                .map(|cause| format!(": {cause}"))
                .unwrap_or_default();
            errors.push(format!(
                "state: it is {}, not COMPLETE{cause}",
                record.state
            ));
        }
        errors.extend(retries(&record));
        errors.extend(approvals(&record));
        errors.extend(self.lineage(&record, original.as_ref()));
        match self.undelivered(&record.id).await? {
            0 if !record.sends_lineage => warnings.push(
                "delivery: OPENLINEAGE_URL was not set, so lineage went only to a file".into(),
            ),
            0 => {}
            waiting => errors.push(format!(
                "delivery: lineage events still in the outbox: {waiting}; see `ballast outbox`"
            )),
        }
        if record.energy.is_none() {
            errors.push("telemetry: no energy was recorded".into());
        }
        match (&record.trace, original.as_ref().and_then(|original| original.trace.as_ref())) {
            (None, None) => warnings.push("telemetry: it was not traced; set OTEL_EXPORTER_OTLP_ENDPOINT".into()),
            (None, Some(_)) => errors.push("telemetry: the original was traced and this replay was not, so the trace is broken".into()),
            _ => {}
        }
        errors.extend(self.bundles(&record).await?);
        let about = |finding: String| format!("run {}: {finding}", record.id);
        Ok(errors
            .into_iter()
            .map(about)
            .map(Problem::error)
            .chain(warnings.into_iter().map(about).map(Problem::warning))
            .collect())
    }

    fn lineage(&self, record: &Record, original: Option<&Record>) -> Vec<String> {
        let mut findings = Vec::new();
        let mut first_event = |record: &Record| {
            let path = self.run_folder(&record.id).join(lineage::FILE);
            let text = std::fs::read_to_string(&path).unwrap_or_default();
            let written: Vec<Value> = text
                .lines()
                .map(|line| serde_json::from_str(line).unwrap_or_default())
                .collect();
            // The release that wrote the file may have had another version, and so other producer URLs.
            let essence = |event: &Value| {
                (
                    event["eventType"].clone(),
                    event["run"]["runId"].clone(),
                    lineage::datasets(event),
                )
            };
            if !written
                .iter()
                .map(essence)
                .eq(lineage::all(record).iter().map(essence))
            {
                findings.push(format!(
                    "lineage: {} is missing, or does not match the journal",
                    path.display()
                ));
            }
            written.into_iter().next().map(|start| {
                (
                    start["job"]["facets"]["ballast_dag"]["after"].clone(),
                    lineage::datasets(&start),
                )
            })
        };
        let own = first_event(record);
        if original.is_some_and(|original| own.is_some() && first_event(original) != own) {
            findings.push("lineage: the replay's DAG or inputs are not the original's".into());
        }
        findings
    }

    /// The run's own bundle, and the one that a rollback would restore.
    async fn bundles(&self, record: &Record) -> Result<Vec<String>> {
        let Some(publication) = &record.publication else {
            return Ok(Vec::new());
        };
        let mut findings = Vec::new();
        if let Err(error) = self
            .remotes
            .verify(&record.id, publication, &self.blobs)
            .await
        {
            findings.push(format!("bundle: {error}"));
        }
        if let Some(previous) = &publication.previous {
            let checked = match self.load(previous).await.map(|earlier| earlier.publication) {
                Ok(Some(earlier)) => self
                    .remotes
                    .verify(previous, &earlier, &self.blobs)
                    .await
                    .map_err(|error| error.to_string()),
                Ok(None) => Err("it is not in the registry".into()),
                Err(error) => Err(error.to_string()),
            };
            findings.extend(
                checked
                    .err()
                    .map(|why| format!("bundle: release {previous} could not be restored: {why}")),
            );
        }
        Ok(findings)
    }
}

/// Each step stayed within its tiers. A resolution starts the count afresh.
fn retries(record: &Record) -> Vec<String> {
    let mut counts = std::collections::BTreeMap::<_, u32>::new();
    let mut findings = Vec::new();
    for entry in &record.entries {
        match &entry.event {
            Event::Resolved { step, .. } => counts.retain(|(name, _), _| *name != step),
            Event::AttemptStarted { step, tier, .. } => {
                let spec = &record.plan.job.steps[step];
                let once = *tier > 1 || spec.effect == StepEffect::Irreversible;
                let limit = if once {
                    1
                } else {
                    spec.retry.max_attempts.min(MAX_ATTEMPTS)
                };
                let count = counts.entry((step, *tier)).or_default();
                *count += 1;
                if *count == limit + 1 {
                    findings.push(format!(
                        "retries: step `{step}` went over its limit of {limit} at tier {tier}"
                    ));
                }
            }
            _ => {}
        }
    }
    findings
}

fn approvals(record: &Record) -> Vec<String> {
    let ran_effects = record.plan.job.ordered().any(|(name, step)| {
        step.effect.changes_the_world()
            && matches!(record.step(name).finished, Some((_, Finish::Ran)))
    });
    let excepted = record.state == State::Complete && record.delta_ok() == Some(false);
    let needed = [
        (
            Permission::Effects,
            record.replay.is_some() && ran_effects,
            "the replay changed the world",
        ),
        (Permission::Exception, excepted, "the outputs diverged"),
    ];
    let missing = needed.into_iter().filter(|(kind, needed, _)| {
        *needed
            && !record
                .approval(*kind)
                .is_some_and(|approval| approval.by.is_some() && approval.spent)
    });
    missing
        .map(|(_, _, what)| format!("approvals: {what} without one"))
        .collect()
}
