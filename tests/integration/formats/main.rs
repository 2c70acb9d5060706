//! What each release stored, in `tests/fixtures`, must stay readable for good.
//!
//! If one of these fails, the code needs a migration. The fixture is never changed.
#![cfg(unix)]

mod pipelines;
mod records;
mod runs;
mod terms;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use ballast_tests::Postgres;
use sqlx::{AssertSqlSafe, Connection, PgConnection, Row, SqliteConnection};
use tempfile::TempDir;
use tower_ballast_store::Database;

/// A copy of the fixture. Until it is opened it has that release's tables, so SQL on it stays valid.
struct Fixture {
    folder: TempDir,
    server: Option<Postgres>,
}

impl Fixture {
    fn sqlite() -> Self {
        Self::of("0.1.0")
    }

    fn of(release: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        copy(
            &Path::new(env!("CARGO_MANIFEST_DIR"))
                .join("../fixtures")
                .join(release),
            folder.path(),
        );
        Self {
            folder,
            server: None,
        }
    }

    async fn on_postgres(mut self) -> Self {
        self.server = Some(Postgres::start());
        self.sql(&self.read("postgres.sql")).await;
        self
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().canonicalize().unwrap().join(name)
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    fn location(&self) -> String {
        let file = || self.path("state.db").display().to_string();
        self.server.as_ref().map_or_else(file, Postgres::url)
    }

    async fn open(&self) -> Database {
        Database::open_existing(&self.location()).await.unwrap()
    }

    /// Gives the first column of each row, which must be text.
    async fn sql(&self, sql: &str) -> Vec<String> {
        let (sql, location) = (sqlx::raw_sql(AssertSqlSafe(sql)), self.location());
        if self.server.is_some() {
            let mut connection = PgConnection::connect(&location).await.unwrap();
            let rows = sql.fetch_all(&mut connection).await.unwrap();
            rows.iter().filter_map(|row| row.try_get(0).ok()).collect()
        } else {
            let mut connection = SqliteConnection::connect(&location).await.unwrap();
            let rows = sql.fetch_all(&mut connection).await.unwrap();
            connection.close().await.unwrap();
            rows.iter().map(|row| row.get(0)).collect()
        }
    }

    /// Moves every lease and expiry to where it would be if the store had been written `age` ago.
    async fn aged(self, age: Duration) -> Self {
        let written = self
            .sql("SELECT CAST(max(created_at) AS TEXT) FROM ballast_outbox")
            .await;
        let then = SystemTime::UNIX_EPOCH.elapsed().unwrap() - age;
        let shift = then.as_millis() as i64 - written[0].parse::<i64>().unwrap();
        self.sql(&format!(
            "UPDATE ballast_keys SET lease_until = lease_until + {shift}, expires_at = expires_at + {shift};
             UPDATE ballast_consent SET expires_at = expires_at + {shift};
             UPDATE ballast_outbox SET due_at = due_at + {shift};
             UPDATE ballast_runs SET lease_until = 0"
        ))
        .await;
        self
    }
}

fn copy(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for entry in from.read_dir().unwrap().map(Result::unwrap) {
        let (from, to) = (entry.path(), to.join(entry.file_name()));
        match fs::read_link(&from) {
            Ok(target) => std::os::unix::fs::symlink(target, to).unwrap(),
            Err(_) if from.is_dir() => copy(&from, &to),
            Err(_) => fs::write(to, fs::read(from).unwrap()).unwrap(),
        }
    }
}

/// Makes two tests of each `async fn(Fixture)`, which run on the first release's fixture or on those named.
macro_rules! on_both {
    (for $releases:tt: $($test:ident),+ $(,)?) => {$(
        mod $test {
            #[tokio::test]
            async fn sqlite() {
                for release in $releases {
                    super::$test(crate::Fixture::of(release)).await;
                }
            }

            #[tokio::test]
            #[ignore = "needs PostgreSQL"]
            async fn postgres() {
                for release in $releases {
                    super::$test(crate::Fixture::of(release).on_postgres().await).await;
                }
            }
        }
    )+};
    ($($test:ident),+ $(,)?) => {
        crate::on_both!(for ["0.1.0"]: $($test),+);
    };
}
use on_both;
