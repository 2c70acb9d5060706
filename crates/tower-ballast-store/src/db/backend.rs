//! The pools of either database, and what every exchange with them goes through.

use super::limits::STATEMENT_LIMIT;
use super::location::Location;
#[cfg(feature = "postgres")]
use super::postgres::Postgres;
#[cfg(feature = "sqlite")]
use super::{network, sqlite::Sqlite};
use crate::error::{Error, ErrorKind, Result};

pub(super) enum Backend {
    #[cfg(feature = "sqlite")]
    Sqlite(Box<Sqlite>),
    #[cfg(feature = "postgres")]
    Postgres(Postgres),
}

impl Backend {
    pub(super) async fn open(location: Location) -> Result<Self> {
        Ok(match location {
            #[cfg(feature = "sqlite")]
            Location::Sqlite(path) => {
                network::check(&path)?;
                Self::Sqlite(Sqlite::open(&path).await?.into())
            }
            #[cfg(feature = "postgres")]
            Location::Postgres(options) => Self::Postgres(Postgres::open(*options).await?),
        })
    }

    pub(super) async fn close(&self) {
        match self {
            #[cfg(feature = "sqlite")]
            Self::Sqlite(sqlite) => sqlite.close().await,
            #[cfg(feature = "postgres")]
            Self::Postgres(postgres) => postgres.pool.close().await,
        }
    }

    /// Takes the rows that were deleted off the disk. PostgreSQL has no way to.
    pub(super) async fn erase_deleted(&self) -> Result<()> {
        match self {
            #[cfg(feature = "sqlite")]
            Self::Sqlite(sqlite) => (sqlite.files.empty_log(super::limits::LOCK_LIMIT).await)
                .map_err(|error| {
                    error.context("the change is made, but what it deleted is still in the log")
                }),
            #[cfg(feature = "postgres")]
            Self::Postgres(_) => Ok(()),
        }
    }

    pub(super) async fn check_files(&self) -> Result<()> {
        match self {
            #[cfg(feature = "sqlite")]
            Self::Sqlite(sqlite) => sqlite.files.check().await,
            #[cfg(feature = "postgres")]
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
        match self {
            #[cfg(feature = "sqlite")]
            Self::Sqlite(sqlite) => sqlite.note(&error),
            #[cfg(feature = "postgres")]
            Self::Postgres(_) => {}
        }
        Err(error)
    }
}
