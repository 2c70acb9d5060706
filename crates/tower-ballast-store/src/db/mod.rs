//! The connection, and the tools with which the other modules use it.
//!
//! To add a kind of record: put `migrations/NAME_1.sql` in [`migrate::COMPONENTS`], write each
//! query once with [`sql`], and run it on [`Database::read`] or [`Database::begin`]. Writes on a
//! call's path go through a [`GroupWriter`], so that concurrent calls share a commit.

mod conn;
mod files;
mod group;
mod limits;
mod location;
mod migrate;
mod postgres;
mod query;
mod sqlite;

use std::{fmt, sync::Arc};

use self::limits::{LOCK_LIMIT, STATEMENT_LIMIT};
use self::{conn::Held, location::Location, postgres::Postgres, sqlite::Sqlite};
pub(crate) use self::{
    conn::{Conn, Driver},
    group::{GroupWriter, Write},
    query::{Row, Value, millis, sql, time},
};
use crate::error::{Error, ErrorKind, Result};

/// A SQLite file or a PostgreSQL database. Clones share their connections.
///
/// Any number of processes may use one database at once. A write has reached the disk when it
/// returns. After an outage the same handle works again, unless its SQLite file was deleted, moved
/// or replaced.
#[derive(Clone)]
pub struct Database(Arc<Shared>);

struct Shared {
    name: String,
    backend: Backend,
}

enum Backend {
    Sqlite(Box<Sqlite>),
    Postgres(Postgres),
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
        let backend = match location {
            Location::Sqlite(path) => {
                Backend::Sqlite(Sqlite::open(&path).await.map_err(failed)?.into())
            }
            Location::Postgres(options) => {
                Backend::Postgres(Postgres::open(*options).await.map_err(failed)?)
            }
        };
        let database = Self(Arc::new(Shared {
            name: name.clone(),
            backend,
        }));
        migrate::run(&database, migrate::COMPONENTS)
            .await
            .map_err(failed)?;
        Ok(database)
    }

    /// Waits for the connections in use, and closes them all. Later calls fail.
    ///
    /// Call it before the program exits: a SQLite file is then whole without its log.
    pub async fn close(&self) {
        match &self.0.backend {
            Backend::Sqlite(sqlite) => sqlite.close().await,
            Backend::Postgres(postgres) => postgres.pool.close().await,
        }
    }

    /// A connection for reading. Each statement sees what was committed before it.
    pub(crate) async fn read(&self) -> Result<Conn> {
        self.check_files().await?;
        let held = match &self.0.backend {
            Backend::Sqlite(sqlite) => Held::Sqlite(self.run(sqlite.readers.acquire()).await?),
            // A statement takes two exchanges, and only a transaction keeps them in one session.
            Backend::Postgres(Postgres {
                pool,
                is_pooled: true,
            }) => Held::PostgresTransaction(self.run(pool.begin_with(postgres::BEGIN_READ)).await?),
            Backend::Postgres(Postgres { pool, .. }) => {
                Held::Postgres(self.run(pool.acquire()).await?)
            }
        };
        Ok(Conn::new(self.clone(), held))
    }

    /// Starts a write transaction, which rolls back unless it is [committed](Conn::commit).
    ///
    /// On SQLite it excludes every other writer. On PostgreSQL it is `READ COMMITTED`: take
    /// [`Conn::lock`] before reading something that you will then change.
    pub(crate) async fn begin(&self) -> Result<Conn> {
        self.begin_with(postgres::BEGIN).await
    }

    /// Like [`begin`](Self::begin), for a transaction that also runs the user's statements.
    pub(crate) async fn begin_for_user(&self) -> Result<Conn> {
        self.begin_with(postgres::BEGIN_FOR_USER).await
    }

    async fn begin_with(&self, on_postgres: &'static str) -> Result<Conn> {
        self.check_files().await?;
        let held = match &self.0.backend {
            Backend::Sqlite(sqlite) => Held::SqliteTransaction(
                self.run(sqlite.writer.begin_with("BEGIN IMMEDIATE"))
                    .await?,
            ),
            Backend::Postgres(Postgres { pool, .. }) => {
                Held::PostgresTransaction(self.run(pool.begin_with(on_postgres)).await?)
            }
        };
        Ok(Conn::new(self.clone(), held))
    }

    /// Takes the rows that were deleted off the disk. PostgreSQL has no way to.
    pub(crate) async fn erase_deleted(&self) -> Result<()> {
        let Backend::Sqlite(sqlite) = &self.0.backend else {
            return Ok(());
        };
        let emptied = sqlite.files.empty_log(LOCK_LIMIT).await;
        emptied.map_err(|error| {
            error.context("the change is made, but what it deleted is still in the log")
        })
    }

    async fn check_files(&self) -> Result<()> {
        match &self.0.backend {
            Backend::Sqlite(sqlite) => sqlite.files.check().await,
            Backend::Postgres(_) => Ok(()),
        }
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
        if let Backend::Sqlite(sqlite) = &self.0.backend {
            sqlite.note(&error);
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
