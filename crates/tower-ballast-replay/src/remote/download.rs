//! Fetching one remote file. Each client retries until a reply starts; this starts over if it is cut.

use std::path::Path;

use tempfile::NamedTempFile;
use tower_ballast::{Failure, Repeat};

use super::{
    Remotes,
    http::Http,
    s3,
    settings::{once, only_retrying, policy},
    transfer::Transfer,
};
use crate::{
    blobs::{Blob, Blobs, blocking},
    error::{Error, Result},
    job::Source,
};

impl Remotes {
    /// Streams one remote file into the snapshots.
    pub(crate) async fn fetch(&self, source: &Source, blobs: &Blobs) -> Result<Blob> {
        let (scratch, blobs) = (self.fetch_aside(source, blobs).await?, blobs.clone());
        blocking(move || blobs.adopt(scratch)).await
    }

    /// The same, into a file that goes when it is dropped.
    pub(super) async fn fetch_aside(
        &self,
        source: &Source,
        blobs: &Blobs,
    ) -> Result<NamedTempFile> {
        let service = match source {
            Source::S3 { .. } => "s3",
            Source::Lakefs { .. } => "lakefs",
            _ => "web",
        };
        // A new file each time, since a write of the last attempt may still be on its way.
        let attempt = || async {
            let scratch = blobs.scratch()?;
            let transfer = Box::pin(self.download(source, scratch.path())).await?;
            Ok::<_, Error>((transfer, scratch))
        };
        // The requests inside have timeouts of their own.
        let call = policy(service, only_retrying(), &self.env)?
            .call::<(Transfer, NamedTempFile)>()
            .repeat(Repeat::Safe)
            .classifier(|result| match result {
                Ok((Transfer::Whole, _)) => None,
                Ok((Transfer::Cut(_), _)) => Some(Failure::transient("download_cut")),
                Err(_) => Some(Failure::permanent("download_failed")),
            });
        match call.run(attempt).await.map_err(Error::from_stack) {
            Ok((Transfer::Whole, scratch)) => Ok(scratch),
            Ok((Transfer::Cut(error), _)) | Err(error) => Err(error.about(source)),
        }
    }

    async fn download(&self, source: &Source, to: &Path) -> Result<Transfer> {
        match source {
            Source::S3 {
                bucket,
                key,
                version,
            } => s3::download(self.s3(bucket)?, key, version.clone(), to).await,
            Source::Lakefs {
                repository,
                commit,
                path,
            } => self.lakefs(repository)?.download(commit, path, to).await,
            Source::Http(url) => {
                let web = once(&self.clients.web, || Http::new("web", &self.env, None))?;
                web.download(&url.parse().map_err(Error::refused)?, to)
                    .await
            }
            Source::Path(_) | Source::File(_) => Err(Error::usage("it is not remote")),
        }
    }
}
