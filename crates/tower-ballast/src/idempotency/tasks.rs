//! What outlasts single calls: the running tasks, the reconcile hook, sweeping, and the backends
//! that guard results.

use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::time::Instant;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::{Claim, Ending, Record, Store};
use crate::governance::KeptBackends;
use crate::outcome::BoxError;
use crate::support::lock;

/// Work goes on when its caller hangs up, so callers alone do not bound it.
const MAX_RUNNING: usize = 100_000;
const SWEEP_GAP: Duration = Duration::from_secs(60);

type Reconcile = dyn Fn(Record) -> BoxFuture<'static, Result<Ending, BoxError>> + Send + Sync;

#[derive(Clone, Default)]
pub(crate) struct KeyedTasks {
    running: TaskTracker,
    swept: Arc<Mutex<Option<Instant>>>,
    reconcile: Option<Arc<Reconcile>>,
    pub(super) kept_backends: KeptBackends,
}

impl KeyedTasks {
    pub(crate) fn set_reconcile<F>(&mut self, hook: impl Fn(Record) -> F + Send + Sync + 'static)
    where
        F: Future<Output = Result<Ending, BoxError>> + Send + 'static,
    {
        self.reconcile = Some(Arc::new(move |record| Box::pin(hook(record))));
    }

    /// What the hook says became of unknown work.
    pub(super) async fn reconcile(&self, record: &Record) -> Ending {
        let Some(hook) = &self.reconcile else {
            return Ending::Unknown;
        };
        hook(record.clone()).await.unwrap_or_else(|error| {
            tracing::warn!(
                service = record.key.service(),
                error,
                "the reconcile hook failed"
            );
            Ending::Unknown
        })
    }

    /// Leave to start a task, which [`shutdown`](Self::shutdown) then waits for.
    pub(super) fn admit(&self) -> Result<TaskTrackerToken, (&'static str, &'static str)> {
        // Taken before the check, so that a shutdown either sees this task or is seen by it.
        let token = self.running.token();
        // Work that is being drained may still need keyed calls of its own.
        if self.is_shutting_down() && Claim::current().is_none() {
            Err(("ShuttingDown", "this process is shutting down"))
        } else if self.running.len() > MAX_RUNNING {
            Err(("TooManyKeys", "too many keyed calls are running"))
        } else {
            Ok(token)
        }
    }

    pub(super) fn is_shutting_down(&self) -> bool {
        self.running.is_closed()
    }

    pub(crate) async fn shutdown(&self) {
        self.running.close();
        self.running.wait().await;
    }

    /// Only claims add records, so sweeping along with them bounds the store without a timer.
    pub(super) fn sweep_if_due(&self, store: &Arc<dyn Store>, ttl: Duration) {
        let (mut swept, now) = (lock(&self.swept), Instant::now());
        if swept.is_some_and(|swept| now - swept < SWEEP_GAP.min(ttl)) {
            return;
        }
        *swept = Some(now);
        let store = store.clone();
        tokio::spawn(async move {
            if let Err(error) = store.sweep().await {
                tracing::warn!(error, "expired keys could not be swept");
            }
        });
    }
}

impl fmt::Debug for KeyedTasks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KeyedTasks")
            .field("running", &self.running.len())
            .finish_non_exhaustive()
    }
}
