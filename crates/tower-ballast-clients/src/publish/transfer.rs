//! Moves one file into the store, and checks what arrived.

use std::sync::Arc;

use futures_util::TryStreamExt;
use object_store::buffered::BufWriter;
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt};
use tokio::io::AsyncWriteExt;

use super::format::Summer;
use super::release::Source;
use super::{Checksum, Error, ErrorKind};

/// S3's limits on a multipart upload.
const MIN_PART_BYTES: u64 = 5 << 20;
const MAX_PARTS: u64 = 10_000;

/// Leaves the right bytes at `path`, read back from the store.
pub(super) async fn stage(
    store: &Arc<dyn ObjectStore>,
    path: &Path,
    source: &Source,
    expected: &Checksum,
) -> Result<(), Error> {
    match verify(store, path, expected).await {
        Err(error) if error.kind() == ErrorKind::Corrupt => {}
        // An earlier attempt left it here, or the store is down.
        settled => return settled,
    }
    let uploaded = upload(store, path, source, expected).await;
    // An upload whose last reply was lost reports failure, yet may be whole.
    verify(store, path, expected)
        .await
        .or_else(|error| uploaded.and(Err(error)))
}

pub(super) async fn verify(
    store: &dyn ObjectStore,
    path: &Path,
    expected: &Checksum,
) -> Result<(), Error> {
    let object = match store.get(path).await {
        Err(object_store::Error::NotFound { .. }) => {
            return Err(Error::corrupt(path, "is missing"));
        }
        other => other?,
    };
    let found = Checksum::of(object.into_stream()).await?;
    if found == *expected {
        return Ok(());
    }
    let problem = format!(
        "has SHA-256 {}, but its manifest says {}",
        found.sha256, expected.sha256
    );
    Err(Error::corrupt(path, problem))
}

async fn upload(
    store: &Arc<dyn ObjectStore>,
    path: &Path,
    source: &Source,
    expected: &Checksum,
) -> Result<(), Error> {
    let part = expected.size.div_ceil(MAX_PARTS).max(MIN_PART_BYTES);
    let part = usize::try_from(part).unwrap_or(usize::MAX);
    let mut writer =
        BufWriter::with_capacity(store.clone(), path.clone(), part).with_max_concurrency(2);
    if let Err(error) = copy(source, &mut writer, path, expected).await {
        let _ = writer.abort().await;
        return Err(error);
    }
    writer
        .shutdown()
        .await
        .map_err(|error| match error.downcast::<object_store::Error>() {
            Ok(error) => error.into(),
            Err(error) => Error::io(path.as_ref())(error),
        })
}

async fn copy(
    source: &Source,
    writer: &mut BufWriter,
    path: &Path,
    expected: &Checksum,
) -> Result<(), Error> {
    let mut chunks = source.open().await?;
    let mut summer = Summer::default();
    while let Some(chunk) = chunks.try_next().await? {
        summer.add(&chunk);
        writer.put(chunk).await?;
    }
    // Checked before the object is completed: a slow second attempt must not spoil a live release.
    if summer.finish() == *expected {
        Ok(())
    } else {
        Err(Error::changed_at_source(path))
    }
}
