//! Starting a run, and the loop that acts on each state.

use std::sync::Arc;

use tower_ballast::Context;
use tracing::Instrument;

use super::{Runner, governance::entry, session::Session, tiers::Stop};
use crate::{
    Job, Report,
    blobs::to_json,
    energy::Factors,
    error::{Error, Result},
    files::private_folder,
    inputs::Freezer,
    job::{Action, Spec},
    provenance::trace,
    record::{Cause, Entry, Event, Origin, Record, Replaying, State, Terms},
};

impl Runner {
    /// Freezes the job's inputs, code and environment, runs its steps, and publishes their outputs.
    ///
    /// # Errors
    ///
    /// An input cannot be frozen, a secret or consent is missing, or a run of the same job and
    /// parameters is unfinished and has begun an irreversible step; then nothing has run. Or the store,
    /// the disk or the publishing place failed, and the error names the run to resume.
    pub async fn run(&self, job: &Job) -> Result<Report> {
        let id = Box::pin(self.start(job)).await?;
        Box::pin(self.take_up(&id)).await
    }

    /// The job as a new run would have it, unless none can start.
    pub(super) async fn admit(&self, Job(job): &Job) -> Result<Spec> {
        job.require_params()?;
        job.require_lock_files()?;
        let job = job.with_undeclared_secrets(&self.env)?;
        self.check_ready(&job)?;
        self.check_consent(&job).await.map(|()| job)
    }

    /// Freezes and records a run, and gives its id.
    pub(super) async fn start(&self, job: &Job) -> Result<String> {
        let job = self.admit(job).await?;
        // Before anything is read, since the id's time orders the releases.
        let id = new_id();
        if !self.folder.exists() {
            private_folder(&self.folder)?;
        }
        let _held = self.hold_snapshots().await?;
        let freezer = Freezer {
            cache: (job.reuse && !self.fresh).then_some(&self.cache),
            ..self.freezer(&job.folder)
        };
        let plan = freezer.plan(&job, &self.env).await?;
        let despite = self.overridden().await?;
        self.check_no_twin_unfinished(&plan, &despite).await?;
        for run in &despite {
            self.audit(entry("despite", &job.name, &id, run)).await?;
        }
        let jobs_folder = self.folder.canonicalize().ok();
        let opened = Event::Opened {
            plan: Arc::new(plan),
            namespace: self
                .setting("OPENLINEAGE_NAMESPACE")
                .unwrap_or("ballast")
                .into(),
            replay: None,
            origin: Origin {
                jobs_folder: jobs_folder.filter(|folder| folder.to_str().is_some()),
                fresh: self.fresh,
                despite,
            },
        };
        self.create(&id, opened).await.map(|()| id)
    }

    pub(super) async fn take_up(&self, id: &str) -> Result<Report> {
        let session = Session::open(self, id).await?;
        session.finish(Box::pin(session.drive())).await
    }

    /// Does nothing if the run exists.
    pub(super) async fn create(&self, id: &str, opened: Event) -> Result<()> {
        let record = Record::new(id, Entry::now(opened))?;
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

    /// Refuses, before anything runs, what would otherwise fail halfway.
    pub(super) fn check_ready(&self, job: &Spec) -> Result<()> {
        self.until
            .iter()
            .try_for_each(|step| job.require_step(step))?;
        if let Some(name) = job.unset_secret(&self.env) {
            return Err(Error::refused(format_args!(
                "the secret {name} is not set, or is empty; set it in the runner's environment"
            )));
        }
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
        let overwrites = self.runner.overwrite_newer && self.state() == State::Superseded;
        if !overwrites && !self.record().is_open() {
            return Ok(());
        }
        self.check_can_go_on()?;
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
        // Logs and failed work may hold anything that a step can read.
        private_folder(&self.folder.join("steps"))?;
        self.clear_up().await?;
        if overwrites {
            self.audit("overwrite-newer", "", None).await?;
            self.note([Event::Moved(State::Execute)]).await?;
        }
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
                None => match self.runner.until.clone() {
                    Some(until) => self
                        .export_outputs()
                        .await
                        .map(|()| vec![Event::Paused { until }])?,
                    None => self.complete().await?,
                },
            },
            (State::Verify, Some(original)) => self.verify(original).await?,
            (State::Fail, _) => self.escalate().await?,
            (State::Escalate, _) => self.use_exception().await?,
            _ => Vec::new(),
        })
    }

    pub(super) fn fail(&self, cause: Cause) -> Vec<Event> {
        let mut events = vec![Event::Stopped(cause), Event::Moved(State::Fail)];
        let record = self.record();
        if record.replay.is_none() && record.replay_request.is_none() {
            events.push(Event::ReplayRequested {
                replay_id: new_id(),
            });
        }
        events
    }

    /// Tier 3. A failed run opens a replay request; a failed replay opens nothing.
    pub(super) async fn escalate(&self) -> Result<Vec<Event>> {
        let (request, cause) = {
            let record = self.record();
            (record.replay_request.clone(), record.cause.clone())
        };
        if let (Some(id), Some(cause)) = (request, &cause) {
            let replay = Replaying {
                original: self.id.clone(),
                reason: format!("tier 3: {cause}"),
                terms: Terms::default(),
            };
            let opened = self.record().replayed(replay);
            self.runner.create(&id, opened).await?;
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
