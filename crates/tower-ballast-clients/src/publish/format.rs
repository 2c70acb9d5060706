//! The stored records. Each is JSON, and is created once and never changed.

use std::collections::BTreeMap;

use futures_util::{Stream, TryStreamExt};
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt, PutMode};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};
use tower_ballast::governance::Digest;

use super::Error;

const FORMAT: u32 = 1;
/// Holds a manifest with the most files and the longest names that a release may have.
const MAX_RECORD_BYTES: u64 = 256 << 20;

/// The size and digest of a file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checksum {
    pub(super) size: u64,
    pub(super) sha256: String,
}

impl Checksum {
    /// The length in bytes.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// The SHA-256, in lower-case hexadecimal.
    pub fn sha256(&self) -> &str {
        &self.sha256
    }

    pub(super) async fn of<E>(
        chunks: impl Stream<Item = Result<bytes::Bytes, E>>,
    ) -> Result<Self, E> {
        let add = |mut summer: Summer, chunk: bytes::Bytes| async move {
            summer.add(&chunk);
            Ok(summer)
        };
        Ok(chunks.try_fold(Summer::default(), add).await?.finish())
    }
}

/// A [`Checksum`] in the making.
#[derive(Default)]
pub(super) struct Summer {
    size: u64,
    digest: Sha256,
}

impl Summer {
    pub(super) fn add(&mut self, chunk: &[u8]) {
        self.size += chunk.len() as u64;
        self.digest.update(chunk);
    }

    pub(super) fn finish(self) -> Checksum {
        Checksum {
            size: self.size,
            sha256: Digest::from(<[u8; 32]>::from(self.digest.finalize())).to_string(),
        }
    }
}

/// Checksums by file name.
pub(super) type Files = BTreeMap<String, Checksum>;

/// The SHA-256 of what `sha256sum` would print for the files, in order of name.
pub(super) fn digest(files: &Files) -> Digest {
    let lines = files
        .iter()
        .map(|(name, file)| format!("{}  {name}\n", file.sha256));
    Digest::of(lines.collect::<String>())
}

/// What a release holds.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    pub(super) release: String,
    /// The pointer that was current when staging began. Only a later one can name this release.
    pub(super) staged_after: u64,
    pub(super) files: Files,
}

impl Manifest {
    /// The release's id.
    pub fn release(&self) -> &str {
        &self.release
    }

    /// The same digest as [`Release::digest`](super::Release::digest) gave.
    pub fn digest(&self) -> Digest {
        digest(&self.files)
    }

    /// Its files, in order of name.
    pub fn files(&self) -> impl ExactSizeIterator<Item = (&str, &Checksum)> {
        self.files.iter().map(|(name, sum)| (name.as_str(), sum))
    }
}

/// One entry of the history: a release becoming current.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pointer {
    pub(super) number: u64,
    pub(super) release: String,
    pub(super) manifest_sha256: String,
    pub(super) previous: Option<String>,
    pub(super) rollback: bool,
}

impl Pointer {
    /// Its place in the history, from 1.
    pub fn number(&self) -> u64 {
        self.number
    }

    /// The release that it made current.
    pub fn release(&self) -> &str {
        &self.release
    }

    /// The SHA-256 of that release's stored manifest, which in turn pins every file.
    pub fn manifest_sha256(&self) -> &str {
        &self.manifest_sha256
    }

    /// The release that was current before.
    pub fn previous(&self) -> Option<&str> {
        self.previous.as_deref()
    }

    /// Whether it returned to a release that had been current before.
    pub fn is_rollback(&self) -> bool {
        self.rollback
    }
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    #[serde(flatten)]
    record: T,
}

/// Creates a record. False: the path is taken, perhaps by this very write, if it was sent twice.
pub(super) async fn create(
    store: &dyn ObjectStore,
    path: &Path,
    record: &impl Serialize,
) -> Result<bool, Error> {
    let json = serde_json::to_vec_pretty(&Versioned {
        format: FORMAT,
        record,
    })
    .map_err(|error| Error::invalid(error.to_string()))?;
    match store
        .put_opts(path, json.into(), PutMode::Create.into())
        .await
    {
        Ok(_) => Ok(true),
        Err(object_store::Error::AlreadyExists { .. }) => Ok(false),
        // The reply may have been lost after the write.
        Err(error) => store
            .head(path)
            .await
            .map(|_| false)
            .map_err(|_| error.into()),
    }
}

/// Reads a record, if there is one, with the SHA-256 of its bytes.
pub(super) async fn read<T: DeserializeOwned>(
    store: &dyn ObjectStore,
    path: &Path,
) -> Result<Option<(T, String)>, Error> {
    #[derive(Deserialize)]
    struct Anything {}

    let object = match store.get(path).await {
        Err(object_store::Error::NotFound { .. }) => return Ok(None),
        other => other?,
    };
    if object.meta.size > MAX_RECORD_BYTES {
        return Err(Error::corrupt(
            path,
            "is over the limit of 256 MiB for a record",
        ));
    }
    let json = object.bytes().await?;
    let unreadable = |error| Error::corrupt(path, format!("is not a valid record: {error}"));
    // The format comes first, since a newer one may have other fields.
    let Versioned::<Anything> { format, .. } = serde_json::from_slice(&json).map_err(unreadable)?;
    if format > FORMAT {
        return Err(Error::newer_format(path, format));
    }
    let record = serde_json::from_slice(&json).map_err(unreadable)?;
    Ok(Some((record, Digest::of(&json).to_string())))
}
