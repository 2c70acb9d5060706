//! Owning one run for a while: the lease, the journal and the energy meter.
//!
//! The lease in the store keeps out runners anywhere, and fences one that stalled. The lock in the
//! run's folder lets a runner on the same machine take over at once from one that died.

use std::{
    fs::File,
    io::Write,
    path::PathBuf,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use futures_util::future::BoxFuture;
use serde_json::Value;
use tokio::time::{Instant, sleep, timeout_at};
use tower_ballast_store::runs::RunLease;

use super::{
    Runner,
    locks::{Lock, lock_run},
};
use crate::{
    Progress, Report,
    blobs::to_json,
    energy::{Factors, Meter},
    error::{At, Error, ErrorKind, Result},
    exec,
    inputs::{Freezer, Plan},
    provenance::lineage,
    record::{Entry, Event, Record, State},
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
    lease: RunLease,
    record: Mutex<Record>,
    /// Held across a write, so that the journal and the record agree on the order.
    writing: tokio::sync::Mutex<()>,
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
            folder,
            job_folder: runner.job_folder(&record),
            mask: record.plan.job.mask(&runner.env),
            lease,
            record: Mutex::new(record),
            writing: tokio::sync::Mutex::new(()),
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

    /// Stores the events together with their lineage, or none of them.
    pub(super) async fn note(&self, events: impl Into<Vec<Event>>) -> Result<()> {
        let entries: Vec<_> = events.into().into_iter().map(Entry::now).collect();
        let _writing = self.writing.lock().await;
        let (mut stored, mut emitted) = (Vec::new(), Vec::new());
        let (first, state, send) = {
            let mut record = self.record();
            let first = record.entries.len();
            for entry in entries {
                if let Event::Moved(next) = entry.event
                    && !record.state.may_move_to(next)
                {
                    return Err(Error::refused(format_args!(
                        "it cannot move from {} to {next}",
                        record.state
                    )));
                }
                stored.push(to_json(&entry));
                // If the write fails, so does the session, and this record is never used again.
                record.apply(entry);
                emitted.extend(lineage::latest(&record).iter().map(Value::to_string));
            }
            (first, record.state.to_string(), record.sends_lineage)
        };
        let messages = emitted
            .iter()
            .filter(|_| send)
            .map(|event| super::delivery::message(&self.id, event))
            .collect();
        // The file comes first, so that a run which the store calls complete has all of its lineage.
        // After a crash in between, the next runner cuts it back.
        let written = self.write_lineage(&emitted)?;
        let runs = &self.runner.runs;
        let appended = runs
            .append(&self.lease, first, &stored, &state, messages)
            .await;
        if !matches!(appended, Ok(true)) {
            let _ = written.map(|(file, length)| file.set_len(length));
            return Err(appended.map_or_else(Error::from, |_| self.lost()));
        }
        if let Some(observer) = &self.runner.observer {
            let record = self.record();
            let news = record.entries[first..]
                .iter()
                .filter(|entry| entry.event.is_news());
            news.for_each(|entry| {
                observer(&Progress {
                    record: &record,
                    event: &entry.event,
                })
            });
        }
        Ok(())
    }

    /// Gives the file and its length before, if there was anything to write.
    fn write_lineage(&self, events: &[String]) -> Result<Option<(File, u64)>> {
        let path = self.folder.join(lineage::FILE);
        let lines: String = events.iter().flat_map(|event| [event, "\n"]).collect();
        if lines.is_empty() {
            return Ok(None);
        }
        let mut file = File::options()
            .create(true)
            .append(true)
            .open(&path)
            .at(&path)?;
        let length = file.metadata().at(&path)?.len();
        file.write_all(lines.as_bytes()).at(&path)?;
        Ok(Some((file, length)))
    }

    fn lost(&self) -> Error {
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
