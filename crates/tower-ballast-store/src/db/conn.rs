use sqlx::{
    AssertSqlSafe, Executor, PgConnection, Postgres, Sqlite, SqliteConnection, Transaction,
    pool::PoolConnection,
};

use super::{Database, query::expand, sql};
use crate::error::Result;

/// A connection to either database: for reading, or inside a write transaction.
pub(crate) struct Conn {
    database: Database,
    held: Held,
}

pub(super) enum Held {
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
    pub(super) fn new(database: Database, held: Held) -> Self {
        Self { database, held }
    }

    pub(crate) fn is_postgres(&self) -> bool {
        matches!(self.held, Held::Postgres(_) | Held::PostgresTransaction(_))
    }

    pub(crate) fn parts(&mut self) -> (&Database, Driver<'_>) {
        let driver = match &mut self.held {
            Held::Sqlite(connection) => Driver::Sqlite(connection),
            Held::SqliteTransaction(transaction) => Driver::Sqlite(transaction),
            Held::Postgres(connection) => Driver::Postgres(connection),
            Held::PostgresTransaction(transaction) => Driver::Postgres(transaction),
        };
        (&self.database, driver)
    }

    /// Excludes every other transaction that locks `name`, until this one ends.
    pub(crate) async fn lock(&mut self, name: &str) -> Result<()> {
        // A SQLite write transaction already excludes all others.
        if self.is_postgres() {
            sql("SELECT pg_advisory_xact_lock(hashtextextended('ballast:' || $1, 0))")
                .bind(name)
                .execute(self)
                .await?;
        }
        Ok(())
    }

    /// Runs several statements that take no parameters.
    pub(super) async fn script(&mut self, text: &'static str) -> Result<()> {
        let script = sqlx::raw_sql(AssertSqlSafe(expand(text, self.is_postgres())));
        match self.parts() {
            (database, Driver::Sqlite(connection)) => {
                database.run(connection.execute(script)).await.map(drop)
            }
            (database, Driver::Postgres(connection)) => {
                database.run(connection.execute(script)).await.map(drop)
            }
        }
    }

    /// Makes the transaction durable. After an error it may or may not have been applied.
    pub(crate) async fn commit(self) -> Result<()> {
        match self.held {
            Held::SqliteTransaction(transaction) => {
                self.database.run(transaction.commit()).await?;
                // The transaction may have been open for long, and a deleted file takes writes gladly.
                self.database.check_files().await
            }
            Held::PostgresTransaction(transaction) => self.database.run(transaction.commit()).await,
            Held::Sqlite(_) | Held::Postgres(_) => Ok(()),
        }
    }
}
