//! Notes that only save work. One that is lost, damaged or in another format is as if never made.

use std::{
    collections::{HashMap, HashSet},
    fs,
    io::{self, Write},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    blobs::{Blob, Blobs, Contents, Originals, digest_file, digest_of, to_json},
    error::{At, Result},
    files::private_folder,
};

/// The version is in the folder's name, so releases that share the jobs folder do not meet here.
const FOLDER: &str = "cache/1";
/// The coarsest clock of a file system. A file changed this lately could change again unseen.
const CLOCK_RESOLUTION: Duration = Duration::from_secs(2);

/// What a step made, and in which run.
#[derive(Serialize, Deserialize)]
pub(crate) struct Made {
    pub(crate) run_id: String,
    #[serde(flatten)]
    pub(crate) outputs: Contents,
}

/// What any change to a file would change.
#[derive(PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Stamp {
    size: u64,
    inode: u64,
    modified: (i64, i64),
    changed: (i64, i64),
}

type Hashed = HashMap<PathBuf, (Stamp, Blob)>;

#[derive(Debug, Clone)]
pub(crate) struct Cache {
    folder: PathBuf,
    blobs: Blobs,
    read_only: bool,
}

impl Cache {
    pub(crate) fn new(jobs_folder: &Path, blobs: &Blobs) -> Self {
        Self {
            folder: jobs_folder.join(FOLDER),
            blobs: blobs.clone(),
            read_only: false,
        }
    }

    /// The same cache, for one who leaves no notes.
    pub(crate) fn read_only(&self) -> Self {
        Self {
            read_only: true,
            ..self.clone()
        }
    }

    /// What a step with this key made before, if it is all still sound.
    pub(crate) fn made(&self, key: &str) -> Option<Made> {
        let is_sound = |blob| self.blobs.is_sealed(blob) || self.blobs.verify(blob).is_ok();
        let made: Made = read(&self.folder.join("steps").join(key))?;
        made.outputs.files.values().all(is_sound).then_some(())?;
        Some(made)
    }

    pub(crate) fn note_made(&self, key: &str, made: &Made) {
        self.write(&self.folder.join("steps").join(key), made);
    }

    /// Removes every note that offers outputs with one of these digests, whichever run made them.
    pub(crate) fn forget(&self, digests: &HashSet<String>) -> Result<()> {
        let offers = |note: &PathBuf| {
            read::<Made>(note).is_some_and(|made| digests.contains(&made.outputs.digest()))
        };
        for note in self.notes("steps").filter(offers) {
            match fs::remove_file(&note) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                removed => removed.at(&note)?,
            }
        }
        Ok(())
    }

    fn notes(&self, kind: &str) -> impl Iterator<Item = PathBuf> {
        let entries = fs::read_dir(self.folder.join(kind)).into_iter().flatten();
        entries.flatten().map(|entry| entry.path())
    }

    /// Snapshots the files found at `top`, without reading those that stand as they were last time.
    pub(crate) fn put_files(&self, top: &Path, paths: &[PathBuf]) -> Result<Vec<Blob>> {
        let is_kept = |blob: &Blob| self.blobs.is_sealed(blob);
        let put = |paths: &[PathBuf]| self.blobs.put_files(paths, Originals::Stay);
        self.unless_known("files", top, paths, is_kept, put)
    }

    /// The same blobs, without making snapshots.
    pub(crate) fn digest_files(&self, top: &Path, paths: &[PathBuf]) -> Result<Vec<Blob>> {
        self.unless_known("files", top, paths, |_| true, digest_each)
    }

    /// The SHA-256 of a program.
    pub(crate) fn digest_program(&self, path: &Path) -> Result<String> {
        let blobs = self.unless_known("programs", path, &[path.into()], |_| true, digest_each)?;
        Ok(blobs.into_iter().map(|blob| blob.sha256).collect())
    }

    /// Gives each file's blob, and asks `hash` only for those of which the note knows none that `serves`.
    fn unless_known(
        &self,
        kind: &str,
        top: &Path,
        paths: &[PathBuf],
        serves: impl Fn(&Blob) -> bool,
        hash: impl FnOnce(&[PathBuf]) -> Result<Vec<Blob>>,
    ) -> Result<Vec<Blob>> {
        let note = self.folder.join(kind).join(digest_of(&top));
        let before: Hashed = read(&note).unwrap_or_default();
        let settled = (SystemTime::now() - CLOCK_RESOLUTION).duration_since(SystemTime::UNIX_EPOCH);
        let settled = settled.map_or(0, |time| time.as_secs().cast_signed());
        // Taken before any file is read, so a write during the read shows next time.
        let stamps = paths.iter().map(|path| Stamp::of(path));
        let stamps = stamps.collect::<Result<Vec<_>>>()?;
        let known = paths.iter().zip(&stamps).map(|(path, stamp)| {
            let (then, blob) = before.get(path)?;
            (then == stamp && blob.modified.is_some() && serves(blob)).then(|| blob.clone())
        });
        let known: Vec<_> = known.collect();
        let unknown = paths.iter().zip(&known).filter(|(_, blob)| blob.is_none());
        let unknown: Vec<_> = unknown.map(|(path, _)| path.clone()).collect();
        let mut new = hash(&unknown)?.into_iter();
        let blobs: Vec<_> = known
            .into_iter()
            .filter_map(|blob| blob.or_else(|| new.next()))
            .collect();
        if !unknown.is_empty() {
            let now = paths
                .iter()
                .cloned()
                .zip(stamps.into_iter().zip(blobs.clone()));
            let now: Hashed = now
                .filter(|(_, (stamp, _))| stamp.changed.0 < settled)
                .collect();
            if !now.is_empty() {
                self.write(&note, &now);
            }
        }
        Ok(blobs)
    }

    fn write(&self, path: &Path, note: &impl Serialize) {
        let write = || {
            // The name of a step's note is a digest that covers the job's secrets.
            let folder = path.parent().unwrap_or(path);
            private_folder(folder)?;
            let mut file = tempfile::NamedTempFile::new_in(folder).at(folder)?;
            file.write_all(to_json(note).as_bytes()).at(path)?;
            file.persist(path).map_err(|error| error.error).at(path)
        };
        if !self.read_only
            && let Err(error) = write()
        {
            tracing::warn!(%error, "cannot write to the cache");
        }
    }

    /// The notes that can save nothing more, once only the snapshots that `stays` are left.
    pub(crate) fn useless(&self, stays: impl Fn(&Blob) -> bool) -> Vec<PathBuf> {
        let steps = self.notes("steps").filter(|note| {
            !read::<Made>(note).is_some_and(|made| made.outputs.files.values().all(&stays))
        });
        let files = self.notes("files").filter(|note| {
            !read::<Hashed>(note).is_some_and(|files| files.values().any(|(_, blob)| stays(blob)))
        });
        steps.chain(files).collect()
    }
}

impl Stamp {
    pub(crate) fn of(path: &Path) -> Result<Self> {
        let found = fs::metadata(path).at(path)?;
        Ok(Self {
            size: found.len(),
            inode: found.ino(),
            modified: (found.mtime(), found.mtime_nsec()),
            changed: (found.ctime(), found.ctime_nsec()),
        })
    }
}

fn read<T: DeserializeOwned>(path: &Path) -> Option<T> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}

fn digest_each(paths: &[PathBuf]) -> Result<Vec<Blob>> {
    let digest = |path: &PathBuf| Ok(digest_file(path)?.like(&fs::metadata(path).at(path)?));
    paths.iter().map(digest).collect()
}
