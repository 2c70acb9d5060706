//! What every client's download has in common.

use std::path::Path;

use tokio::io::BufWriter;

use crate::error::{At, Error, Result};

/// How a reply that had started ended.
pub(super) enum Transfer {
    Whole,
    Cut(Error),
}

pub(super) async fn open_for_download(path: &Path) -> Result<BufWriter<tokio::fs::File>> {
    Ok(BufWriter::with_capacity(
        1 << 20,
        tokio::fs::File::create(path).await.at(path)?,
    ))
}
