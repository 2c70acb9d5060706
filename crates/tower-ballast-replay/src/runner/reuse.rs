//! Taking a pure step's outputs from an earlier run in which nothing about it was different.

use std::time::Duration;

use jiff::Timestamp;

use super::{Runner, session::Session};
use crate::{
    blobs::{Contents, blocking, digest_of},
    cache::Made,
    environment::Survey,
    error::Result,
    job::{Action, StepEffect},
    record::{Event, Finish, Record},
};

impl Runner {
    /// Stops offering a run's outputs, also those that it took from an earlier run.
    ///
    /// It is awaited before the reason is recorded, so that no crash leaves them on offer.
    pub(super) fn withdraw_from_reuse(
        &self,
        run: &Record,
    ) -> impl Future<Output = Result<()>> + use<> {
        let made = run.plan.job.order.iter().filter_map(|step| run.made(step));
        let (cache, digests) = (self.cache.clone(), made.map(Contents::digest).collect());
        async move { blocking(move || cache.forget(&digests)).await }
    }

    /// A digest of all that a step's outputs may depend on, or else why they cannot be reused.
    pub(super) fn reuse_key(
        &self,
        record: &Record,
        name: &str,
        survey: &Survey,
    ) -> Result<String, String> {
        let (plan, step) = (&record.plan, &record.plan.job.steps[name]);
        let command = match &step.action {
            _ if !plan.job.reuse || record.replay.is_some() => {
                return Err("the job does not say `reuse = true`".into());
            }
            _ if step.effect != StepEffect::Pure => {
                return Err(format!("its effect is `{}`", step.effect));
            }
            Action::Call(_) => return Err("it is a closure, whose code is not frozen".into()),
            Action::Run(_) if !survey.still_holds_for(name) => {
                return Err("its programs or packages have changed since the run began".into());
            }
            Action::Run(command) => command,
        };
        if let Some(variable) = survey.per_run_variable_of(name) {
            return Err(format!("it reads {variable}, which differs in each run"));
        }
        let given = (record.given(name).digest(), &step.inputs, &step.after);
        // What PATH leads to counts, and its text does not.
        let variables: Vec<_> = plan
            .env
            .iter()
            .filter(|(name, _)| *name != "PATH")
            .collect();
        let secrets: Vec<_> = plan.job.secrets_in(&self.env).collect();
        let environment = survey.used_by(name, &survey.environment);
        let setting = (variables, secrets, environment, &plan.platform);
        // The name counts because the step is told it.
        Ok(digest_of(&(name, command, given, setting, &step.outputs)))
    }
}

impl Session<'_> {
    /// Whether it may take what an earlier run left.
    pub(super) fn is_reusing(&self) -> bool {
        let record = self.record();
        self.plan.job.reuse && record.replay.is_none() && !self.runner.fresh && !record.origin.fresh
    }

    /// Finishes the step without running it, if it can.
    pub(super) async fn reuse(&self, name: &str, survey: &Survey) -> Result<()> {
        let key = self.runner.reuse_key(&self.record(), name, survey);
        let Some(key) = key.ok().filter(|_| self.is_reusing()) else {
            return Ok(());
        };
        let _held = self.runner.hold_snapshots().await?;
        let cache = self.runner.cache.clone();
        let Some(Made {
            run_id,
            mut outputs,
        }) = blocking(move || Ok(cache.made(&key))).await?
        else {
            return Ok(());
        };
        keep_newer(&mut outputs, &self.record().given(name));
        self.note([Event::StepFinished {
            step: name.into(),
            outputs,
            how: Finish::Reused,
            made_by: Some(run_id),
        }])
        .await
    }

    pub(super) async fn offer_for_reuse(&self, name: &str, survey: &Survey) -> Result<()> {
        let outputs = self.record().made(name).cloned();
        let key = self.runner.reuse_key(&self.record(), name, survey);
        let (Some(outputs), Ok(key)) = (outputs, key) else {
            return Ok(());
        };
        let (cache, run_id) = (self.runner.cache.clone(), self.id.clone());
        blocking(move || {
            cache.note_made(&key, &Made { run_id, outputs });
            Ok(())
        })
        .await
    }
}

/// Dates reused outputs to now, in their own order, if the step is given files that are newer.
fn keep_newer(outputs: &mut Contents, given: &Contents) {
    let mut times: Vec<_> = outputs.files.values().map(|blob| blob.modified).collect();
    times.sort();
    times.dedup();
    let newest_given = given.files.values().map(|blob| blob.modified).max();
    if times.first().copied() >= newest_given {
        return;
    }
    let now = Timestamp::now();
    for blob in outputs.files.values_mut() {
        let rank = times.partition_point(|time| *time < blob.modified);
        blob.modified = Some(now + Duration::from_micros(rank as u64));
    }
}
