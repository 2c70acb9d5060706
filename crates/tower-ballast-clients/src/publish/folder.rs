//! What a local folder needs for readers that know nothing of the history or the manifests.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use super::{Error, Manifest};

/// Makes the folder, and refuses one whose `current` could not be replaced.
pub(super) fn prepare(folder: &Path) -> Result<PathBuf, Error> {
    fs::create_dir_all(folder).map_err(Error::io(folder))?;
    let link = folder.join("current");
    if fs::symlink_metadata(&link).is_ok_and(|found| !found.is_symlink()) {
        let problem = format!(
            "{} is in the way of the link to the current release",
            link.display()
        );
        return Err(Error::invalid(problem));
    }
    folder.canonicalize().map_err(Error::io(folder))
}

/// The right to write one release's files, so that any unfinished one is a dead writer's.
pub(super) struct StagingLock {
    release: PathBuf,
    _lock: File,
}

impl StagingLock {
    pub(super) async fn acquire(folder: &Path, release: &str) -> Result<Self, Error> {
        let manifest = folder.join(format!("manifests/{release}.json"));
        let release = folder.join("releases").join(release);
        blocking(manifest, |manifest| {
            // NFS locks only a file that is open for writing.
            let lock = File::options().write(true).open(manifest)?;
            lock.lock()?;
            Ok(Self {
                release,
                _lock: lock,
            })
        })
        .await
    }

    /// object_store writes `NAME#1` and renames it, so a crash leaves part of a file in the release.
    pub(super) async fn remove_unfinished(self, manifest: &Manifest) -> Result<(), Error> {
        let files = manifest.files().map(|(name, _)| self.release.join(name));
        let files: BTreeSet<PathBuf> = files.collect();
        blocking(self.release.clone(), move |_| {
            let _held = self;
            let parents: BTreeSet<&Path> = files.iter().filter_map(|file| file.parent()).collect();
            for parent in parents {
                for entry in fs::read_dir(parent)? {
                    let entry = entry?;
                    let path = entry.path();
                    if is_unfinished(&entry.file_name().to_string_lossy())
                        && !files.contains(&path)
                        && path.is_file()
                    {
                        fs::remove_file(path)?;
                    }
                }
            }
            Ok(())
        })
        .await
    }
}

fn is_unfinished(name: &str) -> bool {
    name.rsplit_once('#')
        .is_some_and(|(_, number)| number.parse::<u32>().is_ok())
}

/// The right to move the link. It is held from reading the history until the link matches it, so a
/// slow writer cannot put an older release back.
pub(super) struct LinkLock {
    folder: PathBuf,
    _lock: File,
}

impl LinkLock {
    pub(super) async fn acquire(folder: &Path) -> Result<Self, Error> {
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

    pub(super) async fn point_at(self, release: PathBuf) -> Result<(), Error> {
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
) -> Result<T, Error> {
    let failed = Error::io(folder.clone());
    let done = tokio::task::spawn_blocking(move || work(folder)).await;
    done.unwrap_or_else(|error| Err(io::Error::other(error)))
        .map_err(failed)
}
