//! Connections to a SQLite file.

use std::{
    path::Path,
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use sqlx::{
    ConnectOptions, SqlitePool,
    sqlite::{SqliteConnectOptions, SqlitePoolOptions, SqliteSynchronous},
};

use super::files::{Files, create_private};
use super::limits::{CACHED_STATEMENTS, CONNECT_LIMIT, LOCK_LIMIT};
use crate::error::{Error, ErrorKind, Result};

const READERS: u32 = 4;

pub(super) struct Sqlite {
    /// SQLite takes one writer at a time. A pool of one queues this process's writers fairly,
    /// where the file lock would have them sleep and poll.
    pub(super) writer: SqlitePool,
    pub(super) readers: SqlitePool,
    pub(super) files: Files,
    faults: Faults,
}

impl Sqlite {
    pub(super) async fn open(path: &Path) -> Result<Self> {
        if path.is_dir() {
            return Err(Error::new(
                ErrorKind::Location,
                "it is a folder, not a file",
            ));
        }
        create_private(path).map_err(|error| Error::new(ErrorKind::Location, error))?;
        let options = SqliteConnectOptions::new()
            .filename(path)
            .synchronous(SqliteSynchronous::Full)
            .pragma("fullfsync", "ON")
            .pragma("secure_delete", "ON")
            // Each claim changes a random page of an index, and a longer log copies it back less often.
            .pragma("wal_autocheckpoint", "8000")
            .pragma("journal_size_limit", "67108864")
            .busy_timeout(LOCK_LIMIT)
            .statement_cache_capacity(CACHED_STATEMENTS)
            .disable_statement_logging();
        let (files, faults) = (Files::open(options.clone()).await?, Faults::default());
        Ok(Self {
            writer: pool(options.clone(), 1, faults.clone()),
            readers: pool(options.pragma("query_only", "ON"), READERS, faults.clone()),
            files,
            faults,
        })
    }

    /// Has the connections replaced, unless `error` was only a wait for a lock.
    pub(super) fn note(&self, error: &Error) {
        if !error.is_busy() {
            self.faults.note();
        }
    }

    pub(super) async fn close(&self) {
        self.readers.close().await;
        // The queue is fair, so the writes that are already in it come first.
        drop(self.writer.acquire().await);
        self.writer.close().await;
        self.files.close().await;
    }
}

/// When SQLite last failed. An older connection may have cached pages that have since been repaired.
/// This is real time, as the pool's ages are.
#[derive(Clone, Default)]
struct Faults(Arc<Mutex<Option<Instant>>>);

impl Faults {
    fn note(&self) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = Some(Instant::now());
    }

    fn none_within(&self, age: Duration) -> bool {
        self.0
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .is_none_or(|fault| fault.elapsed() > age)
    }
}

fn pool(options: SqliteConnectOptions, size: u32, faults: Faults) -> SqlitePool {
    SqlitePoolOptions::new()
        .max_connections(size)
        .acquire_timeout(LOCK_LIMIT + CONNECT_LIMIT)
        .test_before_acquire(false)
        .before_acquire(move |_, connection| {
            Box::pin(std::future::ready(Ok(faults.none_within(connection.age))))
        })
        .connect_lazy_with(options)
}
