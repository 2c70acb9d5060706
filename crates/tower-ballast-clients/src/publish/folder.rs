//! What a local folder needs for readers that know nothing of the history or the manifests.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use super::disk::{self, Attributes, Lasting};
use super::release::Source;
use super::{Checksum, Error, Manifest, Release};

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

/// Writes a release's files, checking each as it is copied, and makes them durable together.
pub(super) async fn stage(
    folder: &Path,
    release: &Release,
    manifest: &Manifest,
) -> Result<(), Error> {
    let root = folder.join("releases").join(&release.id);
    let empty_folders = release.empty_folders.iter().map(|name| root.join(name));
    let empty_folders: Vec<_> = empty_folders.collect();
    let files = release.files.iter().map(|(name, source)| Transfer {
        place: Place::of(folder, manifest, name),
        source: source.clone(),
        expected: manifest.files[name].clone(),
    });
    let (files, id): (Vec<_>, _) = (files.collect(), release.id.clone());
    blocking(folder.to_owned(), move |folder| {
        let _lock = lock_release(&folder, &id)?;
        if let Err(error) = disk::in_parallel(&files, Transfer::write) {
            return Ok(Err(error));
        }
        let places = || files.iter().map(|file| &file.place);
        // Before the renames: a slow second attempt must not spoil a live release, even by a crash.
        disk::sync(places().map(|place| place.unfinished.as_path()))?;
        places().try_for_each(|place| fs::rename(&place.unfinished, &place.path))?;
        empty_folders.iter().try_for_each(fs::create_dir_all)?;
        let made = places().map(|place| &place.path).chain(&empty_folders);
        let parents = made.flat_map(|path| path.ancestors().skip(1));
        disk::sync(parents.filter(|parent| parent.starts_with(&folder))).map(Ok)
    })
    .await?
}

/// Where a release's file is, and where it is written first.
struct Place {
    path: PathBuf,
    unfinished: PathBuf,
}

impl Place {
    fn of(folder: &Path, manifest: &Manifest, name: &str) -> Self {
        let root = folder.join("releases").join(&manifest.release);
        let mut unfinished = format!("{name}#1");
        while manifest.files.contains_key(&unfinished) {
            unfinished.push('0');
        }
        Self {
            path: root.join(name),
            unfinished: root.join(unfinished),
        }
    }
}

struct Transfer {
    place: Place,
    source: Source,
    expected: Checksum,
}

impl Transfer {
    fn write(&self) -> Result<(), Error> {
        let Place { path, unfinished } = &self.place;
        path.parent()
            .map_or(Ok(()), fs::create_dir_all)
            .and_then(|()| remove_if_there(unfinished))
            .map_err(Error::io(path))?;
        let (from, attributes) = match &self.source {
            Source::Bytes(bytes) => return fs::write(unfinished, bytes).map_err(Error::io(path)),
            Source::File(path) => (path, None),
            Source::Hashed {
                path, attributes, ..
            } => (path, Some(*attributes)),
        };
        let file = File::open(from).map_err(Error::io(from))?;
        if !self.clone_unread(&file).map_err(Error::io(path))? {
            let found = disk::copy(&file, unfinished, Lasting::Yes).map_err(Error::io(path))?;
            if found != self.expected {
                return Err(Error::changed_at_source(path.display()));
            }
        }
        let own = file.metadata().map_err(Error::io(from))?;
        let attributes = attributes.unwrap_or(Attributes {
            executable: own.permissions().mode() & 0o100 != 0,
            modified: own.modified().ok(),
        });
        attributes.give_to(unfinished).map_err(Error::io(path))
    }

    /// A hard link would do as well on any file system, but a write to it would damage two releases.
    fn clone_unread(&self, source: &File) -> io::Result<bool> {
        let to = &self.place.unfinished;
        if !self.source.may_be_cloned_unread() {
            return Ok(false);
        }
        match disk::clone(source, &File::create_new(to)?) {
            true => Ok(true),
            false => fs::remove_file(to).map(|()| false),
        }
    }
}

/// Removes a release's own files, and then its folders that are empty.
pub(super) async fn remove(folder: &Path, manifest: Manifest) -> Result<(), Error> {
    blocking(folder.to_owned(), move |folder| {
        let _lock = lock_release(&folder, &manifest.release)?;
        for (name, _) in manifest.files() {
            let Place { path, unfinished } = Place::of(&folder, &manifest, name);
            remove_if_there(&unfinished)?;
            remove_if_there(&path)?;
        }
        remove_empty(&folder.join("releases").join(&manifest.release));
        Ok(())
    })
    .await
}

fn remove_empty(folder: &Path) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            remove_empty(&entry.path());
        }
    }
    // It fails while the folder holds anything.
    let _ = fs::remove_dir(folder);
}

/// The right to write one release's files, so that any unfinished one is a dead writer's.
fn lock_release(folder: &Path, release: &str) -> io::Result<File> {
    // NFS locks only a file that is open for writing.
    let manifest = folder.join(format!("manifests/{release}.json"));
    let lock = File::options().write(true).open(manifest)?;
    lock.lock().map(|()| lock)
}

fn remove_if_there(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result,
    }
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
