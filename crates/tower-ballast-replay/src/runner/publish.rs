//! The end of a run that succeeded: its outputs and their provenance go where readers find them.

use serde_json::Value;
use uuid::Uuid;

use super::{attempt::refusal, session::Session};
use crate::{
    blobs::{Blob, blocking, digest_of},
    error::{At, Result},
    files::ATTESTATION,
    provenance::attestation,
    record::{Category, Cause, Event, Publication, State},
    remote::{Outputs, Published},
};

/// Whether the run of `release` started after the run `id`. A run's id begins with the time of its start.
pub(super) fn is_newer(release: &str, id: &str) -> bool {
    let run = |id| {
        Uuid::try_parse(id)
            .ok()
            .filter(|id| id.get_version_num() == 7)
    };
    run(release)
        .zip(run(id))
        .is_some_and(|(theirs, ours)| theirs > ours)
}

impl Session<'_> {
    pub(super) async fn complete(&self) -> Result<Vec<Event>> {
        if let Err(denied) = refusal(self.runner.check_consent(&self.plan.job).await)? {
            return Ok(self.refuse(denied));
        }
        let mut events = Box::pin(self.publish()).await?;
        if self.record().replay.is_some() {
            self.audit("replay-complete", "", None).await?;
        }
        events.push(Event::Moved(match events.first() {
            Some(Event::Stopped(_)) => State::Superseded,
            _ => State::Complete,
        }));
        Ok(events)
    }

    /// Publishes at most once, however often it is called, or is stopped by a newer release.
    /// A replay goes to a place of its own.
    pub(super) async fn publish(&self) -> Result<Vec<Event>> {
        let statement = self.attest().await?;
        let (places, made) = {
            let record = self.record();
            let places = self
                .runner
                .job_target(&record)
                .zip(self.runner.target(&record));
            (places, record.all_made())
        };
        let Some((job_target, target)) = places else {
            return self.export_outputs().await.map(|()| Vec::new());
        };
        self.runner.require_project(&self.record())?;
        let mut manifest = made.files;
        manifest.insert(ATTESTATION.into(), statement);
        self.audit("publish", &digest_of(&manifest), None).await?;
        let gives_way = |current: &str| !self.runner.overwrite_newer && is_newer(current, &self.id);
        let outputs = Outputs {
            manifest: &manifest,
            empty_folders: &made.empty_folders,
            blobs: &self.runner.blobs,
            reusing: self.is_reusing(),
        };
        let published =
            self.runner
                .remotes
                .publish(&job_target, &target, &self.id, outputs, &gives_way);
        let about = format!(
            "cannot publish to {job_target} (its steps are finished, and resuming tries again)"
        );
        Ok(vec![
            match published.await.map_err(|error| error.about(about))? {
                Published::At { location, previous } => Event::Published(Publication {
                    target,
                    location,
                    previous,
                    manifest,
                }),
                Published::Superseded => {
                    let why = format_args!("{target} has the release of a run that started later");
                    Event::Stopped(Cause::new(Category::Refused, None, why))
                }
            },
        ])
    }

    /// Writes the attestation once, so that a publish repeats itself exactly, even after an upgrade.
    async fn attest(&self) -> Result<Blob> {
        let statement = attestation::statement(&self.record());
        let (path, blobs) = (
            self.folder.join(attestation::OWN_FILE),
            self.runner.blobs.clone(),
        );
        let held = self.runner.hold_snapshots().await?;
        blocking(move || {
            let _held = held;
            let is_ours = |bytes: &Vec<u8>| {
                serde_json::from_slice::<Value>(bytes)
                    .is_ok_and(|it| it["subject"] == statement["subject"])
            };
            if let Some(written) = std::fs::read(&path).ok().filter(is_ours) {
                return blobs.put_bytes(&written);
            }
            let text = format!("{statement:#}\n");
            std::fs::write(&path, &text).at(&path)?;
            blobs.put_bytes(text.as_bytes())
        })
        .await
    }

    /// Copies the outputs into the run's own folder.
    pub(super) async fn export_outputs(&self) -> Result<()> {
        let (blobs, outputs) = (self.runner.blobs.clone(), self.record().all_made());
        let folder = self.folder.join("outputs");
        blocking(move || blobs.export(&outputs, &folder)).await
    }
}
