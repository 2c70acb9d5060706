//! Content-addressed snapshots. Every read checks the digest, and memory use is one buffer.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, Read, Write},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tempfile::NamedTempFile;

use crate::error::{At, Error, Result};

const BUFFER: usize = 64 << 10;

/// One file's content, by digest.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Blob {
    pub(crate) sha256: String,
    pub(crate) size: u64,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) executable: bool,
}

/// Files by relative path.
pub(crate) type Tree = BTreeMap<String, Blob>;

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

fn copy_hashing(reader: impl Read, mut writer: impl Write) -> io::Result<Blob> {
    let (mut hasher, mut size) = (Sha256::new(), 0);
    each_chunk(reader, |chunk| {
        hasher.update(chunk);
        size += chunk.len() as u64;
        writer.write_all(chunk)
    })?;
    Ok(Blob {
        sha256: hex::encode(hasher.finalize()),
        size,
        executable: false,
    })
}

pub(crate) fn digest_file(path: &Path) -> Result<Blob> {
    File::open(path)
        .and_then(|file| copy_hashing(file, io::sink()))
        .at(path)
}

pub(crate) fn create_parent(path: &Path) -> Result<()> {
    path.parent()
        .map_or(Ok(()), |parent| fs::create_dir_all(parent).at(parent))
}

/// The folder of snapshots.
#[derive(Debug, Clone)]
pub(crate) struct Blobs {
    root: PathBuf,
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

    /// A file on the same file system, which [`Blobs::adopt`] can move in.
    pub(crate) fn scratch(&self) -> Result<NamedTempFile> {
        let folder = self.root.join("incoming");
        fs::create_dir_all(&folder).at(&folder)?;
        NamedTempFile::new_in(&folder).at(&folder)
    }

    pub(crate) fn put_file(&self, path: &Path) -> Result<Blob> {
        let source = File::open(path).at(path)?;
        let before = source.metadata().at(path)?;
        let scratch = self.scratch()?;
        let mut blob = copy_hashing(&source, scratch.as_file()).at(path)?;
        let after = source.metadata().at(path)?;
        if (before.len(), before.modified().ok()) != (after.len(), after.modified().ok()) {
            return Err(Error::refused(format_args!(
                "{} changed while it was read; try again once nothing is writing to it",
                path.display()
            )));
        }
        blob.executable = before.permissions().mode() & 0o100 != 0;
        self.keep(scratch, blob)
    }

    pub(crate) fn put_bytes(&self, bytes: &[u8]) -> Result<Blob> {
        let scratch = self.scratch()?;
        let blob = copy_hashing(bytes, scratch.as_file()).at(scratch.path())?;
        self.keep(scratch, blob)
    }

    pub(crate) fn adopt(&self, scratch: NamedTempFile) -> Result<Blob> {
        let blob = digest_file(scratch.path())?;
        self.keep(scratch, blob)
    }

    /// Replaces any earlier copy, which also repairs a damaged one.
    fn keep(&self, scratch: NamedTempFile, blob: Blob) -> Result<Blob> {
        let path = self.path(&blob);
        create_parent(&path)?;
        scratch.as_file().sync_all().at(&path)?;
        scratch
            .persist(&path)
            .map_err(|error| error.error)
            .at(&path)?;
        let folder = path.parent().unwrap_or(&self.root);
        File::open(folder)
            .and_then(|folder| folder.sync_all())
            .at(folder)?;
        Ok(blob)
    }

    /// Copies a snapshot to `writer`. A missing or damaged one is `Refused`.
    fn copy(&self, blob: &Blob, writer: impl Write) -> Result<()> {
        let path = self.path(blob);
        let damaged =
            |how| Error::refused(format_args!("its snapshot {} is {how}", path.display()));
        let file = match File::open(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                return Err(damaged("missing"));
            }
            other => other.at(&path)?,
        };
        let found = copy_hashing(file, writer).at(&path)?;
        if found.sha256 == blob.sha256 {
            Ok(())
        } else {
            Err(damaged("corrupt"))
        }
    }

    pub(crate) fn verify(&self, blob: &Blob) -> Result<()> {
        self.copy(blob, io::sink())
    }

    pub(crate) fn read(&self, blob: &Blob) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.copy(blob, &mut bytes)?;
        Ok(bytes)
    }

    /// Writes copies under `folder`. They are not links, so a step cannot damage a snapshot.
    pub(crate) fn export(&self, tree: &Tree, folder: &Path) -> Result<()> {
        tree.iter().try_for_each(|(name, blob)| {
            let path = folder.join(name);
            create_parent(&path)?;
            let file = File::create(&path).at(&path)?;
            if blob.executable {
                file.set_permissions(fs::Permissions::from_mode(0o755))
                    .at(&path)?;
            }
            self.copy(blob, file).map_err(|error| error.about(name))
        })
    }
}
