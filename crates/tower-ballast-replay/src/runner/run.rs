//! Starting and resuming a run, and the loop that acts on each state.

use std::sync::Arc;

use tower_ballast::Context;
use tracing::Instrument;

use super::{Runner, schedule::Stop, session::Session};
use crate::{
    Job, Report,
    blobs::{digest_of, to_json},
    energy::Factors,
    error::{Error, Result},
    inputs::Plan,
    job::{Action, Spec, StepEffect},
    provenance::trace,
    record::{Cause, Entry, Event, Record, Replaying, State, Terms},
};

impl Runner {
    /// Freezes the job's inputs, code and environment, runs its steps, and publishes their outputs.
    ///
    /// # Errors
    ///
    /// An input cannot be frozen, consent is missing, or an irreversible step is unsettled in a run of
    /// the very same job and inputs; then nothing has run. Or the store, the disk or the publishing
    /// place failed, and the error names the run to resume.
    pub async fn run(&self, job: &Job) -> Result<Report> {
        self.check_ready(&job.0)?;
        self.check_consent(&job.0).await?;
        let plan = self.freezer(&job.0.folder).plan(&job.0, &self.env).await?;
        self.check_no_twin_in_doubt(&plan).await?;
        let namespace = self.setting("OPENLINEAGE_NAMESPACE").unwrap_or("ballast");
        let id = new_id();
        self.create(&id, Arc::new(plan), namespace.into(), None)
            .await?;
        Box::pin(self.resume(&id)).await
    }

    /// Takes a run or replay further, without repeating finished steps. One that has ended is only reported.
    pub async fn resume(&self, run: &str) -> Result<Report> {
        let id = self.load(run).await?.id;
        let session = Session::open(self, &id).await?;
        session.finish(Box::pin(session.drive())).await
    }

    /// Does nothing if the run exists.
    pub(super) async fn create(
        &self,
        id: &str,
        plan: Arc<Plan>,
        namespace: String,
        replay: Option<Replaying>,
    ) -> Result<()> {
        let record = Record::new(
            id,
            Entry::now(Event::Opened {
                plan,
                namespace,
                replay,
            }),
        )?;
        let original = record
            .replay
            .as_ref()
            .map(|replay| replay.original.as_str());
        let (state, first) = (record.state.to_string(), to_json(&record.entries[0]));
        Ok(self
            .runs
            .create(id, &record.plan.job.name, original, &state, &first)
            .await?)
    }

    /// A scheduler that retries its task starts the same job again, and must not repeat the effect.
    async fn check_no_twin_in_doubt(&self, plan: &Plan) -> Result<()> {
        if plan
            .job
            .steps
            .values()
            .all(|step| step.effect != StepEffect::Irreversible)
        {
            return Ok(());
        }
        let unsettled = [State::Execute, State::Unknown].map(|state| state.to_string());
        for listed in self.runs.list(None, super::MAX_LISTED).await? {
            if listed.job != plan.job.name || !unsettled.contains(&listed.state) {
                continue;
            }
            let twin = self.load(&listed.id).await?;
            if let Some(step) = twin.step_in_doubt()
                && digest_of(&twin.plan) == digest_of(plan)
            {
                return Err(Error::refused(format_args!(
                    "the irreversible step `{step}` may have happened in run {id}, of the same job and inputs; \
                     settle that first, starting with `ballast run --resume {id}`",
                    id = twin.id
                )));
            }
        }
        Ok(())
    }

    /// Refuses, before anything runs, what would otherwise fail halfway.
    fn check_ready(&self, job: &Spec) -> Result<()> {
        Factors::from_env(&self.env)?;
        self.lineage_endpoint()?;
        for (name, step) in &job.steps {
            if let Action::Call(function) = &step.action
                && !self.functions.contains_key(function)
            {
                return Err(Error::refused(format_args!(
                    "step `{name}` calls the closure `{function}`, which only a program that provides it can run"
                )));
            }
        }
        job.publish
            .iter()
            .try_for_each(|target| self.remotes.check_settings(target))
    }
}

pub(super) fn new_id() -> String {
    uuid::Uuid::now_v7().to_string()
}

impl Session<'_> {
    /// Acts on the stored state until the run ends or has to wait for someone.
    pub(super) async fn drive(&self) -> Result<()> {
        if !self.record().is_open() {
            return Ok(());
        }
        self.runner.check_ready(&self.plan.job)?;
        let original = self
            .record()
            .replay
            .as_ref()
            .map(|replay| replay.original.clone());
        let original = match original {
            Some(id) => Some(self.runner.load(&id).await?),
            None => None,
        };
        let span = trace::run_span(&self.record());
        let earlier = original.as_ref().map_or_else(
            || self.record().trace.clone(),
            |original| original.trace.clone(),
        );
        if let Some(earlier) = earlier {
            trace::link(&span, &earlier);
        }
        let sends_lineage = self.runner.lineage_endpoint()?.is_some();
        self.note([Event::Started {
            trace: trace::ids(&span),
            sends_lineage,
        }])
        .await?;
        let work = async {
            while self.record().is_open() {
                let before = self.state();
                let events = self
                    .metered(Box::pin(self.act(before, original.as_ref())))
                    .await?;
                self.note(events).await?;
                if self.state() == before {
                    break;
                }
            }
            Ok(())
        };
        let result = Context::current()
            .with_run_id(self.id.as_str())
            .scope(work)
            .instrument(span.clone())
            .await;
        trace::conclude(&span, &self.record());
        result
    }

    /// Does the work of one state, and gives the events that end it. Repeating it is harmless.
    async fn act(&self, state: State, original: Option<&Record>) -> Result<Vec<Event>> {
        Ok(match (state, original) {
            (State::Pending, _) => vec![Event::Moved(State::Snapshot)],
            (State::Snapshot, _) => self.snapshot().await?,
            (State::Validate, Some(original)) => self.validate(original).await?,
            (State::Execute, _) => match self.execute(original).await? {
                Some(Stop::Unknown(cause)) => {
                    vec![Event::Stopped(cause), Event::Moved(State::Unknown)]
                }
                Some(Stop::Escalate(cause)) => self.fail(cause),
                None if original.is_some() => vec![Event::Moved(State::Verify)],
                None => self.complete().await?,
            },
            (State::Verify, Some(original)) => self.verify(original).await?,
            (State::Fail, _) => self.escalate().await?,
            (State::Escalate, _) => self.use_exception().await?,
            _ => Vec::new(),
        })
    }

    pub(super) fn fail(&self, cause: Cause) -> Vec<Event> {
        let mut events = vec![Event::Stopped(cause), Event::Moved(State::Fail)];
        if self.record().replay.is_none() {
            events.push(Event::ReplayRequested {
                replay_id: new_id(),
            });
        }
        events
    }

    /// Tier 3. A failed run opens a replay request; a failed replay opens nothing.
    async fn escalate(&self) -> Result<Vec<Event>> {
        let (request, cause, namespace) = {
            let record = self.record();
            (
                record.replay_request.clone(),
                record.cause.clone(),
                record.namespace.clone(),
            )
        };
        if let (Some(id), Some(cause)) = (request, &cause) {
            let replay = Replaying {
                original: self.id.clone(),
                reason: format!("tier 3: {cause}"),
                terms: Terms::default(),
            };
            self.runner
                .create(&id, Arc::clone(&self.plan), namespace, Some(replay))
                .await?;
        }
        self.audit(
            "escalate",
            cause.map_or("", |cause| cause.category.name()),
            None,
        )
        .await?;
        Ok(vec![Event::Moved(State::Escalate)])
    }
}
