//! The pools of either database, and what every exchange with them goes through.

use super::limits::{LOCK_LIMIT, STATEMENT_LIMIT};
use super::{location::Location, network, postgres::Postgres, sqlite::Sqlite};
use crate::error::{Error, ErrorKind, Result};

pub(super) enum Backend {
    Sqlite(Box<Sqlite>),
    Postgres(Postgres),
}

impl Backend {
    pub(super) async fn open(location: Location) -> Result<Self> {
        Ok(match location {
            Location::Sqlite(path) => {
                network::check(&path)?;
                Self::Sqlite(Sqlite::open(&path).await?.into())
            }
            Location::Postgres(options) => Self::Postgres(Postgres::open(*options).await?),
        })
    }

    pub(super) async fn close(&self) {
        match self {
            Self::Sqlite(sqlite) => sqlite.close().await,
            Self::Postgres(postgres) => postgres.pool.close().await,
        }
    }

    /// Takes the rows that were deleted off the disk. PostgreSQL has no way to.
    pub(super) async fn erase_deleted(&self) -> Result<()> {
        let Self::Sqlite(sqlite) = self else {
            return Ok(());
        };
        let emptied = sqlite.files.empty_log(LOCK_LIMIT).await;
        emptied.map_err(|error| {
            error.context("the change is made, but what it deleted is still in the log")
        })
    }

    pub(super) async fn check_files(&self) -> Result<()> {
        match self {
            Self::Sqlite(sqlite) => sqlite.files.check().await,
            Self::Postgres(_) => Ok(()),
        }
    }

    /// Bounds one exchange with the database, and notes a fault that calls for new connections.
    pub(super) async fn run<T>(
        &self,
        exchange: impl Future<Output = sqlx::Result<T>>,
    ) -> Result<T> {
        let error = match tokio::time::timeout(STATEMENT_LIMIT, exchange).await {
            Ok(Ok(value)) => return Ok(value),
            Ok(Err(error)) => Error::from(error),
            Err(_) => Error::new(
                ErrorKind::Unavailable,
                format_args!("the database is unavailable: no answer within {STATEMENT_LIMIT:?}"),
            ),
        };
        if let Self::Sqlite(sqlite) = self {
            sqlite.note(&error);
        }
        Err(error)
    }
}
