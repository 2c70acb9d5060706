//! The ledger and consent records. Each test runs on a SQLite file and on real PostgreSQL.

mod consent;
mod ledger;
mod outage;

use ballast_tests::Postgres;
use sqlx::{AssertSqlSafe, Connection, SqliteConnection};
use tempfile::TempDir;
use tower_ballast_store::Database;

enum Place {
    Sqlite(TempDir),
    Postgres(Box<Postgres>),
}

impl Place {
    fn location(&self) -> String {
        match self {
            Place::Sqlite(folder) => folder.path().join("state.db").display().to_string(),
            Place::Postgres(server) => server.url(),
        }
    }

    /// Each handle has its own connections, as another process would.
    async fn open(&self) -> Database {
        Database::open(&self.location()).await.unwrap()
    }

    /// Runs SQL behind the store's back.
    async fn sql(&self, sql: &str) {
        match self {
            Place::Sqlite(_) => {
                let mut connection = SqliteConnection::connect(&self.location()).await.unwrap();
                sqlx::raw_sql(AssertSqlSafe(sql))
                    .execute(&mut connection)
                    .await
                    .unwrap();
            }
            Place::Postgres(server) => drop(server.sql(sql)),
        }
    }
}

/// Makes two tests of each `async fn(Place)`.
macro_rules! on_both {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            use crate::Place;

            #[tokio::test(flavor = "multi_thread")]
            async fn sqlite() {
                super::$test(Place::Sqlite(tempfile::tempdir().unwrap())).await;
            }

            #[tokio::test(flavor = "multi_thread")]
            #[ignore = "needs PostgreSQL"]
            async fn postgres() {
                super::$test(Place::Postgres(ballast_tests::Postgres::start().into())).await;
            }
        }
    )+};
}
use on_both;
