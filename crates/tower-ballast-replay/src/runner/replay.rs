//! Requesting a replay, and its SNAPSHOT and VALIDATE states.

use tower_ballast_store::runs::Filter;

use super::{Runner, attempt::refusal, run::new_id, schedule::Baseline, session::Session};
use crate::{
    Job, Report,
    blobs::digest_of,
    error::{Error, Result},
    inputs::platform,
    record::{Category, Cause, Event, Permission, Record, Replaying, Request, State, Terms},
};

/// Why a run is replayed, and how much of it.
#[derive(Debug, Clone)]
pub struct ReplayOptions {
    reason: String,
    terms: Terms,
}

impl ReplayOptions {
    /// A replay of every step, for this reason.
    pub fn new(reason: impl Into<String>) -> Self {
        Self {
            reason: reason.into(),
            terms: Terms::default(),
        }
    }

    /// Runs only this step and those that depend on it. The others' outputs are reused.
    #[must_use]
    pub fn from_step(mut self, step: impl Into<String>) -> Self {
        self.terms.from = Some(step.into());
        self
    }

    /// Reuses the outputs of steps that change the world, so that no approval is needed.
    #[must_use]
    pub fn skip_effects(mut self, skip: bool) -> Self {
        self.terms.skip_effects = skip;
        self
    }

    /// Goes on with the recorded models although the job file now names other versions.
    #[must_use]
    pub fn pinned_models(mut self, pinned: bool) -> Self {
        self.terms.pinned_models = pinned;
        self
    }
}

impl Runner {
    /// Runs the steps of `run` again on its frozen inputs, in a separate place, and compares the outputs.
    ///
    /// If a replay on the same terms is pending, was interrupted or has been approved, that one goes on.
    /// Given a replay's own id, this takes that replay further; one that has ended is only reported.
    pub async fn replay(&self, run: &str, options: ReplayOptions) -> Result<Report> {
        super::approval::check_text("a reason", &options.reason)?;
        let held = self.hold_snapshots().await?;
        let mut named = self.load(run).await?;
        if super::is_last(run) && !named.is_open() {
            named = self.original_of(&named).await?.unwrap_or(named);
        }
        let original = self.original_of(&named).await?;
        let original = original.as_ref().unwrap_or(&named);
        check_replayable(original, &options.terms)?;
        let wanted = Replaying {
            original: original.id.clone(),
            reason: options.reason,
            terms: options.terms,
        };
        let id = match self.open_replay(&named, &wanted).await? {
            Some(id) => id,
            None => {
                let id = new_id();
                self.create(&id, original.replayed(wanted.clone())).await?;
                id
            }
        };
        drop(held);
        let session = Session::open(self, &id).await?;
        let work = async {
            if session.state() == State::Pending
                && session.record().replay.as_ref() != Some(&wanted)
            {
                session.note([Event::Amended(wanted)]).await?;
            }
            session.drive().await
        };
        session.finish(Box::pin(work)).await
    }

    async fn open_replay(&self, named: &Record, wanted: &Replaying) -> Result<Option<String>> {
        let fits = |record: &Record| {
            record.state == State::Pending
                || record
                    .replay
                    .as_ref()
                    .is_some_and(|replay| replay.terms == wanted.terms)
        };
        if named.replay.is_some()
            && (!named.is_open() || fits(named) || wanted.terms == Terms::default())
        {
            return Ok(Some(named.id.clone()));
        }
        let mut found = None;
        for listed in self
            .runs
            .list(
                Filter {
                    original: Some(&wanted.original),
                    ..Filter::default()
                },
                super::MAX_LISTED,
            )
            .await?
        {
            if listed.state == State::Complete.to_string() {
                continue;
            }
            let record = self.load(&listed.id).await?;
            // On any terms: the next replay must not get ahead of an effect that may have happened.
            if record.step_in_doubt().is_some() {
                return Ok(Some(record.id));
            }
            if record.is_open() && fits(&record) {
                found = found.or(Some(record.id));
            }
        }
        Ok(found)
    }
}

fn check_replayable(original: &Record, terms: &Terms) -> Result<()> {
    original.require_files()?;
    let Record { id, plan, .. } = original;
    match (original.state, &terms.from) {
        (State::Unknown, _) => Err(Error::refused(format_args!(
            "run {id} has a step whose outcome is unknown; resolve it first"
        ))),
        (state, _) if !state.has_ended() => Err(Error::refused(format_args!(
            "run {id} has not ended; resume it first"
        ))),
        (_, Some(step)) => plan.job.require_step(step),
        _ => Ok(()),
    }
}

impl Session<'_> {
    pub(super) fn refuse(&self, why: Error) -> Vec<Event> {
        self.fail(Cause::new(Category::Refused, None, why))
    }

    /// Makes sure that every frozen byte is at hand.
    pub(super) async fn snapshot(&self) -> Result<Vec<Event>> {
        let gather = async {
            self.runner.check_consent(&self.plan.job).await?;
            let freezer = self.freezer();
            for (label, frozen) in self.plan.pinned(None) {
                freezer
                    .restore(frozen, false)
                    .await
                    .map_err(|error| error.about(label))?;
            }
            Ok(())
        };
        Ok(refusal(gather.await)?.map_or_else(
            |why| self.refuse(why),
            |()| vec![Event::Moved(State::Validate)],
        ))
    }

    pub(super) async fn validate(&self, original: &Record) -> Result<Vec<Event>> {
        if let Err(why) = refusal(self.check_against(original).await)? {
            return Ok(self.refuse(why));
        }
        let baseline = Baseline::new(original, &self.terms());
        let steps = self.plan.job.ordered().filter(|(name, step)| {
            step.effect.changes_the_world() && baseline.instead_of(name).is_none()
        });
        let effects: Vec<_> = steps
            .map(|(name, step)| format!("{name} ({})", step.effect))
            .collect();
        if effects.is_empty() {
            return Ok(vec![Event::Moved(State::Execute)]);
        }
        let request = Request {
            kind: Permission::Effects,
            digest: digest_of(&(&self.id, &self.plan, &effects)),
            summary: format!(
                "change the world again by running {}; --skip-effects replays without them",
                effects.join(", ")
            ),
        };
        Ok(self.with_approval(request, State::Execute))
    }

    async fn check_against(&self, original: &Record) -> Result<()> {
        if digest_of(&self.plan) != digest_of(&original.plan) {
            return Err(Error::refused(
                "its steps and inputs are not those of the original's lineage; request a new replay",
            ));
        }
        if self.plan.platform != platform() {
            tracing::warn!(
                recorded = self.plan.platform,
                "the original ran on another platform"
            );
        }
        self.runner.check_consent(&self.plan.job).await?;
        let freezer = self.freezer();
        for (label, frozen) in self.plan.pinned(None) {
            freezer
                .validate(frozen)
                .await
                .map_err(|error| error.about(label))?;
        }
        if !self.terms().pinned_models {
            self.check_models()?;
        }
        refusal(self.runner.blobs.verify_tree(&original.all_outputs()).await)?.map_err(|error| {
            Error::refused(format_args!(
                "the original's output {error}; put back a published copy"
            ))
        })
    }

    /// Whoever has upgraded a model may expect a replay to use it, and it would not.
    fn check_models(&self) -> Result<()> {
        let file = self
            .plan
            .job
            .file
            .as_ref()
            .and_then(|file| file.file_name());
        let Some(Ok(Job(today))) = file.map(|name| Job::load(self.job_folder.join(name))) else {
            return Ok(());
        };
        for (name, input) in &self.plan.job.inputs {
            if let (Some(then), Some(now)) = (
                &input.model,
                today
                    .inputs
                    .get(name)
                    .and_then(|input| input.model.as_ref()),
            ) && then.version != now.version
            {
                return Err(Error::refused(format_args!(
                    "model `{name}`: the run used version {}, and the job file now names version {}; \
                     replay with --pinned-models to use the recorded one, or start a new run",
                    then.version, now.version
                )));
            }
        }
        Ok(())
    }
}
