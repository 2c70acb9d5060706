//! The CI gate for a recorded run.

use tower_ballast::policy::Problem;

use crate::{
    Runner,
    error::{Error, Result},
    job::{MAX_ATTEMPTS, StepEffect},
    provenance::lineage,
    record::{Category, Event, Finish, Permission, Record, State},
    remote::Bundle,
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
        errors.extend(comparison(&record));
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
            if !lineage::is_complete(record, &path) {
                findings.push(format!(
                    "lineage: {} is missing, or does not match the journal",
                    path.display()
                ));
            }
            lineage::written(&path).next().map(|start| {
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

    /// The run's own release as readers get it, and the one that a rollback would restore.
    async fn bundles(&self, record: &Record) -> Result<Vec<String>> {
        if let Err(retired) = record.require_files() {
            return Ok(vec![format!("bundle: {retired}")]);
        }
        let Some(bundle) = self.bundle(record) else {
            return Ok(Vec::new());
        };
        let mut findings = Vec::new();
        if let Err(error) = self.remotes.verify_published(&bundle, &self.blobs).await {
            findings.push(format!("bundle: {error}"));
        }
        if let Some(previous) = record
            .publication
            .as_ref()
            .and_then(|own| own.previous.as_ref())
        {
            let restorable = async {
                let earlier = self.load(previous).await?;
                match self.bundle(&earlier) {
                    // It was given up on purpose.
                    _ if earlier.retired => Ok(()),
                    Some(earlier) => {
                        let earlier = Bundle {
                            target: bundle.target.clone(),
                            ..earlier
                        };
                        self.remotes.verify_restorable(&earlier, &self.blobs).await
                    }
                    None => Err(Error::refused("it is not in the registry")),
                }
            };
            if let Err(why) = restorable.await {
                findings.push(format!(
                    "bundle: release {previous} could not be restored: {why}"
                ));
            }
        }
        Ok(findings)
    }
}

fn comparison(record: &Record) -> Option<String> {
    (record.verdict.is_some() && record.delta_ok().is_none())
        .then(|| "comparison: no step ran again and had an output to compare".into())
}

/// Each step stayed within its tiers. A resolution or a person's resume starts the count afresh.
/// An attempt that was interrupted is not counted. Nor is one of an irreversible step that certainly did not run.
fn retries(record: &Record) -> Vec<String> {
    let mut counts = std::collections::BTreeMap::<(&String, u8), u32>::new();
    let mut tiers = std::collections::BTreeMap::new();
    let mut findings = Vec::new();
    for entry in &record.entries {
        match &entry.event {
            Event::Resolved { step, .. } => counts.retain(|(name, _), _| *name != step),
            Event::Reopened { steps, .. } => {
                let reopened: std::collections::HashSet<_> = steps.iter().collect();
                counts.retain(|(name, _), _| !reopened.contains(name));
            }
            Event::AttemptFailed {
                step,
                cause,
                may_have_run,
            } => {
                let is_free = match record.plan.job.steps[step].effect {
                    StepEffect::Irreversible => !may_have_run,
                    _ => cause.category == Category::Interrupted,
                };
                if let Some(tier) = tiers.get(step).filter(|_| is_free) {
                    counts
                        .entry((step, *tier))
                        .and_modify(|count| *count = count.saturating_sub(1));
                }
            }
            Event::AttemptStarted { step, tier, .. } => {
                tiers.insert(step, *tier);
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
