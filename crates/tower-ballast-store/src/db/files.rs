//! SQLite's file and its log on the disk. SQLite goes on writing to files that were deleted, and
//! keeps deleted rows in the log.

use std::{
    fs, io,
    path::{Path, PathBuf},
    sync::OnceLock,
    time::Duration,
};

use sqlx::{
    ConnectOptions, Connection, SqliteConnection,
    sqlite::{SqliteConnectOptions, SqliteJournalMode},
};
use tokio::{sync::Mutex, time::Instant};

use super::limits::LOCK_LIMIT;
use crate::error::{Error, ErrorKind, Result};

/// A checkpoint holds up writers while it waits for readers, so it waits in short turns.
const TURN: Duration = Duration::from_millis(100);

pub(super) struct Files {
    /// Open for as long as the store is, so that SQLite itself never removes the log.
    anchor: Mutex<Option<SqliteConnection>>,
    opened: [(PathBuf, Identity); 2],
    lost: OnceLock<Error>,
}

#[cfg(unix)]
type Identity = (u64, u64);
/// Elsewhere a file that SQLite has open cannot be deleted or replaced.
#[cfg(not(unix))]
type Identity = ();

/// Opens no descriptor: closing one would release this process's locks on the file.
fn identity(path: &Path) -> io::Result<Identity> {
    #[cfg(unix)]
    {
        use std::os::unix::fs::MetadataExt;
        path.metadata().map(|file| (file.dev(), file.ino()))
    }
    #[cfg(not(unix))]
    path.metadata().map(drop)
}

/// Creates a missing file and its folders, for their owner alone. SQLite gives the log the same mode.
pub(super) fn create_private(path: &Path) -> io::Result<()> {
    // Closing the file would release the locks of a thread that had opened it meanwhile.
    static ONE_AT_A_TIME: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let _turn = ONE_AT_A_TIME.lock();
    if path.exists() {
        return Ok(());
    }
    let (mut folders, mut file) = (fs::DirBuilder::new(), fs::File::options());
    #[cfg(unix)]
    {
        use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
        folders.mode(0o700);
        file.mode(0o600);
    }
    if let Some(folder) = path.parent() {
        folders.recursive(true).create(folder)?;
    }
    file.create(true).append(true).open(path).map(drop)
}

impl Files {
    pub(super) async fn open(options: SqliteConnectOptions) -> Result<Self> {
        let options = options
            .busy_timeout(TURN)
            .journal_mode(SqliteJournalMode::Wal);
        // Changing the journal mode does not wait for locks, so processes that start together take turns.
        let give_up = Instant::now() + LOCK_LIMIT;
        let anchor = loop {
            match connect(&options).await {
                Err(error) if error.is_busy() && Instant::now() < give_up => {
                    tokio::time::sleep(Duration::from_millis(10)).await;
                }
                connected => break connected?,
            }
        };
        let identify = || {
            let file = options.get_filename().to_owned();
            // The log lies beside the file that a symbolic link leads to.
            let mut log = file.canonicalize()?.into_os_string();
            log.push("-wal");
            let identities = (identity(&file)?, identity(log.as_ref())?);
            io::Result::Ok([(file, identities.0), (log.into(), identities.1)])
        };
        Ok(Self {
            anchor: Mutex::new(Some(anchor)),
            opened: identify().map_err(|error| Error::new(ErrorKind::Unavailable, error))?,
            lost: OnceLock::new(),
        })
    }

    /// Fails for good once a path no longer leads to the file that was opened. Another file there
    /// has not seen the same keys, so only a person can say whether to go on with it.
    pub(super) async fn check(&self) -> Result<()> {
        if let Some(error) = self.lost.get() {
            return Err(error.clone());
        }
        for (path, opened) in &self.opened {
            let unavailable = |why: &dyn std::fmt::Display| {
                let message = format!("the database is unavailable: {}: {why}", path.display());
                Error::new(ErrorKind::Unavailable, message)
            };
            let error = match identity(path) {
                Ok(found) if found == *opened => continue,
                Err(error) if error.kind() != io::ErrorKind::NotFound => {
                    return Err(unavailable(&error));
                }
                _ => unavailable(
                    &"it was deleted, moved or replaced while in use; restore it and restart",
                ),
            };
            if self.lost.set(error.clone()).is_ok() {
                tracing::error!("{error}");
                // This saves what a deleted log held, and keeps the log from being applied to another file.
                let _ = self.empty_log(TURN).await;
            }
            return Err(error);
        }
        Ok(())
    }

    /// Moves the log into the file, where deleted rows are zeroed, and cuts it to nothing.
    pub(super) async fn empty_log(&self, patience: Duration) -> Result<()> {
        let give_up = Instant::now() + patience;
        loop {
            let blocked: i64 = {
                let mut anchor = self.anchor.lock().await;
                let anchor = anchor.as_mut().ok_or(sqlx::Error::PoolClosed)?;
                sqlx::query_scalar("PRAGMA wal_checkpoint(TRUNCATE)")
                    .fetch_one(anchor)
                    .await?
            };
            if blocked == 0 {
                return Ok(());
            } else if Instant::now() >= give_up {
                return Err(Error::new(
                    ErrorKind::Unavailable,
                    "another connection is holding a transaction open",
                ));
            }
            tokio::time::sleep(TURN).await;
        }
    }

    pub(super) async fn close(&self) {
        // SQLite does this by itself only for the last connection of any process.
        let emptied = self.empty_log(10 * TURN).await;
        if let Some(anchor) = self.anchor.lock().await.take()
            && let Err(error) = emptied.and(anchor.close().await.map_err(Error::from))
        {
            tracing::warn!(%error, "the store's file is whole only together with its log");
        }
    }
}

async fn connect(options: &SqliteConnectOptions) -> Result<SqliteConnection> {
    let mut connection = options.connect().await?;
    // The first read opens the log.
    sqlx::query("SELECT count(*) FROM sqlite_schema")
        .execute(&mut connection)
        .await?;
    Ok(connection)
}
