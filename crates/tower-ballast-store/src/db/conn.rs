use std::sync::Arc;

#[cfg(feature = "postgres")]
use sqlx::{PgConnection, Postgres};
#[cfg(feature = "sqlite")]
use sqlx::{Sqlite, SqliteConnection};
use sqlx::{Transaction, pool::PoolConnection};

use super::backend::Backend;
#[cfg(feature = "postgres")]
use super::postgres;
use crate::error::Result;

/// A connection to either database: for reading, or inside a write transaction.
pub(crate) struct Conn {
    backend: Arc<Backend>,
    held: Held,
}

enum Held {
    #[cfg(feature = "sqlite")]
    Sqlite(PoolConnection<Sqlite>),
    #[cfg(feature = "sqlite")]
    SqliteTransaction(Transaction<'static, Sqlite>),
    #[cfg(feature = "postgres")]
    Postgres(PoolConnection<Postgres>),
    #[cfg(feature = "postgres")]
    PostgresTransaction(Transaction<'static, Postgres>),
}

/// The driver's own connection.
pub(crate) enum Driver<'a> {
    #[cfg(feature = "sqlite")]
    Sqlite(&'a mut SqliteConnection),
    #[cfg(feature = "postgres")]
    Postgres(&'a mut PgConnection),
}

impl Conn {
    pub(super) async fn read(backend: &Arc<Backend>) -> Result<Self> {
        backend.check_files().await?;
        let held = match &**backend {
            #[cfg(feature = "sqlite")]
            Backend::Sqlite(sqlite) => Held::Sqlite(backend.run(sqlite.readers.acquire()).await?),
            // A statement takes two exchanges, and only a transaction keeps them in one session.
            #[cfg(feature = "postgres")]
            Backend::Postgres(server) if server.is_pooled => {
                let begun = server.pool.begin_with(postgres::BEGIN_READ);
                Held::PostgresTransaction(backend.run(begun).await?)
            }
            #[cfg(feature = "postgres")]
            Backend::Postgres(server) => Held::Postgres(backend.run(server.pool.acquire()).await?),
        };
        let backend = backend.clone();
        Ok(Self { backend, held })
    }

    /// `is_users` says that the transaction also runs the user's statements.
    #[cfg_attr(not(feature = "postgres"), expect(unused_variables))]
    pub(super) async fn begin(backend: &Arc<Backend>, is_users: bool) -> Result<Self> {
        backend.check_files().await?;
        let held = match &**backend {
            #[cfg(feature = "sqlite")]
            Backend::Sqlite(sqlite) => {
                let begun = sqlite.writer.begin_with("BEGIN IMMEDIATE");
                Held::SqliteTransaction(backend.run(begun).await?)
            }
            #[cfg(feature = "postgres")]
            Backend::Postgres(server) => {
                let begin = if is_users {
                    postgres::BEGIN_FOR_USER
                } else {
                    postgres::BEGIN
                };
                Held::PostgresTransaction(backend.run(server.pool.begin_with(begin)).await?)
            }
        };
        let backend = backend.clone();
        Ok(Self { backend, held })
    }

    pub(crate) fn is_postgres(&self) -> bool {
        match self.held {
            #[cfg(feature = "sqlite")]
            Held::Sqlite(_) | Held::SqliteTransaction(_) => false,
            #[cfg(feature = "postgres")]
            Held::Postgres(_) | Held::PostgresTransaction(_) => true,
        }
    }

    pub(crate) fn driver(&mut self) -> Driver<'_> {
        self.parts().1
    }

    pub(super) fn parts(&mut self) -> (&Backend, Driver<'_>) {
        let driver = match &mut self.held {
            #[cfg(feature = "sqlite")]
            Held::Sqlite(connection) => Driver::Sqlite(connection),
            #[cfg(feature = "sqlite")]
            Held::SqliteTransaction(transaction) => Driver::Sqlite(transaction),
            #[cfg(feature = "postgres")]
            Held::Postgres(connection) => Driver::Postgres(connection),
            #[cfg(feature = "postgres")]
            Held::PostgresTransaction(transaction) => Driver::Postgres(transaction),
        };
        (&self.backend, driver)
    }

    /// Makes the transaction durable. After an error it may or may not have been applied.
    pub(crate) async fn commit(self) -> Result<()> {
        match self.held {
            #[cfg(feature = "sqlite")]
            Held::SqliteTransaction(transaction) => {
                self.backend.run(transaction.commit()).await?;
                // The transaction may have been open for long, and a deleted file takes writes gladly.
                self.backend.check_files().await
            }
            #[cfg(feature = "postgres")]
            Held::PostgresTransaction(transaction) => self.backend.run(transaction.commit()).await,
            _ => Ok(()),
        }
    }
}
