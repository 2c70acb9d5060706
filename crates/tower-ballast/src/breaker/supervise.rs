//! Restarts a task that fails, no faster than a breaker allows.

use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tracing::Instrument;

use super::{Breaker, Permit};
use crate::context::Context;
use crate::outcome::{BoxError, Failure};
use crate::policy::DaemonSettings;
use crate::protocol::Names;

/// How soon a waiting task notices that an operator has reset its breaker.
const RECHECK: Duration = Duration::from_secs(1);

impl Breaker {
    /// Runs a task until it ends in `Ok`, and starts it again each time that it fails or panics.
    ///
    /// Crashes in a row open the breaker, which then allows one start for each recovery timeout. A
    /// run that lasts for the policy's `stable_after` (60 s) is a success, and each restart waits
    /// for its `restart_delay` (1 s). Each run is spawned, and dropping this future aborts it.
    ///
    /// The task must be safe to start again: no effect rule applies.
    pub async fn supervise<T, E, F>(&self, mut start: impl FnMut() -> F) -> T
    where
        F: Future<Output = Result<T, E>> + Send + 'static,
        T: Send + 'static,
        E: Into<BoxError> + Send + 'static,
    {
        loop {
            let permit = self.permit_to_start().await;
            let chain = self.chain(Names::new());
            let restarts = chain.as_ref().and_then(|chain| chain.settings.daemon);
            let restarts = restarts.unwrap_or_else(DaemonSettings::built_in);

            let mut run = JoinSet::new();
            run.spawn(Context::current().scope(start()).in_current_span());
            let (end, permit) = match timeout(restarts.stable_after, run.join_next()).await {
                Ok(end) => (end, Some(permit)),
                Err(_) => {
                    permit.succeed();
                    (run.join_next().await, self.acquire(Names::new()).ok())
                }
            };
            let error: BoxError = match end.expect("one task was spawned") {
                Ok(Ok(value)) => {
                    permit.into_iter().for_each(Permit::succeed);
                    return value;
                }
                Ok(Err(error)) => error.into(),
                Err(panic) => panic.into(),
            };
            let breaker = chain.as_ref().map(|chain| chain.table.name());
            tracing::warn!(breaker, %error, "a supervised task failed");
            if let Some(permit) = permit {
                permit.fail(&Failure::transient("TaskFailed"));
            }
            sleep(restarts.restart_delay).await;
        }
    }

    async fn permit_to_start(&self) -> Permit {
        loop {
            let wait = match self.acquire(Names::new()) {
                // Stopping the supervisor says nothing about the task.
                Ok(permit) => return permit.ignoring_drop(),
                Err(refusal) => refusal.retry_after().unwrap_or(RECHECK),
            };
            sleep(wait.min(RECHECK)).await;
        }
    }
}
