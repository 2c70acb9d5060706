//! Withdrawing a release in favour of the one before it.

use super::{Runner, session::Session};
use crate::{
    Report,
    blobs::digest_of,
    error::{Error, Result},
    record::{Event, Permission, Record, Request, RolledBack, State},
    remote::Bundle,
};

impl Runner {
    /// Makes the release before that of `run` current again, after verifying every file of it.
    ///
    /// The first call asks for approval, and a call after [`approve`](Runner::approve) acts.
    /// For a replay that escalated, the release withdrawn is its original's.
    pub async fn rollback(&self, run: &str) -> Result<Report> {
        let _held = self.hold_snapshots().await?;
        let named = self.load(run).await?;
        let session = Session::open(self, &named.id).await?;
        let work = async {
            let Some(replay) = &named.replay else {
                return session.roll_back(&session).await;
            };
            if !matches!(session.state(), State::Escalate | State::Rollback) {
                return Err(Error::refused(format_args!(
                    "only a replay that escalated leads to a rollback; to withdraw the original, name it: {}",
                    replay.original
                )));
            }
            let original = Session::open(self, &replay.original).await?;
            original
                .finish(Box::pin(session.roll_back(&original)))
                .await
                .map(drop)
        };
        session.finish(Box::pin(work)).await
    }
}

impl Session<'_> {
    /// Withdraws what `owner` published. The approval is this session's, which may be the same one.
    async fn roll_back(&self, owner: &Session<'_>) -> Result<()> {
        if self.record().rolled_back.is_some() {
            return Ok(());
        }
        self.runner.require_project(&owner.record())?;
        let earlier = owner.earlier_run().await?;
        let (withdrawn, restored) = (&owner.id, earlier.id.clone());
        let target = self.runner.target(&owner.record());
        let bundle = self.runner.bundle(&earlier).zip(target);
        let bundle = bundle.map(|(bundle, target)| Bundle { target, ..bundle });
        let bundle = bundle.ok_or_else(|| not_registered(&restored))?;
        let mut cannot_undo = owner.record().effects();
        if self.id != owner.id {
            cannot_undo.extend(
                self.record()
                    .effects()
                    .iter()
                    .map(|effect| format!("{effect}, in the replay")),
            );
        }
        let (remotes, blobs) = (&self.runner.remotes, &self.runner.blobs);
        if self.state() != State::Rollback {
            let current = remotes.current(&bundle.target).await?;
            let current = current.map(|current| current.release);
            if current.as_ref() != Some(withdrawn) {
                return Err(Error::refused(format_args!(
                    "the current release of {} is {}, not {withdrawn}; roll that one back first",
                    bundle.target,
                    current.as_deref().unwrap_or("none")
                )));
            }
            remotes
                .verify_restorable(&bundle, blobs)
                .await
                .map_err(|error| error.about(format_args!("the bundle of {restored}")))?;
            let lasting = if cannot_undo.is_empty() {
                String::new()
            } else {
                format!("; this cannot undo {}", cannot_undo.join(", "))
            };
            let request = Request {
                kind: Permission::Rollback,
                digest: digest_of(&(&self.id, withdrawn, &restored, &earlier.publication)),
                summary: format!(
                    "move {} from release {withdrawn} back to {restored}{lasting}",
                    bundle.target
                ),
            };
            self.note(self.with_approval(request, State::Rollback))
                .await?;
        }
        if self.state() != State::Rollback {
            return Ok(());
        }
        self.audit("rollback", &digest_of(&bundle.manifest), None)
            .await?;
        let withdrawing = self.runner.withdraw_from_reuse(&owner.record());
        withdrawing.await?;
        remotes.restore(withdrawn, &bundle, blobs).await?;
        let done = Event::RolledBack(RolledBack {
            withdrawn: withdrawn.clone(),
            restored,
            cannot_undo,
        });
        if owner.state() != State::Rollback {
            owner
                .note([Event::Moved(State::Rollback), done.clone()])
                .await?;
        }
        self.note([done]).await
    }

    /// The run whose release this run's replaced.
    async fn earlier_run(&self) -> Result<Record> {
        let previous = self
            .record()
            .publication
            .as_ref()
            .map(|publication| publication.previous.clone());
        let previous = previous
            .ok_or_else(|| {
                Error::refused("it published nothing, so there is nothing to roll back")
            })?
            .ok_or_else(|| {
                Error::refused("its release was the first, so there is none to go back to")
            })?;
        let earlier = self.runner.find(&previous).await?;
        let earlier = earlier.ok_or_else(|| not_registered(&previous))?;
        earlier.require_files().map(|()| earlier)
    }
}

fn not_registered(release: &str) -> Error {
    Error::refused(format_args!(
        "the release before it, {release}, is not in this store's registry"
    ))
}
