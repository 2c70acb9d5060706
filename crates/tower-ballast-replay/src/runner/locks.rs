//! Locks in the runner's folder. The system drops one when its process dies.

use std::{
    fs::{File, TryLockError},
    io::{Read, Write},
    path::Path,
    time::Duration,
};

use super::Runner;
use crate::{
    blobs::create_parent,
    error::{At, Error, ErrorKind, Result},
};

const SNAPSHOTS: &str = "snapshots.lock";
const IRREVERSIBLE: &str = "irreversible.lock";
/// In a run's folder. It holds the name by which the store knows that folder.
const RUN: &str = "lock";
const POLL: Duration = Duration::from_millis(20);

pub(super) struct Lock(File);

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

/// Locks a run's folder, and gives the name by which the store knows that folder.
pub(super) async fn lock_run(folder: &Path, id: &str) -> Result<(Lock, String)> {
    let path = folder.join(RUN);
    // A listing holds it for an instant, in `was_given_up`.
    let lock = tokio::time::timeout(5 * POLL, Lock::wait(&path, File::try_lock)).await;
    let mut lock = lock.map_err(|_| {
        Error::new(
            ErrorKind::Busy,
            format_args!("another runner owns run {id}"),
        )
    })??;
    let mut holder = String::new();
    if lock.0.read_to_string(&mut holder).at(&path)? == 0 {
        holder = uuid::Uuid::new_v4().to_string();
        lock.0.write_all(holder.as_bytes()).at(&path)?;
    }
    Ok((lock, holder))
}

/// Whether `holder` names this run's folder, and no runner has it locked. It writes nothing.
pub(super) fn was_given_up(folder: &Path, holder: &str) -> bool {
    let path = folder.join(RUN);
    std::fs::read_to_string(&path).is_ok_and(|name| name == holder)
        && File::open(&path).is_ok_and(|file| Lock(file).0.try_lock_shared().is_ok())
}

impl Runner {
    /// Lets runs begin irreversible steps one at a time, so that the later of two sees the earlier.
    pub(super) async fn take_turn(&self) -> Result<Lock> {
        Lock::wait(&self.folder.join(IRREVERSIBLE), File::try_lock).await
    }

    /// Keeps `gc` out. Hold it from making or choosing a snapshot until a journal names it.
    pub(super) async fn hold_snapshots(&self) -> Result<Lock> {
        Lock::wait(&self.folder.join(SNAPSHOTS), File::try_lock_shared).await
    }

    /// While this is held, no journal comes to name another snapshot.
    pub(super) async fn own_snapshots(&self) -> Result<Lock> {
        Lock::wait(&self.folder.join(SNAPSHOTS), File::try_lock).await
    }
}
