//! The end of a run that succeeded: its outputs and their provenance go where readers find them.

use super::{attempt::refusal, session::Session};
use crate::{
    blobs::{blocking, digest_of},
    error::{At, Result},
    provenance::attestation,
    record::{Event, State},
};

impl Session<'_> {
    pub(super) async fn complete(&self) -> Result<Vec<Event>> {
        if let Err(denied) = refusal(self.runner.check_consent(&self.plan.job).await)? {
            return Ok(self.refuse(denied));
        }
        let mut events = Box::pin(self.publish()).await?;
        if self.record().replay.is_some() {
            self.audit("replay-complete", "", None).await?;
        }
        events.push(Event::Moved(State::Complete));
        Ok(events)
    }

    /// Publishes at most once, however often it is called. A replay goes to a place of its own.
    pub(super) async fn publish(&self) -> Result<Vec<Event>> {
        let (statement, mut manifest, is_replay) = {
            let record = self.record();
            (
                format!("{:#}\n", attestation::statement(&record)),
                record.all_outputs(),
                record.replay.is_some(),
            )
        };
        let path = self.folder.join(attestation::FILE.trim_start_matches('.'));
        tokio::fs::write(&path, &statement).await.at(&path)?;
        let Some(target) = &self.plan.job.publish else {
            return self.export_outputs().await.map(|()| Vec::new());
        };
        let blobs = self.runner.blobs.clone();
        manifest.insert(
            attestation::FILE.into(),
            blocking(move || blobs.put_bytes(statement.as_bytes())).await?,
        );
        self.audit("publish", &digest_of(&manifest), None).await?;
        let published = self
            .runner
            .remotes
            .publish(target, is_replay, &self.id, manifest, &self.runner.blobs)
            .await;
        let about = format!(
            "cannot publish to {target} (its steps are finished, and resuming tries again)"
        );
        Ok(vec![Event::Published(
            published.map_err(|error| error.about(about))?,
        )])
    }

    /// Copies the outputs into the run's own folder.
    pub(super) async fn export_outputs(&self) -> Result<()> {
        let (blobs, outputs) = (self.runner.blobs.clone(), self.record().all_outputs());
        let folder = self.folder.join("outputs");
        blocking(move || blobs.export(&outputs, &folder)).await
    }
}
