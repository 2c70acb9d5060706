//! What a runner that was stopped leaves behind: attempts that died with it, or live on in a queue.

use super::{Runner, attempt::Fault, session::Session};
use crate::{
    Attempt, Executor, Processes, Report,
    error::{At, Error, Result, chain},
    job::StepEffect,
};

impl Runner {
    /// Ends the attempts that a stopped runner left in a [detached](crate::Executor::detached) executor,
    /// and waits for its local ones to end.
    ///
    /// They spend no tier, and the run can be resumed. An irreversible step becomes unknown.
    pub async fn cancel(&self, run: &str) -> Result<Report> {
        let id = self.load(run).await?.id;
        let session = Session::open(self, &id).await?;
        let work = async {
            session.clear_up().await?;
            let cancellations = session.running().into_iter().map(|name| async {
                let attempt = session.last_attempt(name);
                session.cancel(&attempt).await?;
                session.interrupted(name, "it was cancelled").await
            });
            // Each to its end, since one that is dropped could be in mid-write.
            let results = futures_util::future::join_all(cancellations).await;
            results.into_iter().collect()
        };
        session.finish(Box::pin(work)).await
    }
}

impl Session<'_> {
    pub(super) fn running(&self) -> Vec<&str> {
        let steps = self.plan.job.order.iter().map(String::as_str);
        steps
            .filter(|name| self.record().step(name).running)
            .collect()
    }

    /// Records the attempts that died with their runner, and removes what it had no time to.
    pub(super) async fn clear_up(&self) -> Result<()> {
        for name in self.running() {
            let (detached, executor) = (
                self.record().step(name).detached.clone(),
                &self.runner.executor,
            );
            match detached {
                None => {
                    // Whichever executor this runner has, the last one's processes may be in their grace period.
                    let attempt = self.last_attempt(name);
                    Processes.cancel(&attempt).await.at(&attempt.logs)?;
                    self.interrupted(name, "its runner was stopped").await?;
                }
                Some(theirs) if executor.detached() && executor.name() == theirs => {}
                Some(theirs) => {
                    return Err(Error::refused(format_args!(
                        "step `{name}` may still be running in the executor `{theirs}`; go on with that one (--executor {theirs})"
                    )));
                }
            }
        }
        for name in &self.plan.job.order {
            let (ran, running, finished) = {
                let record = self.record();
                let step = record.step(name);
                (step.attempts > 0, step.running, step.finished.is_some())
            };
            if ran && !running {
                self.tidy(&self.last_attempt(name), !finished).await;
                self.clear_comparisons(name).await?;
            }
        }
        Ok(())
    }

    async fn interrupted(&self, name: &str, why: &str) -> Result<()> {
        let attempt = self.last_attempt(name);
        self.note([Fault::interrupted(why, true).event(name)])
            .await?;
        let irreversible = self.plan.job.steps[name].effect == StepEffect::Irreversible;
        self.tidy(&attempt, irreversible).await;
        Ok(())
    }

    pub(super) async fn cancel(&self, attempt: &Attempt) -> Result<()> {
        let cancelled = self.runner.executor.cancel(attempt).await;
        cancelled.map_err(|error| {
            Error::unavailable(chain(&error))
                .about(format_args!("cannot end step `{}`", attempt.step()))
        })
    }
}
