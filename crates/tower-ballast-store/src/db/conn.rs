use std::sync::Arc;

use sqlx::{PgConnection, Postgres, Sqlite, SqliteConnection, Transaction, pool::PoolConnection};

use super::{backend::Backend, postgres};
use crate::error::Result;

/// A connection to either database: for reading, or inside a write transaction.
pub(crate) struct Conn {
    backend: Arc<Backend>,
    held: Held,
}

enum Held {
    Sqlite(PoolConnection<Sqlite>),
    SqliteTransaction(Transaction<'static, Sqlite>),
    Postgres(PoolConnection<Postgres>),
    PostgresTransaction(Transaction<'static, Postgres>),
}

/// The driver's own connection.
pub(crate) enum Driver<'a> {
    Sqlite(&'a mut SqliteConnection),
    Postgres(&'a mut PgConnection),
}

impl Conn {
    pub(super) async fn read(backend: &Arc<Backend>) -> Result<Self> {
        backend.check_files().await?;
        let held = match &**backend {
            Backend::Sqlite(sqlite) => Held::Sqlite(backend.run(sqlite.readers.acquire()).await?),
            // A statement takes two exchanges, and only a transaction keeps them in one session.
            Backend::Postgres(server) if server.is_pooled => {
                let begun = server.pool.begin_with(postgres::BEGIN_READ);
                Held::PostgresTransaction(backend.run(begun).await?)
            }
            Backend::Postgres(server) => Held::Postgres(backend.run(server.pool.acquire()).await?),
        };
        let backend = backend.clone();
        Ok(Self { backend, held })
    }

    pub(super) async fn begin(backend: &Arc<Backend>, on_postgres: &'static str) -> Result<Self> {
        backend.check_files().await?;
        let held = match &**backend {
            Backend::Sqlite(sqlite) => {
                let begun = sqlite.writer.begin_with("BEGIN IMMEDIATE");
                Held::SqliteTransaction(backend.run(begun).await?)
            }
            Backend::Postgres(server) => {
                Held::PostgresTransaction(backend.run(server.pool.begin_with(on_postgres)).await?)
            }
        };
        let backend = backend.clone();
        Ok(Self { backend, held })
    }

    pub(crate) fn is_postgres(&self) -> bool {
        matches!(self.held, Held::Postgres(_) | Held::PostgresTransaction(_))
    }

    pub(crate) fn driver(&mut self) -> Driver<'_> {
        self.parts().1
    }

    pub(super) fn parts(&mut self) -> (&Backend, Driver<'_>) {
        let driver = match &mut self.held {
            Held::Sqlite(connection) => Driver::Sqlite(connection),
            Held::SqliteTransaction(transaction) => Driver::Sqlite(transaction),
            Held::Postgres(connection) => Driver::Postgres(connection),
            Held::PostgresTransaction(transaction) => Driver::Postgres(transaction),
        };
        (&self.backend, driver)
    }

    /// Makes the transaction durable. After an error it may or may not have been applied.
    pub(crate) async fn commit(self) -> Result<()> {
        match self.held {
            Held::SqliteTransaction(transaction) => {
                self.backend.run(transaction.commit()).await?;
                // The transaction may have been open for long, and a deleted file takes writes gladly.
                self.backend.check_files().await
            }
            Held::PostgresTransaction(transaction) => self.backend.run(transaction.commit()).await,
            Held::Sqlite(_) | Held::Postgres(_) => Ok(()),
        }
    }
}
