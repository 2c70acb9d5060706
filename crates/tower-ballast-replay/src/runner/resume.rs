//! Taking a stored run further: after an interruption, or at a person's wish after a failure.

use super::{
    Runner,
    session::Session,
    tiers::{Next, Stop, next},
};
use crate::{
    Report,
    error::{Error, Result},
    record::{Event, State},
};

impl Runner {
    /// Takes a run or replay further, without repeating finished steps. One that has ended is only reported.
    pub async fn resume(&self, run: &str) -> Result<Report> {
        let id = self.load(run).await?.id;
        self.take_up(&id).await
    }

    /// Like [`resume`](Self::resume), but first gives a run's failed steps new attempts on the same
    /// frozen inputs, as `ballast run --resume` does. A replay that failed stays so.
    ///
    /// Call it only at a person's wish. In a loop, it would undo the limits on attempts.
    pub async fn retry(&self, run: &str) -> Result<Report> {
        let id = self.load(run).await?.id;
        let session = Session::open(self, &id).await?;
        let work = async {
            session.reopen().await?;
            session.drive().await
        };
        session.finish(Box::pin(work)).await
    }
}

impl Session<'_> {
    async fn reopen(&self) -> Result<()> {
        let mut steps = self.plan.job.order.clone();
        steps.retain(|name| matches!(next(&self.record(), name), Next::Stop(Stop::Escalate(_))));
        let has_failed = match self.state() {
            State::Fail | State::Escalate => true,
            // It stopped for another reason before it came to fail.
            State::Execute => !steps.is_empty(),
            _ => false,
        };
        if !has_failed || self.record().replay.is_some() {
            return Ok(());
        }
        self.check_can_go_on()?;
        let despite = self.runner.overridden().await?;
        let has_more_to_do = {
            let record = self.record();
            record.irreversible_begun().count() < self.plan.job.irreversible().count()
        };
        if has_more_to_do && let Some(why) = self.overtaken().await? {
            return Err(Error::refused(why));
        }
        if self.state() == State::Fail {
            self.note(self.escalate().await?).await?;
        }
        self.audit("resume", "", None).await?;
        for run in &despite {
            self.audit("despite", run, None).await?;
        }
        let mut events = vec![Event::Reopened { steps, despite }];
        if self.state() == State::Escalate {
            events.push(Event::Moved(State::Execute));
        }
        self.note(events).await
    }

    pub(super) fn check_can_go_on(&self) -> Result<()> {
        self.record().require_files()?;
        self.runner.require_project(&self.record())?;
        self.runner.check_ready(&self.plan.job)
    }
}
