use std::{fmt, sync::Arc};

use super::{backend::Backend, conn::Conn, location::Location, migrate};
use crate::error::{Error, Result};

/// A SQLite file or a PostgreSQL database. Clones share their connections.
///
/// Any number of processes may use one database at once. A write has reached the disk when it
/// returns. After an outage the same handle works again, unless its SQLite file was deleted, moved
/// or replaced.
#[derive(Clone)]
pub struct Database {
    name: Arc<str>,
    pub(super) backend: Arc<Backend>,
}

impl Database {
    /// Opens a SQLite path or a `postgres://` URL, and creates or upgrades the tables.
    ///
    /// A missing SQLite file is created, with its folder, and only their owner can read them.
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
            #[cfg(feature = "sqlite")]
            Location::Sqlite(path) if !path.exists() => Err(Error::new(
                crate::ErrorKind::Location,
                format_args!("there is no store at {}", path.display()),
            )),
            location => Self::open_at(location).await,
        }
    }

    async fn open_at(location: Location) -> Result<Self> {
        let name = location.to_string();
        let failed = |error: Error| error.context(format_args!("cannot open the store at {name}"));
        let backend = Arc::new(Backend::open(location).await.map_err(failed)?);
        migrate::run(&backend, migrate::COMPONENTS)
            .await
            .map_err(failed)?;
        let name = name.into();
        Ok(Self { name, backend })
    }

    /// Waits for the connections in use, and closes them all. Later calls fail.
    ///
    /// Call it before the program exits: a SQLite file is then whole without its log.
    pub async fn close(&self) {
        self.backend.close().await;
    }

    /// A connection for reading. Each statement sees what was committed before it.
    pub(crate) async fn read(&self) -> Result<Conn> {
        Conn::read(&self.backend).await
    }

    /// Starts a write transaction, which rolls back unless it is [committed](Conn::commit).
    ///
    /// On SQLite it excludes every other writer. On PostgreSQL it is `READ COMMITTED`: take
    /// [`Conn::lock`] before reading something that you will then change.
    pub(crate) async fn begin(&self) -> Result<Conn> {
        Conn::begin(&self.backend, false).await
    }

    /// Like [`begin`](Self::begin), for a transaction that also runs the user's statements.
    pub(crate) async fn begin_for_user(&self) -> Result<Conn> {
        Conn::begin(&self.backend, true).await
    }

    pub(crate) async fn erase_deleted(&self) -> Result<()> {
        self.backend.erase_deleted().await
    }
}

/// The path, or the URL without its credentials.
impl fmt::Display for Database {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

impl fmt::Debug for Database {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Database").field(&self.name).finish()
    }
}
