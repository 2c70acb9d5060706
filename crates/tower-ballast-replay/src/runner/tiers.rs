//! The three tiers. What comes next follows from the journal alone, so a crash resets no count.

use std::{
    collections::HashMap,
    sync::{Mutex, PoisonError},
    time::Duration,
};

use tower_ballast::{Context, Failure, Repeat, ServicePolicy};

use super::session::Session;
use crate::{
    error::{Error, Result},
    job::Retry,
    record::{Category, Cause, Record},
    remote::{only_retrying, policy},
};

/// Why a run cannot go on.
pub(super) enum Stop {
    Unknown(Cause),
    Escalate(Cause),
}

pub(super) enum Next {
    TierOne,
    TierTwo,
    Done,
    Held,
    Stop(Stop),
}

/// What to do about a step that is not running.
pub(super) fn next(record: &Record, name: &str) -> Next {
    let step = record.step(name);
    match &step.failure {
        _ if step.finished.is_some() => Next::Done,
        _ if step.held => Next::Held,
        None => Next::TierOne,
        Some((cause, _)) if record.is_unknown(name) => {
            let message = format_args!(
                "{}; it is irreversible and may have happened",
                cause.message
            );
            Next::Stop(Stop::Unknown(Cause::new(
                cause.category,
                Some(name),
                message,
            )))
        }
        Some((cause, _)) if cause.category == Category::Interrupted => match step.tier {
            1 => Next::TierOne,
            _ => Next::TierTwo,
        },
        Some((cause, _))
            if step.tier == 1
                && cause.category.tier() == 1
                && step.failures < record.plan.job.steps[name].retry.max_attempts =>
        {
            Next::TierOne
        }
        Some((cause, _)) if step.tier == 1 && cause.category.tier() < 3 => Next::TierTwo,
        Some((cause, _)) => Next::Stop(Stop::Escalate(cause.clone())),
    }
}

/// A policy for each limit on attempts and pair of delays. Steps share them, so that each is made once.
#[derive(Default)]
pub(super) struct Retriers(Mutex<HashMap<(u32, Duration, Duration), ServicePolicy>>);

impl Retriers {
    fn get(&self, of_step: &Retry, failures: u32) -> Result<ServicePolicy> {
        let max_attempts = of_step.max_attempts.saturating_sub(failures);
        let key = (max_attempts, of_step.base_delay, of_step.max_delay);
        let mut made = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(service) = made.get(&key) {
            return Ok(service.clone());
        }
        let config = only_retrying().retry(|retry| {
            retry
                .max_attempts(max_attempts)
                .base_delay(of_step.base_delay)
                .max_delay(of_step.max_delay)
                // One step's failures must not cost another its retries.
                .budget(|budget| budget.enabled(false))
        });
        // No variable may raise the limit.
        let service = policy("job-step", config, &Default::default())?;
        Ok(made.entry(key).or_insert(service).clone())
    }
}

impl Session<'_> {
    pub(super) async fn climb_tiers(&self, name: &str) -> Result<()> {
        while matches!(next(&self.record(), name), Next::TierOne) {
            Box::pin(self.tier_one(name)).await?;
        }
        if matches!(next(&self.record(), name), Next::TierTwo) {
            Context::current()
                .with_tier(2)
                .scope(Box::pin(self.attempt(name, 2)))
                .await?;
        }
        Ok(())
    }

    /// The retry layer decides whether and when to try again. An attempt times itself, so that its
    /// ending is always recorded.
    async fn tier_one(&self, name: &str) -> Result<()> {
        let failures = self.record().step(name).failures;
        let service = (self.retriers).get(&self.plan.job.steps[name].retry, failures)?;
        let attempt = || async {
            Box::pin(self.attempt(name, 1)).await?;
            let record = self.record();
            Ok::<_, Error>(record.step(name).failure.as_ref().map(|(cause, _)| {
                let again = cause.category.tier() == 1 && !record.is_unknown(name);
                Failure::permanent(cause.category.name()).with_transient(again)
            }))
        };
        let call = service
            .call::<Option<Failure>>()
            .repeat(Repeat::Safe)
            .classifier(|result| result.ok()?.clone());
        call.run(attempt).await.map(drop).map_err(Error::from_stack)
    }
}
