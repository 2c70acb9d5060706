//! Taking a pure step's outputs from an earlier run in which nothing about it was different.

use super::session::Session;
use crate::{
    blobs::{Tree, blocking, digest_of},
    cache::Made,
    error::Result,
    job::{Action, StepEffect},
    record::{Event, Finish},
};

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

    /// Finishes the step without running it, if it can.
    pub(super) async fn reuse(&self, name: &str) -> Result<()> {
        let fresh = self.runner.fresh || self.record().origin.fresh;
        let Some(key) = self.reuse_key(name).filter(|_| !fresh) else {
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
