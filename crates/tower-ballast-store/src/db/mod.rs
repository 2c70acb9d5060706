//! The connection, and the tools with which the other modules use it.
//!
//! To add a kind of record: put `migrations/NAME_1.sql` in [`migrate::COMPONENTS`], write each
//! query once with [`sql`], and run it on [`Database::read`] or [`Database::begin`]. Writes on a
//! call's path go through a [`GroupWriter`], so that concurrent calls share a commit.

mod conn;
mod group;
mod location;
mod migrate;
mod open;
mod query;

use std::{fmt, sync::Arc, time::Duration};

use sqlx::{PgPool, SqlitePool};

use self::{conn::Held, location::Location, open::Faults};
pub(crate) use self::{
    conn::{Conn, Driver},
    group::{GroupWriter, Write},
    query::{Row, Value, millis, sql, time},
};
use crate::error::{Error, ErrorKind, Result};

/// The longest wait for a connection.
const CONNECT_LIMIT: Duration = Duration::from_secs(5);
/// The longest wait for SQLite's write lock.
const LOCK_LIMIT: Duration = Duration::from_secs(10);
/// The longest wait for one statement.
const STATEMENT_LIMIT: Duration = Duration::from_secs(30);

/// A SQLite file or a PostgreSQL database. Clones share their connections.
///
/// Any number of processes may use one database at once. A write has reached the disk when it
/// returns. After an outage the same handle works again.
#[derive(Clone)]
pub struct Database(Arc<Shared>);

struct Shared {
    name: String,
    pools: Pools,
    faults: Faults,
}

enum Pools {
    /// SQLite takes one writer at a time. A pool of one queues this process's writers fairly,
    /// where the file lock would have them sleep and poll.
    Sqlite {
        writer: SqlitePool,
        readers: SqlitePool,
    },
    Postgres(PgPool),
}

impl Database {
    /// Opens a SQLite path or a `postgres://` URL, and creates or upgrades the tables.
    ///
    /// A missing SQLite file is created, with its folder.
    ///
    /// # Errors
    ///
    /// The database cannot be reached, or a newer release wrote it.
    pub async fn open(location: &str) -> Result<Self> {
        Self::open_at(Location::parse(location)?).await
    }

    /// Like [`open`](Self::open), but a missing SQLite file is an error, so that a mistyped path
    /// does not pass for an empty store.
    pub async fn open_existing(location: &str) -> Result<Self> {
        match Location::parse(location)? {
            Location::Sqlite(path) if !path.exists() => Err(Error::new(
                ErrorKind::Location,
                format_args!("there is no store at {}", path.display()),
            )),
            location => Self::open_at(location).await,
        }
    }

    async fn open_at(location: Location) -> Result<Self> {
        let name = location.to_string();
        let failed = |error: Error| error.context(format_args!("cannot open the store at {name}"));
        let faults = Faults::default();
        let pools = open::pools(location, &faults).await.map_err(failed)?;
        let database = Self(Arc::new(Shared {
            name: name.clone(),
            pools,
            faults,
        }));
        migrate::run(&database, migrate::COMPONENTS)
            .await
            .map_err(failed)?;
        Ok(database)
    }

    /// Waits for the connections in use, and closes them all. Later calls fail.
    pub async fn close(&self) {
        match &self.0.pools {
            Pools::Sqlite { writer, readers } => {
                readers.close().await;
                writer.close().await;
            }
            Pools::Postgres(pool) => pool.close().await,
        }
    }

    /// A connection for reading, outside any transaction.
    pub(crate) async fn read(&self) -> Result<Conn> {
        let held = match &self.0.pools {
            Pools::Sqlite { readers, .. } => Held::Sqlite(self.run(readers.acquire()).await?),
            Pools::Postgres(pool) => Held::Postgres(self.run(pool.acquire()).await?),
        };
        Ok(Conn::new(self.clone(), held))
    }

    /// Starts a write transaction, which rolls back unless it is [committed](Conn::commit).
    ///
    /// On SQLite it excludes every other writer. On PostgreSQL it is `READ COMMITTED`: take
    /// [`Conn::lock`] before reading something that you will then change.
    pub(crate) async fn begin(&self) -> Result<Conn> {
        // The limit frees the locks of a process that froze in mid-transaction.
        const BEGIN: &str = "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = '30s'";
        let held = match &self.0.pools {
            Pools::Sqlite { writer, .. } => {
                Held::SqliteWrite(self.run(writer.begin_with("BEGIN IMMEDIATE")).await?)
            }
            Pools::Postgres(pool) => Held::PostgresWrite(self.run(pool.begin_with(BEGIN)).await?),
        };
        Ok(Conn::new(self.clone(), held))
    }

    /// Bounds one exchange with the database, and notes a fault that calls for new connections.
    async fn run<T>(&self, exchange: impl Future<Output = sqlx::Result<T>>) -> Result<T> {
        let error = match tokio::time::timeout(STATEMENT_LIMIT, exchange).await {
            Ok(Ok(value)) => return Ok(value),
            Ok(Err(error)) => Error::from(error),
            Err(_) => Error::new(
                ErrorKind::Unavailable,
                format_args!("the database is unavailable: no answer within {STATEMENT_LIMIT:?}"),
            ),
        };
        if !error.is_busy() {
            self.0.faults.note();
        }
        Err(error)
    }
}

/// The path, or the URL without its credentials.
impl fmt::Display for Database {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.name)
    }
}

impl fmt::Debug for Database {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Database").field(&self.0.name).finish()
    }
}
