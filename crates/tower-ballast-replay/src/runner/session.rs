//! Owning one run for a while: the lease and the energy meter.
//!
//! The lease in the store keeps out runners anywhere, and fences one that stalled. The lock in the
//! run's folder lets a runner on the same machine take over at once from one that died.

use std::{
    path::PathBuf,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use futures_util::future::BoxFuture;
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::{Instant, sleep, timeout_at},
};
use tower_ballast_store::runs::RunLease;

use super::{
    Runner,
    journal::Journal,
    locks::{Lock, lock_run},
    tiers::Retriers,
};
use crate::{
    Report,
    energy::{Factors, Meter},
    error::{Error, ErrorKind, Result},
    exec::{self, Leaders},
    inputs::{Freezer, Plan},
    provenance::lineage,
    record::{Event, Record, State},
    secrets::Mask,
};

const LEASE: Duration = Duration::from_secs(60);
const RENEW_EVERY: Duration = Duration::from_secs(10);
/// How long a runner works on without a renewal. Its steps end before another can take over.
const GRACE: Duration = LEASE
    .saturating_sub(exec::GRACE)
    .saturating_sub(Duration::from_secs(5));
const METER_EVERY: Duration = Duration::from_secs(60);

pub(super) struct Session<'r> {
    pub(super) runner: &'r Runner,
    pub(super) id: String,
    pub(super) plan: Arc<Plan>,
    pub(super) folder: PathBuf,
    /// Where the job's folder is now.
    pub(super) job_folder: PathBuf,
    pub(super) mask: Mask,
    pub(super) lease: RunLease,
    pub(super) journal: Journal,
    pub(super) leaders: Arc<Leaders>,
    pub(super) retriers: Retriers,
    record: Mutex<Record>,
    slots: Semaphore,
    _lock: Lock,
}

impl<'r> Session<'r> {
    /// Takes ownership of a stored run.
    pub(super) async fn open(runner: &'r Runner, id: &str) -> Result<Self> {
        let folder = runner.run_folder(id);
        let (lock, holder) = lock_run(&folder, id).await?;
        let lease = runner
            .runs
            .claim(id, &holder, LEASE)
            .await?
            .ok_or_else(|| {
                Error::new(
                    ErrorKind::Busy,
                    format_args!(
                        "a runner elsewhere owns run {id}; if it has died, try again in {LEASE:?}"
                    ),
                )
            })?;
        let record = runner.load(id).await?;
        lineage::repair(&record, &folder.join(lineage::FILE))?;
        Ok(Self {
            runner,
            id: id.into(),
            plan: Arc::clone(&record.plan),
            leaders: Arc::new(Leaders::new(folder.clone())),
            folder,
            job_folder: runner.job_folder(&record),
            mask: record.plan.job.mask(&runner.env),
            lease,
            record: Mutex::new(record),
            journal: Journal::new(),
            retriers: Retriers::default(),
            slots: Semaphore::new(runner.parallel.get().min(Semaphore::MAX_PERMITS)),
            _lock: lock,
        })
    }

    pub(super) fn freezer(&self) -> Freezer<'_> {
        self.runner.freezer(&self.job_folder)
    }

    /// Do not hold it across an `await`.
    pub(super) fn record(&self) -> MutexGuard<'_, Record> {
        self.record.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn state(&self) -> State {
        self.record().state
    }

    /// Waits until fewer steps are running than the runner allows.
    pub(super) async fn slot(&self) -> SemaphorePermit<'_> {
        self.slots.acquire().await.expect("it is never closed")
    }

    pub(super) fn lost(&self) -> Error {
        Error::new(ErrorKind::Busy, "another runner has taken it over")
    }

    /// Does `work` for as long as the lease can be renewed, then gives the run up.
    /// The work is boxed because it would otherwise make callers' futures too large for a stack.
    pub(super) async fn finish(&self, work: BoxFuture<'_, Result<()>>) -> Result<Report> {
        let result = tokio::select! {
            result = work => result,
            error = self.keep_lease() => Err(error),
        };
        if let Err(error) = self.runner.runs.release(&self.lease).await {
            tracing::warn!(%error, run.id = self.id, "the run's lease is left to expire");
        }
        result.map_err(|error| error.about(format_args!("run {}", self.id)))?;
        Box::pin(self.runner.deliver_lineage(&self.id)).await;
        Ok(self.runner.report(&self.record()))
    }

    pub(super) async fn keep_lease(&self) -> Error {
        let mut deadline = Instant::now() + GRACE;
        loop {
            sleep(RENEW_EVERY).await;
            let asked = Instant::now();
            match timeout_at(deadline, self.runner.runs.renew(&self.lease, LEASE)).await {
                Ok(Ok(true)) => deadline = asked + GRACE,
                Ok(Ok(false)) => return self.lost(),
                Ok(Err(_)) if Instant::now() + RENEW_EVERY < deadline => {}
                Ok(Err(error)) => return Error::from(error).about("its lease cannot be renewed"),
                Err(_) => {
                    return Error::unavailable(
                        "its lease cannot be renewed: the store does not answer",
                    );
                }
            }
        }
    }

    /// Does `work`, and records the energy used: at its end, and each minute in case it is killed.
    pub(super) async fn metered<T>(&self, work: BoxFuture<'_, Result<T>>) -> Result<T> {
        let mut meter = Meter::start(Factors::from_env(&self.runner.env)?);
        let (done, mut finished) = tokio::sync::oneshot::channel::<()>();
        let work = async {
            let _done = done;
            work.await
        };
        // Never cancelled in mid-write, which would leave the record ahead of the journal.
        let readings = async {
            while tokio::time::timeout(METER_EVERY, &mut finished)
                .await
                .is_err()
            {
                self.note([Event::Used(meter.read())]).await?;
            }
            self.note([Event::Used(meter.read())]).await
        };
        Ok(tokio::try_join!(biased; work, readings)?.0)
    }
}
