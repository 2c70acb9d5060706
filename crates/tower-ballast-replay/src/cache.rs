//! Notes that only save work. One that is lost, damaged or in another format is as if never made.

use std::{
    collections::HashMap,
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    blobs::{Blob, Blobs, Originals, Tree, digest_of, to_json},
    error::{At, Result},
};

/// The version is in the folder's name, so releases that share the jobs folder do not meet here.
const FOLDER: &str = "cache/1";
/// The coarsest clock of a file system. A file changed this lately could change again unseen.
const CLOCK_RESOLUTION: Duration = Duration::from_secs(2);

/// What a step made, and in which run.
#[derive(Serialize, Deserialize)]
pub(crate) struct Made {
    pub(crate) run_id: String,
    pub(crate) outputs: Tree,
}

/// What any change to a file would change.
#[derive(PartialEq, Eq, Serialize, Deserialize)]
struct Stamp {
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
}

impl Cache {
    pub(crate) fn new(jobs_folder: &Path, blobs: &Blobs) -> Self {
        Self {
            folder: jobs_folder.join(FOLDER),
            blobs: blobs.clone(),
        }
    }

    /// What a step with this key made before, if it is all still sound.
    pub(crate) fn made(&self, key: &str) -> Option<Made> {
        let is_sound = |blob| self.blobs.is_sealed(blob) || self.blobs.verify(blob).is_ok();
        let made: Made = read(&self.folder.join("steps").join(key))?;
        made.outputs.values().all(is_sound).then_some(())?;
        Some(made)
    }

    pub(crate) fn note_made(&self, key: &str, made: &Made) {
        write(&self.folder.join("steps").join(key), made);
    }

    /// Removes every note that offers one of these outputs, whichever run made them.
    pub(crate) fn forget(&self, outputs: &[Tree]) -> Result<()> {
        let offers =
            |note: &PathBuf| read::<Made>(note).is_some_and(|made| outputs.contains(&made.outputs));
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
        let note = self.folder.join("files").join(digest_of(&top));
        let before: Hashed = read(&note).unwrap_or_default();
        let settled = (SystemTime::now() - CLOCK_RESOLUTION).duration_since(SystemTime::UNIX_EPOCH);
        let settled = settled.map_or(0, |time| time.as_secs().cast_signed());
        // Taken before any file is read, so a write during the read shows next time.
        let stamps = paths.iter().map(|path| Stamp::of(path));
        let stamps = stamps.collect::<Result<Vec<_>>>()?;
        let known = paths.iter().zip(&stamps).map(|(path, stamp)| {
            let (then, blob) = before.get(path)?;
            (then == stamp && self.blobs.is_sealed(blob)).then(|| blob.clone())
        });
        let known: Vec<_> = known.collect();
        let unknown = paths.iter().zip(&known).filter(|(_, blob)| blob.is_none());
        let unknown: Vec<_> = unknown.map(|(path, _)| path.clone()).collect();
        let mut new = self.blobs.put_files(&unknown, Originals::Stay)?.into_iter();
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
                write(&note, &now);
            }
        }
        Ok(blobs)
    }

    /// The notes that can save nothing more, once only the snapshots that `stays` are left.
    pub(crate) fn useless(&self, stays: impl Fn(&Blob) -> bool) -> Vec<PathBuf> {
        let steps = self.notes("steps").filter(|note| {
            !read::<Made>(note).is_some_and(|made| made.outputs.values().all(&stays))
        });
        let files = self.notes("files").filter(|note| {
            !read::<Hashed>(note).is_some_and(|files| files.values().any(|(_, blob)| stays(blob)))
        });
        steps.chain(files).collect()
    }
}

impl Stamp {
    fn of(path: &Path) -> Result<Self> {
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

fn write(path: &Path, note: &impl Serialize) {
    let write = || {
        let folder = path.parent().unwrap_or(path);
        fs::create_dir_all(folder)?;
        let file = tempfile::NamedTempFile::new_in(folder)?;
        fs::write(&file, to_json(note))?;
        file.persist(path).map(drop).map_err(|error| error.error)
    };
    if let Err(error) = write() {
        tracing::warn!(%error, path = %path.display(), "cannot write to the cache");
    }
}
