//! Locks in the runner's folder. The system drops one when its process dies.

use std::{
    fs::{File, TryLockError},
    path::Path,
    time::Duration,
};

use super::Runner;
use crate::{
    blobs::create_parent,
    error::{At, Result},
};

const SNAPSHOTS: &str = "snapshots.lock";
const POLL: Duration = Duration::from_millis(20);

pub(super) struct Lock(pub(super) File);

impl Lock {
    /// `None` if another holds it.
    pub(super) fn try_take(path: &Path) -> Result<Option<Self>> {
        Self::try_with(path, File::try_lock)
    }

    fn try_with(path: &Path, lock: fn(&File) -> Result<(), TryLockError>) -> Result<Option<Self>> {
        create_parent(path)?;
        let mut options = File::options();
        let file = options
            .read(true)
            .append(true)
            .create(true)
            .open(path)
            .at(path)?;
        match lock(&file) {
            Ok(()) => Ok(Some(Self(file))),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error).at(path),
        }
    }

    /// It polls, because a thread that waits for a lock cannot be cancelled.
    async fn wait(path: &Path, lock: fn(&File) -> Result<(), TryLockError>) -> Result<Self> {
        loop {
            match Self::try_with(path, lock)? {
                Some(lock) => return Ok(lock),
                None => tokio::time::sleep(POLL).await,
            }
        }
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // Closing is not enough while a child that another thread is starting shares the file.
        let _ = self.0.unlock();
    }
}

impl Runner {
    /// Keeps `gc` out. Hold it from making or choosing a snapshot until a journal names it.
    pub(super) async fn hold_snapshots(&self) -> Result<Lock> {
        Lock::wait(&self.folder.join(SNAPSHOTS), File::try_lock_shared).await
    }

    /// While this is held, no journal comes to name another snapshot.
    pub(super) async fn own_snapshots(&self) -> Result<Lock> {
        Lock::wait(&self.folder.join(SNAPSHOTS), File::try_lock).await
    }
}
