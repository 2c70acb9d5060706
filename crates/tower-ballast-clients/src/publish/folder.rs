//! The `current` link of a local folder, for readers that know nothing of the history.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use super::PublishError;

/// Makes the folder, and refuses one whose `current` could not be replaced.
pub(super) fn prepare(folder: &Path) -> Result<PathBuf, PublishError> {
    fs::create_dir_all(folder).map_err(PublishError::io(folder))?;
    let link = folder.join("current");
    if fs::symlink_metadata(&link).is_ok_and(|found| !found.is_symlink()) {
        let problem = format!(
            "{} is in the way of the link to the current release",
            link.display()
        );
        return Err(PublishError::Invalid(problem));
    }
    folder.canonicalize().map_err(PublishError::io(folder))
}

/// The right to move the link. It is held from reading the history until the link matches it, so a
/// slow writer cannot put an older release back.
pub(super) struct LinkLock {
    folder: PathBuf,
    _lock: File,
}

impl LinkLock {
    pub(super) async fn acquire(folder: &Path) -> Result<Self, PublishError> {
        blocking(folder.to_owned(), |folder| {
            let lock = File::create(folder.join(".lock"))?;
            lock.lock()?;
            Ok(Self {
                folder,
                _lock: lock,
            })
        })
        .await
    }

    pub(super) async fn point_at(self, release: PathBuf) -> Result<(), PublishError> {
        blocking(self.folder.clone(), move |folder| {
            let _held = self;
            let next = folder.join(".next");
            // A crash may have left one.
            let _ = fs::remove_file(&next);
            std::os::unix::fs::symlink(release, &next)?;
            fs::rename(next, folder.join("current"))?;
            File::open(folder)?.sync_all()
        })
        .await
    }
}

async fn blocking<T: Send + 'static>(
    folder: PathBuf,
    work: impl FnOnce(PathBuf) -> io::Result<T> + Send + 'static,
) -> Result<T, PublishError> {
    let failed = PublishError::io(folder.clone());
    let done = tokio::task::spawn_blocking(move || work(folder)).await;
    done.unwrap_or_else(|error| Err(io::Error::other(error)))
        .map_err(failed)
}
