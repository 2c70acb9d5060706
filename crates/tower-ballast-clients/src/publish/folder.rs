//! What a local folder needs for readers that know nothing of the history or the manifests.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use super::disk::{self, Lasting};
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
    current: Option<&Manifest>,
) -> Result<(), Error> {
    let twin = |name: &str| {
        let file = &manifest.files[name];
        let current = current.filter(|it| it.files.get(name) == Some(file))?;
        Some(Place::of(folder, current, name).path)
    };
    let files = release.files.iter().map(|(name, source)| Transfer {
        place: Place::of(folder, manifest, name),
        source: source.clone(),
        twin: twin(name),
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
        let parents = places().flat_map(|place| place.path.ancestors().skip(1));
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
    /// The same content in the current release.
    twin: Option<PathBuf>,
    expected: Checksum,
}

impl Transfer {
    fn write(&self) -> Result<(), Error> {
        let Place { path, unfinished } = &self.place;
        path.parent()
            .map_or(Ok(()), fs::create_dir_all)
            .and_then(|()| remove_if_there(unfinished))
            .map_err(Error::io(path))?;
        match &self.source {
            Source::Bytes(bytes) => fs::write(unfinished, bytes).map_err(Error::io(path)),
            Source::File { path: from, .. } | Source::Hashed { path: from, .. } => {
                let file = File::open(from).map_err(Error::io(from))?;
                if self.source.may_be_shared() && self.share(&file).map_err(Error::io(path))? {
                    return Ok(());
                }
                let found = disk::copy(&file, unfinished, Lasting::Yes).map_err(Error::io(path))?;
                if found != self.expected {
                    return Err(Error::changed_at_source(path.display()));
                }
                if self.source.may_be_shared() {
                    disk::seal(unfinished, &found.sha256);
                }
                Ok(())
            }
        }
    }

    /// Makes the file without reading it, if it can. It is never a link to its source.
    fn share(&self, source: &File) -> io::Result<bool> {
        let (to, Checksum { size, sha256 }) = (&self.place.unfinished, &self.expected);
        if disk::clone(source, &File::create_new(to)?) {
            return Ok(true);
        }
        fs::remove_file(to)?;
        let is_whole = |twin: &&PathBuf| disk::is_sealed(twin, sha256, *size);
        let twin = self.twin.as_ref().filter(is_whole);
        Ok(twin.is_some_and(|twin| fs::hard_link(twin, to).is_ok()))
    }
}

/// Removes a release's own files, and the folders that this leaves empty.
pub(super) async fn remove(folder: &Path, manifest: Manifest) -> Result<(), Error> {
    blocking(folder.to_owned(), move |folder| {
        let _lock = lock_release(&folder, &manifest.release)?;
        let root = folder.join("releases").join(&manifest.release);
        for (name, _) in manifest.files() {
            let Place { path, unfinished } = Place::of(&folder, &manifest, name);
            remove_if_there(&unfinished)?;
            remove_if_there(&path)?;
            let parents = path.ancestors().skip(1);
            for parent in parents.take_while(|parent| parent.starts_with(&root)) {
                // It fails while the folder holds anything.
                let _ = fs::remove_dir(parent);
            }
        }
        Ok(())
    })
    .await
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
