//! S3, configured by the `AWS_*` variables.

use std::{path::Path, sync::Arc};

use futures_util::StreamExt;
use object_store::{GetOptions, ObjectStore, aws::AmazonS3Builder};
use tokio::io::AsyncWriteExt;
use tower_ballast_clients::storage::Connector;

use super::{
    settings::{Env, once, required, transfer_policy},
    transfer::{Transfer, open_for_download},
};
use crate::error::{At, Error, Result, chain};

/// Variables that say where credentials come from. With none of them, the instance's metadata
/// service would be asked, which outside EC2 only waits and fails.
const CREDENTIALS: [&str; 4] = [
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
    "AWS_METADATA_ENDPOINT",
];

impl super::Remotes {
    pub(super) fn s3(&self, bucket: &str) -> Result<Arc<dyn ObjectStore>> {
        let builder = builder(&self.env)?.with_bucket_name(bucket);
        let connector = once(&self.clients.s3, || {
            Ok(Connector::new(&transfer_policy("s3", &self.env)?))
        })?;
        Ok(Arc::new(
            connector
                .s3(builder)
                .build()
                .map_err(|error| Error::usage(chain(&error)))?,
        ))
    }
}

fn builder(env: &Env) -> Result<AmazonS3Builder> {
    if !CREDENTIALS.iter().any(|name| env.contains_key(*name)) {
        required(env, "AWS_ACCESS_KEY_ID", "S3")?;
        required(env, "AWS_SECRET_ACCESS_KEY", "S3")?;
    }
    let plain = env
        .iter()
        .any(|(name, value)| name.starts_with("AWS_ENDPOINT") && value.starts_with("http://"));
    let settings = env.iter().filter(|(name, _)| name.starts_with("AWS_"));
    let settings =
        settings.filter_map(|(name, value)| Some((name.to_ascii_lowercase().parse().ok()?, value)));
    Ok(settings.fold(
        AmazonS3Builder::new().with_allow_http(plain),
        |builder, (key, value)| builder.with_config(key, value),
    ))
}

pub(super) fn path(key: &str) -> Result<object_store::path::Path> {
    object_store::path::Path::parse(key).map_err(Error::refused)
}

pub(super) async fn download(
    store: Arc<dyn ObjectStore>,
    key: &str,
    version: Option<String>,
    to: &Path,
) -> Result<Transfer> {
    let failed = |error| match error {
        object_store::Error::NotFound { .. } => {
            Error::refused("it is missing: the bucket has no such object or version")
        }
        error => Error::unavailable(chain(&error)),
    };
    let options = GetOptions {
        version: version.clone(),
        ..GetOptions::default()
    };
    let object = store.get_opts(&path(key)?, options).await.map_err(failed)?;
    if version.as_deref().is_some_and(|asked| asked != "null") && object.meta.version != version {
        return Err(Error::refused(
            "it is mutable: the server ignored the version; turn on the bucket's versioning",
        ));
    }
    let (mut chunks, mut file) = (object.into_stream(), open_for_download(to).await?);
    while let Some(chunk) = chunks.next().await {
        match chunk {
            Ok(chunk) => file.write_all(&chunk).await.at(to)?,
            Err(error) => return Ok(Transfer::Cut(failed(error))),
        }
    }
    file.flush().await.at(to).map(|()| Transfer::Whole)
}
