//! Content-addressed snapshots. Every read checks the digest, and memory use is a few buffers a core.
//!
//! A snapshot that is whole and durable is [sealed](seal), and so known to be there unread.

mod seal;

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    fs::{self, File},
    io::{self, Read},
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tempfile::{NamedTempFile, TempPath};
use tower_ballast_clients::publish::{
    Checksum,
    disk::{self, Lasting},
};

use crate::{
    error::{At, Error, Result},
    files::{join, private_folder},
};

const BUFFER: usize = 64 << 10;
/// The folder of files that are not snapshots yet.
pub(crate) const INCOMING: &str = "incoming";

/// One file's content, by digest.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Blob {
    pub(crate) sha256: String,
    pub(crate) size: u64,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) executable: bool,
    /// Each copy gets this time, since tools take an index that is older than its data for stale.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) modified: Option<Timestamp>,
}

impl Blob {
    fn new(checksum: &Checksum) -> Self {
        Self {
            sha256: checksum.sha256().into(),
            size: checksum.size(),
            executable: false,
            modified: None,
        }
    }

    /// The same content with the mode and time of a file.
    pub(crate) fn like(self, file: &fs::Metadata) -> Self {
        Self {
            executable: file.permissions().mode() & 0o100 != 0,
            modified: file.modified().ok().and_then(|time| time.try_into().ok()),
            ..self
        }
    }

    /// Without its time, which no digest or comparison covers.
    pub(crate) fn timeless(&self) -> Self {
        Self {
            modified: None,
            ..self.clone()
        }
    }

    pub(crate) fn attributes(&self) -> disk::Attributes {
        disk::Attributes {
            executable: self.executable,
            modified: self.modified.and_then(|time| time.try_into().ok()),
        }
    }
}

/// Files by relative path.
pub(crate) type Tree = BTreeMap<String, Blob>;

pub(crate) fn timeless(tree: &Tree) -> Tree {
    let files = tree.iter();
    files
        .map(|(name, blob)| (name.clone(), blob.timeless()))
        .collect()
}

/// Files, and the empty folders among them.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Contents {
    /// Journals and the cache store only a step's outputs this way.
    #[serde(rename = "outputs")]
    pub(crate) files: Tree,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) empty_folders: Vec<String>,
}

impl Contents {
    /// Adds all of `other`, below the folder `base`.
    pub(crate) fn add(&mut self, base: &str, other: &Self) {
        let files = other.files.iter();
        self.files
            .extend(files.map(|(name, blob)| (join(base, name), blob.clone())));
        let folders = other.empty_folders.iter();
        self.empty_folders
            .extend(folders.map(|name| join(base, name)));
    }

    /// It covers no times.
    pub(crate) fn digest(&self) -> String {
        digest_of(&(timeless(&self.files), &self.empty_folders))
    }
}

/// The SHA-256 of a value's JSON.
pub(crate) fn digest_of(value: &impl Serialize) -> String {
    hex::encode(Sha256::digest(to_json(value)))
}

pub(crate) fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("records have string keys and UTF-8 paths")
}

pub(crate) fn is_sha256(text: &str) -> bool {
    text.len() == 64 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Runs file work off the async threads.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(Error::unavailable)?
}

/// Hands a reader's bytes to `take`, a buffer at a time.
pub(crate) fn each_chunk(
    mut reader: impl Read,
    mut take: impl FnMut(&[u8]) -> io::Result<()>,
) -> io::Result<()> {
    let mut buffer = vec![0; BUFFER];
    loop {
        match reader.read(&mut buffer) {
            Ok(0) => return Ok(()),
            Ok(read) => take(&buffer[..read])?,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
}

pub(crate) fn digest_file(path: &Path) -> Result<Blob> {
    let checksum = File::open(path).and_then(|file| disk::checksum(&file, Lasting::No));
    Ok(Blob::new(&checksum.at(path)?))
}

pub(crate) fn create_parent(path: &Path) -> Result<()> {
    path.parent()
        .map_or(Ok(()), |parent| fs::create_dir_all(parent).at(parent))
}

/// What becomes of the files that snapshots are made from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Originals {
    Stay,
    /// The caller removes them next, so each may itself become the snapshot.
    Go,
}

/// The folder of snapshots.
#[derive(Debug, Clone)]
pub(crate) struct Blobs {
    pub(crate) root: PathBuf,
}

impl Blobs {
    pub(crate) fn new(root: PathBuf) -> Self {
        Self { root }
    }

    pub(crate) fn path(&self, blob: &Blob) -> PathBuf {
        self.root
            .join(blob.sha256.get(..2).unwrap_or_default())
            .join(&blob.sha256)
    }

    fn incoming(&self) -> Result<PathBuf> {
        let folder = self.root.join(INCOMING);
        private_folder(&folder).map(|()| folder)
    }

    /// A file on the same file system, which [`Blobs::adopt`] can move in.
    pub(crate) fn scratch(&self) -> Result<NamedTempFile> {
        let folder = self.incoming()?;
        NamedTempFile::new_in(&folder).at(&folder)
    }

    /// Snapshots the files, and gives their blobs in the same order.
    pub(crate) fn put_files(&self, paths: &[PathBuf], originals: Originals) -> Result<Vec<Blob>> {
        let incoming = self.incoming()?;
        let received = disk::in_parallel(paths, |path| receive(path, &incoming, originals))?;
        let blobs = received.iter().map(|(_, blob)| blob.clone()).collect();
        self.keep(received).map(|()| blobs)
    }

    pub(crate) fn put_bytes(&self, bytes: &[u8]) -> Result<Blob> {
        let scratch = self.scratch()?;
        fs::write(&scratch, bytes).at(scratch.path())?;
        self.adopt(scratch)
    }

    pub(crate) fn adopt(&self, scratch: NamedTempFile) -> Result<Blob> {
        let blob = digest_file(scratch.path())?;
        self.keep(vec![(scratch.into_temp_path(), blob.clone())])?;
        Ok(blob)
    }

    /// Replaces any earlier copy that is not sealed, which also repairs a damaged one.
    fn keep(&self, mut files: Vec<(TempPath, Blob)>) -> Result<()> {
        let mut seen = HashSet::new();
        files.retain(|(_, blob)| seen.insert(blob.sha256.clone()) && !self.is_sealed(blob));
        disk::sync(files.iter().map(|(file, _)| &**file)).at(&self.root)?;
        let mut folders = BTreeSet::new();
        for (file, blob) in files {
            let path = self.path(&blob);
            let folder = path.parent().unwrap_or(&self.root);
            if folders.insert(folder.to_owned()) && !folder.exists() {
                fs::create_dir_all(folder).at(folder)?;
                folders.insert(self.root.clone());
            }
            // An output that became its snapshot may be collected again after a crash.
            let mode = if blob.executable { 0o700 } else { 0o600 };
            fs::set_permissions(&file, fs::Permissions::from_mode(mode)).at(&path)?;
            seal::seal(&file, &blob.sha256);
            file.persist(&path).map_err(|error| error.error).at(&path)?;
        }
        disk::sync(folders.iter().map(PathBuf::as_path)).at(&self.root)
    }

    pub(crate) fn is_sealed(&self, blob: &Blob) -> bool {
        seal::is_sealed(&self.path(blob), &blob.sha256, blob.size)
    }

    /// Reads a snapshot with `read`, which gives the SHA-256 of what it saw. A missing or damaged one is `Refused`.
    fn checked(&self, blob: &Blob, read: impl FnOnce(&File) -> Result<String>) -> Result<()> {
        let path = self.path(blob);
        let damaged =
            |how| Error::refused(format_args!("its snapshot {} is {how}", path.display()));
        let file = match File::open(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                return Err(damaged("missing"));
            }
            other => other.at(&path)?,
        };
        if read(&file)? == blob.sha256 {
            return Ok(());
        }
        // The next good copy must replace this one.
        seal::unseal(&path);
        Err(damaged("corrupt"))
    }

    pub(crate) fn verify(&self, blob: &Blob) -> Result<()> {
        self.checked(blob, |file| {
            Ok(disk::checksum(file, Lasting::No)
                .at(&self.path(blob))?
                .sha256()
                .into())
        })
    }

    pub(crate) async fn verify_tree(&self, tree: &Tree) -> Result<()> {
        let (blobs, files): (_, Vec<_>) = (self.clone(), tree.clone().into_iter().collect());
        let verify = move |(name, blob): &(String, Blob)| {
            blobs.verify(blob).map_err(|error| error.about(name))
        };
        blocking(move || disk::in_parallel(&files, verify).map(drop)).await
    }

    pub(crate) fn read(&self, blob: &Blob) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.checked(blob, |mut file| {
            file.read_to_end(&mut bytes).at(&self.path(blob))?;
            Ok(hex::encode(Sha256::digest(&bytes)))
        })?;
        Ok(bytes)
    }

    /// Writes copies under `folder`, in place of anything there. They are not links, so a step cannot
    /// damage a snapshot.
    pub(crate) fn export(&self, contents: &Contents, folder: &Path) -> Result<()> {
        crate::files::remove_folder(folder)?;
        for empty in contents.empty_folders.iter().map(|name| folder.join(name)) {
            fs::create_dir_all(&empty).at(&empty)?;
        }
        let files: Vec<_> = (contents.files)
            .iter()
            .map(|(name, blob)| (name, blob, folder.join(name)))
            .collect();
        let parents = files.iter().filter_map(|(.., path)| path.parent());
        for parent in parents.collect::<BTreeSet<_>>() {
            fs::create_dir_all(parent).at(parent)?;
        }
        let copy = |(name, blob, path): &(&String, &Blob, PathBuf)| {
            self.checked(blob, |file| {
                Ok(disk::copy(file, path, Lasting::No)
                    .at(path)?
                    .sha256()
                    .into())
            })
            .map_err(|error| error.about(name))?;
            blob.attributes().give_to(path).at(path)
        };
        disk::in_parallel(&files, copy).map(drop)
    }
}

/// Brings one file into `incoming`, and hashes it on the way.
fn receive(path: &Path, incoming: &Path, originals: Originals) -> Result<(TempPath, Blob)> {
    let source = File::open(path).at(path)?;
    let before = source.metadata().at(path)?;
    // A file with another name, or another owner, could still be changed.
    let movable = originals == Originals::Go
        && before.nlink() == 1
        && before.uid() == rustix::process::geteuid().as_raw();
    let bring = |to: &Path| match movable && fs::hard_link(path, to).is_ok() {
        true => disk::checksum(&source, Lasting::Yes),
        false => disk::copy(&source, to, Lasting::Yes),
    };
    let name = uuid::Uuid::new_v4().to_string();
    let scratch = TempPath::try_from_path(incoming.join(name)).at(incoming)?;
    let blob = Blob::new(&bring(&scratch).at(path)?).like(&before);
    let after = source.metadata().at(path)?;
    if (before.len(), before.modified().ok()) != (after.len(), after.modified().ok()) {
        return Err(Error::refused(format_args!(
            "{} changed while it was read; try again once nothing is writing to it",
            path.display()
        )));
    }
    Ok((scratch, blob))
}
