//! Connection settings, and the first connection.

use std::{
    path::Path,
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use sqlx::{
    ConnectOptions, Connection, SqlitePool,
    postgres::{PgConnectOptions, PgPoolOptions},
    sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous},
};

use super::{CONNECT_LIMIT, LOCK_LIMIT, Pools, location::Location};
use crate::error::{Error, ErrorKind, Result};

const SQLITE_READERS: u32 = 4;
const POSTGRES_CONNECTIONS: u32 = 10;
/// Each batch size is a statement of its own.
const CACHED_STATEMENTS: usize = 256;

/// When SQLite last failed. An older connection may hold a file that has since been replaced.
/// This is real time, as the pool's ages are.
#[derive(Clone, Default)]
pub(super) struct Faults(Arc<Mutex<Option<Instant>>>);

impl Faults {
    pub(super) fn note(&self) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = Some(Instant::now());
    }

    fn none_within(&self, age: Duration) -> bool {
        self.0
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .is_none_or(|fault| fault.elapsed() > age)
    }
}

pub(super) async fn pools(location: Location, faults: &Faults) -> Result<Pools> {
    match location {
        Location::Sqlite(path) => sqlite(&path, faults).await,
        Location::Postgres(options) => postgres(*options).await,
    }
}

async fn sqlite(path: &Path, faults: &Faults) -> Result<Pools> {
    if path.is_dir() {
        return Err(Error::new(
            ErrorKind::Location,
            "it is a folder, not a file",
        ));
    }
    if let Some(folder) = path.parent() {
        std::fs::create_dir_all(folder).map_err(|error| Error::new(ErrorKind::Location, error))?;
    }
    let options = SqliteConnectOptions::new()
        .filename(path)
        .synchronous(SqliteSynchronous::Full)
        .pragma("fullfsync", "ON")
        .pragma("secure_delete", "ON")
        .pragma("journal_size_limit", "67108864")
        .busy_timeout(LOCK_LIMIT)
        .statement_cache_capacity(CACHED_STATEMENTS)
        .disable_statement_logging();
    // Only this first connection may create the file: one that vanishes later is an outage.
    enable_wal(
        options
            .clone()
            .create_if_missing(true)
            .journal_mode(SqliteJournalMode::Wal),
    )
    .await?;
    Ok(Pools::Sqlite {
        writer: sqlite_pool(options.clone(), 1, faults.clone()),
        readers: sqlite_pool(
            options.pragma("query_only", "ON"),
            SQLITE_READERS,
            faults.clone(),
        ),
    })
}

/// Changing the journal mode does not wait for locks, so processes that start together take turns.
async fn enable_wal(options: SqliteConnectOptions) -> Result<()> {
    let give_up = tokio::time::Instant::now() + LOCK_LIMIT;
    loop {
        match options.connect().await.map_err(Error::from) {
            Ok(connection) => return Ok(connection.close().await?),
            Err(error) if error.is_busy() && tokio::time::Instant::now() < give_up => {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
            Err(error) => return Err(error),
        }
    }
}

fn sqlite_pool(options: SqliteConnectOptions, size: u32, faults: Faults) -> SqlitePool {
    SqlitePoolOptions::new()
        .max_connections(size)
        .acquire_timeout(LOCK_LIMIT + CONNECT_LIMIT)
        .test_before_acquire(false)
        .before_acquire(move |_, connection| {
            Box::pin(std::future::ready(Ok(faults.none_within(connection.age))))
        })
        .connect_lazy_with(options)
}

async fn postgres(options: PgConnectOptions) -> Result<Pools> {
    let options = options
        .statement_cache_capacity(CACHED_STATEMENTS)
        .disable_statement_logging();
    // The pool would report a refused connection as a bare timeout.
    let first = tokio::time::timeout(CONNECT_LIMIT, options.connect()).await;
    first
        .map_err(|_| sqlx::Error::PoolTimedOut)??
        .close()
        .await?;
    let pool = PgPoolOptions::new()
        .max_connections(POSTGRES_CONNECTIONS)
        .acquire_timeout(CONNECT_LIMIT);
    Ok(Pools::Postgres(pool.connect_lazy_with(options)))
}
