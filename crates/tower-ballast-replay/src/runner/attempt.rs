//! One attempt: starting it or waiting for it again, and recording how it ended.

use futures_util::future::BoxFuture;
use tower_ballast::Context;
use tracing::{Instrument, Span};

use super::session::Session;
use crate::{
    Attempt, Exit,
    error::{Error, ErrorKind, Result},
    exec::{TEMPFAIL, follow, limit_logs},
    job::{Action, Step, StepEffect},
    provenance::trace,
    record::{Category, Cause, Event, Finish},
    text::some_of,
};

/// How an attempt failed.
pub(super) struct Fault {
    category: Category,
    message: String,
    may_have_run: bool,
}

impl Fault {
    fn before_start(category: Category, message: impl ToString) -> Self {
        Self {
            may_have_run: false,
            ..Self::after_start(category, message)
        }
    }

    fn after_start(category: Category, message: impl ToString) -> Self {
        Self {
            category,
            message: message.to_string(),
            may_have_run: true,
        }
    }

    pub(super) fn interrupted(why: &str, may_have_run: bool) -> Self {
        Self {
            may_have_run,
            ..Self::after_start(Category::Interrupted, why)
        }
    }

    /// `None` if the step succeeded.
    fn of(exit: Exit, step: &Step) -> Option<Self> {
        Some(match exit {
            Exit::Code(0) => return None,
            Exit::Code(code) => {
                let listed = code == TEMPFAIL || step.retry.exit_codes.contains(&code);
                let category = if listed {
                    Category::Transient
                } else {
                    Category::Deterministic
                };
                Self::after_start(category, format_args!("exited with {code}"))
            }
            Exit::Signal(signal) => {
                Self::after_start(Category::Killed, format_args!("killed by signal {signal}"))
            }
            Exit::Lost(why) => Self::after_start(Category::LostRunner, format_args!("lost: {why}")),
            Exit::NotStarted(why) => {
                Self::before_start(Category::Deterministic, format_args!("cannot start {why}"))
            }
            Exit::Unavailable(why) => {
                Self::before_start(Category::Transient, format_args!("cannot start yet: {why}"))
            }
            Exit::TimedOut => Self::after_start(
                Category::Timeout,
                format_args!("timed out after {:?}", step.timeout),
            ),
        })
    }

    fn cause(&self, step: &str) -> Cause {
        Cause::new(self.category, Some(step), &self.message)
    }

    pub(super) fn event(&self, step: &str) -> Event {
        Event::AttemptFailed {
            step: step.into(),
            cause: self.cause(step),
            may_have_run: self.may_have_run,
        }
    }
}

/// Separates a refusal, which is the attempt's fault, from an outage, which is the runner's.
pub(super) fn refusal<T>(result: Result<T>) -> Result<Result<T, Error>> {
    match result {
        Err(error) if error.kind() != ErrorKind::Refused => Err(error),
        result => Ok(result),
    }
}

impl Session<'_> {
    /// Makes and records one attempt.
    pub(super) async fn attempt(&self, name: &str, tier: u8) -> Result<()> {
        let slot = self.slot().await;
        let number = self.record().step(name).attempts + 1;
        let mut attempt = self.numbered_attempt(name, number);
        let (action, executor) = (&self.plan.job.steps[name].action, &self.runner.executor);
        let detached = matches!(action, Action::Run(_)) && executor.detached();
        let started = Event::AttemptStarted {
            step: name.into(),
            number,
            tier,
            detached: detached.then(|| executor.name().into()),
        };
        let work = async {
            if number > 1 {
                let failure = self.record().step(name).failure.clone();
                let code = failure.map_or("resumed", |(cause, _)| cause.category.name());
                self.audit_attempt("retry", name, number, code).await?;
            }
            if let Some(fault) = self.prepare(&attempt, tier).await? {
                return self.failed(&attempt, Some(started), fault).await;
            }
            if !Box::pin(self.begin(&attempt, started)).await? {
                return Ok(());
            }
            if !detached {
                attempt.set_deadline();
            }
            let exit = match action {
                Action::Run(command) => {
                    self.streamed(&attempt, Box::pin(self.execute_command(command, &attempt)))
                        .await
                }
                Action::Call(name) => {
                    let call = timed(&attempt, self.runner.functions[name].call(&attempt));
                    let call = Context::current()
                        .with_timeout(attempt.timeout())
                        .scope(call);
                    self.streamed(&attempt, Box::pin(call)).await
                }
            };
            // The next step need not wait for this one's syncs, unless a crash would repeat an effect.
            if exit == Exit::Code(0) && !self.plan.job.steps[name].effect.changes_the_world() {
                drop(slot);
            }
            self.conclude(&attempt, exit).await
        };
        work.instrument(trace::attempt_span(name, number, tier))
            .await
    }

    /// Stores the attempt's start: from here on, a crash means that the step may have run.
    /// Gives whether it may run.
    async fn begin(&self, attempt: &Attempt, started: Event) -> Result<bool> {
        if self.plan.job.steps[attempt.step()].effect != StepEffect::Irreversible {
            return self.note([started]).await.map(|()| true);
        }
        let _turn = self.runner.take_turn().await?;
        // Before the look at other runs, so that of two which share only the store, one sees the other.
        self.note([started]).await?;
        let fault = match self.overtaken().await {
            Ok(None) => return Ok(true),
            Ok(Some(why)) => Fault::before_start(Category::Refused, why),
            Err(error) => Fault::before_start(Category::Transient, error),
        };
        self.failed(attempt, None, fault).await.map(|()| false)
    }

    pub(super) fn last_attempt(&self, name: &str) -> Attempt {
        let number = self.record().step(name).attempts;
        self.numbered_attempt(name, number)
    }

    /// Waits for the attempt that an earlier runner left in a detached executor.
    pub(super) async fn reattach(&self, name: &str) -> Result<()> {
        let _slot = self.slot().await;
        let attempt = self.last_attempt(name);
        let span = {
            let record = self.record();
            trace::attempt_span(name, record.step(name).attempts, record.step(name).tier)
        };
        let work = async {
            match self
                .streamed(&attempt, self.runner.executor.reattach(&attempt))
                .await
            {
                Exit::Unavailable(_) => {
                    let fault =
                        Fault::interrupted("its runner was stopped before it started", false);
                    self.failed(&attempt, None, fault).await
                }
                exit => self.conclude(&attempt, exit).await,
            }
        };
        work.instrument(span).await
    }

    pub(super) async fn execute_command(&self, command: &[String], attempt: &Attempt) -> Exit {
        let work = self.runner.executor.execute(command, attempt);
        // Time in a queue is not the step's.
        if self.runner.executor.detached() {
            return work.await;
        }
        match timed(attempt, work).await {
            Exit::TimedOut => match self.cancel(attempt).await {
                Ok(()) => Exit::TimedOut,
                Err(error) => Exit::Lost(error.to_string()),
            },
            exit => exit,
        }
    }

    async fn streamed(&self, attempt: &Attempt, work: BoxFuture<'_, Exit>) -> Exit {
        let work = limit_logs(attempt, work);
        match &self.runner.listener {
            Some(listener) => follow(attempt, &self.mask, &**listener, work).await,
            None => work.await,
        }
    }

    async fn conclude(&self, attempt: &Attempt, exit: Exit) -> Result<()> {
        let name = attempt.step();
        if matches!(exit, Exit::Lost(_)) && self.record().step(name).detached.is_some() {
            self.cancel(attempt).await?;
        }
        if let Some(fault) = Fault::of(exit, &self.plan.job.steps[name]) {
            return self.failed(attempt, None, fault).await;
        }
        let held = self.runner.hold_snapshots().await?;
        let (outputs, unlisted) = match refusal(self.collect(attempt).await)? {
            Ok(collected) => collected,
            Err(error) => {
                let fault = Fault::after_start(Category::Deterministic, error);
                return self.failed(attempt, None, fault).await;
            }
        };
        let unlisted = (!unlisted.is_empty()).then(|| Event::Unlisted {
            step: name.into(),
            names: self.mask.text(&some_of(&unlisted)),
        });
        let finished = Event::StepFinished {
            step: name.into(),
            outputs,
            how: Finish::Ran,
            made_by: None,
        };
        self.note(Vec::from_iter(unlisted.into_iter().chain([finished])))
            .await?;
        drop(held);
        self.tidy(attempt, false).await;
        Ok(())
    }

    async fn failed(
        &self,
        attempt: &Attempt,
        started: Option<Event>,
        mut fault: Fault,
    ) -> Result<()> {
        // It may quote a file's name, or what an executor said.
        fault.message = self.mask.text(&fault.message);
        trace::fail(&Span::current(), &fault.cause(attempt.step()));
        let events = started.into_iter().chain([fault.event(attempt.step())]);
        self.note(events.collect::<Vec<_>>()).await?;
        if fault.category == Category::Refused {
            let number = self.record().step(attempt.step()).attempts;
            self.audit_attempt("denied", attempt.step(), number, "refused")
                .await?;
        }
        self.tidy(attempt, true).await;
        Ok(())
    }

    async fn prepare(&self, attempt: &Attempt, tier: u8) -> Result<Option<Fault>> {
        if let Err(denied) = refusal(self.runner.check_consent(&self.plan.job).await)? {
            return Ok(Some(Fault::before_start(Category::Refused, denied)));
        }
        if tier == 2 {
            let freezer = self.freezer();
            for (label, frozen) in self.plan.pinned(Some(attempt.step())) {
                if let Err(mismatch) = refusal(freezer.restore(frozen, true).await)? {
                    return Ok(Some(Fault::before_start(
                        Category::CorruptInput,
                        mismatch.about(label),
                    )));
                }
            }
        }
        let given = self.record().given(attempt.step());
        let staged = refusal(self.stage(attempt, given).await)?;
        Ok(staged
            .err()
            .map(|damage| Fault::before_start(Category::CorruptInput, damage)))
    }
}

async fn timed(attempt: &Attempt, work: impl Future<Output = Exit>) -> Exit {
    let ended = tokio::time::timeout(attempt.timeout(), work).await;
    ended.unwrap_or(Exit::TimedOut)
}
