//! S3, configured by the `AWS_*` variables.

use std::{path::Path, sync::Arc};

use futures_util::StreamExt;
use object_store::{GetOptions, ObjectStore, aws::AmazonS3Builder};
use tokio::io::AsyncWriteExt;
use tower_ballast_clients::storage::Connector;

use super::{
    settings::{Env, once, required, transfer_policy, transport},
    transfer::{Transfer, open_for_download},
};
use crate::error::{At, Error, Result, chain};

/// The sets of variables that each give object_store credentials. With no whole set, it would take
/// the role of the machine, which nobody asked for.
const CREDENTIALS: [&[&str]; 4] = [
    &["AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"],
    &["AWS_CONTAINER_CREDENTIALS_RELATIVE_URI"],
    &[
        "AWS_CONTAINER_CREDENTIALS_FULL_URI",
        "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE",
    ],
    &["AWS_METADATA_ENDPOINT"],
];
const KEYS: &[&str] = &["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"];

impl super::Remotes {
    pub(super) fn s3(&self, bucket: &str) -> Result<Arc<dyn ObjectStore>> {
        let builder = builder(&self.env)?.with_bucket_name(bucket);
        let connector = once(&self.clients.s3, || {
            Ok(Connector::with_client(
                &transfer_policy("s3", &self.env)?,
                transport(&self.env),
            ))
        })?;
        Ok(Arc::new(
            connector
                .s3(builder)
                .build()
                .map_err(|error| Error::usage(chain(&error)))?,
        ))
    }
}

fn check_credentials(env: &Env) -> Result<()> {
    let is_set = |name: &&str| env.get(*name).is_some_and(|value| !value.is_empty());
    let is_anonymous = env.get("AWS_SKIP_SIGNATURE").is_some_and(|value| {
        ["1", "true", "on", "yes", "y"].contains(&value.to_ascii_lowercase().as_str())
    });
    if is_anonymous
        || CREDENTIALS
            .iter()
            .chain([&KEYS])
            .any(|set| set.iter().all(is_set))
    {
        return Ok(());
    }
    let begun = CREDENTIALS.into_iter().find(|set| is_set(&set[0]));
    begun
        .unwrap_or(KEYS)
        .iter()
        .try_for_each(|name| required(env, name, "S3").map(drop))
}

fn builder(env: &Env) -> Result<AmazonS3Builder> {
    check_credentials(env)?;
    let plain = env
        .iter()
        .any(|(name, value)| name.starts_with("AWS_ENDPOINT") && value.starts_with("http://"));
    let settings = env
        .iter()
        .filter(|(name, value)| name.starts_with("AWS_") && !value.is_empty());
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

#[cfg(test)]
mod tests {
    use super::*;

    /// Only the settings are looked at: a request could reach this machine's metadata service.
    #[test]
    fn half_a_source_of_credentials_is_refused() {
        for (given, missing) in [
            ("", Some("AWS_ACCESS_KEY_ID")),
            ("AWS_ACCESS_KEY_ID=a", Some("AWS_SECRET_ACCESS_KEY")),
            ("AWS_WEB_IDENTITY_TOKEN_FILE=a", Some("AWS_ROLE_ARN")),
            (
                "AWS_CONTAINER_CREDENTIALS_FULL_URI=a",
                Some("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"),
            ),
            ("AWS_METADATA_ENDPOINT=", Some("AWS_ACCESS_KEY_ID")),
            ("AWS_SKIP_SIGNATURE=false", Some("AWS_ACCESS_KEY_ID")),
            ("AWS_SKIP_SIGNATURE=True", None),
            ("AWS_WEB_IDENTITY_TOKEN_FILE=a AWS_ROLE_ARN=b", None),
            (
                "AWS_WEB_IDENTITY_TOKEN_FILE=a AWS_ACCESS_KEY_ID=b AWS_SECRET_ACCESS_KEY=c",
                None,
            ),
        ] {
            let pairs = given.split(' ').filter_map(|pair| pair.split_once('='));
            let env = pairs
                .map(|(name, value)| (name.into(), value.into()))
                .collect();
            let refusal = builder(&env).err().map(|error| error.to_string());
            assert_eq!(
                refusal,
                missing.map(|name| format!("set {name} to use S3")),
                "{given}"
            );
        }
    }
}
