//! Taking a pure step's outputs from an earlier run in which nothing about it was different.

use super::{Runner, session::Session};
use crate::{
    blobs::{Tree, blocking, digest_of},
    cache::Made,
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
        let steps = run.plan.job.order.iter();
        let outputs: Vec<_> = steps
            .filter_map(|step| run.outputs(step).cloned())
            .collect();
        let cache = self.cache.clone();
        async move { blocking(move || cache.forget(&outputs)).await }
    }
}

impl Session<'_> {
    /// A digest of all that a step's outputs may depend on, if they may be reused.
    fn reuse_key(&self, name: &str) -> Option<String> {
        let (plan, step) = (&self.plan, &self.plan.job.steps[name]);
        // A closure's code is not frozen, so nothing says whether it has changed.
        let Action::Run(command) = &step.action else {
            return None;
        };
        let may_reuse =
            plan.job.reuse && step.effect == StepEffect::Pure && self.record().replay.is_none();
        may_reuse.then(|| {
            let given = (self.files_for(name), &step.inputs, &step.after);
            let setting = (&plan.env, &plan.job.secrets, &plan.platform);
            digest_of(&(command, given, setting, &step.outputs))
        })
    }

    /// Whether it may take what an earlier run left.
    pub(super) fn is_reusing(&self) -> bool {
        let record = self.record();
        self.plan.job.reuse && record.replay.is_none() && !self.runner.fresh && !record.origin.fresh
    }

    /// Finishes the step without running it, if it can.
    pub(super) async fn reuse(&self, name: &str) -> Result<()> {
        let Some(key) = self.reuse_key(name).filter(|_| self.is_reusing()) else {
            return Ok(());
        };
        let _held = self.runner.hold_snapshots().await?;
        let cache = self.runner.cache.clone();
        let Some(Made { run_id, outputs }) = blocking(move || Ok(cache.made(&key))).await? else {
            return Ok(());
        };
        self.note([Event::StepFinished {
            step: name.into(),
            outputs,
            how: Finish::Reused,
            made_by: Some(run_id),
        }])
        .await
    }

    pub(super) fn offer_for_reuse(&self, name: &str, outputs: Tree) {
        if let Some(key) = self.reuse_key(name) {
            let run_id = self.id.clone();
            self.runner.cache.note_made(&key, &Made { run_id, outputs });
        }
    }
}
