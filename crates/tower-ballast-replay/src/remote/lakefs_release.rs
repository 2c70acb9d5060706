//! Releases on a lakeFS branch: staged on a branch of their own, and made visible by one merge.
//!
//! Every release rewrites a marker object, so two that race conflict and only one is merged.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::lakefs::Lakefs;
use crate::{
    blobs::{Blobs, Tree, blocking, to_json},
    error::{Error, Result},
    inputs::join,
};

const MARKER: &str = ".release.json";
const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Marker {
    format: u32,
    release: String,
    previous: Option<String>,
}

impl Marker {
    /// The format comes first, since a newer one may have other fields.
    fn parse(json: Value) -> Result<Self> {
        match json["format"].as_u64() {
            Some(newer) if newer > FORMAT.into() => Err(Error::refused(format_args!(
                "its release is in format {newer}, and this program reads up to {FORMAT}; upgrade tower-ballast"
            ))),
            _ => serde_json::from_value(json)
                .map_err(|error| Error::refused(format_args!("its {MARKER} is damaged: {error}"))),
        }
    }
}

pub(super) struct Branch<'a> {
    pub(super) client: Lakefs<'a>,
    pub(super) name: &'a str,
    pub(super) prefix: &'a str,
}

impl Branch<'_> {
    /// The branch's last commit, and the release in it.
    async fn head(&self) -> Result<(String, Option<Marker>)> {
        let commit = self
            .client
            .resolve(self.name)
            .await
            .map_err(|error| error.about(format_args!("branch `{}`", self.name)))?;
        let marker = self
            .client
            .read(&commit, &join(self.prefix, MARKER))
            .await?;
        Ok((commit, marker.map(Marker::parse).transpose()?))
    }

    pub(super) async fn current(&self) -> Result<Option<String>> {
        Ok(self.head().await?.1.map(|marker| marker.release))
    }

    /// Gives where the release is, and the one before it. With `replacing`, only that one may be current.
    pub(super) async fn publish(
        &self,
        id: &str,
        replacing: Option<&str>,
        files: &Tree,
        blobs: &Blobs,
    ) -> Result<(String, Option<String>)> {
        let (head, previous) = match self.head().await? {
            (head, Some(marker)) if marker.release == id => {
                return Ok((self.location(&head), marker.previous));
            }
            (head, marker) => (head, marker.map(|marker| marker.release)),
        };
        if let Some(expected) = replacing.filter(|expected| previous.as_deref() != Some(expected)) {
            return Err(Error::refused(format_args!(
                "release {expected} is no longer current"
            )));
        }
        let staging = format!("ballast-{}", uuid::Uuid::now_v7());
        self.client.create_branch(&staging, &head).await?;
        let released = async {
            let commit = self
                .write(&staging, id, previous.clone(), files, blobs)
                .await?;
            match self
                .client
                .merge(&commit, self.name, &format!("Make release {id} current"))
                .await
            {
                // A merge that is sent again after a lost reply is refused, having nothing to add.
                Err(error) if self.current().await?.as_deref() != Some(id) => {
                    Err(error.about("the merge failed"))
                }
                _ => Ok((self.location(&commit), previous)),
            }
        };
        let released = released.await;
        if let Err(error) = self.client.delete(&staging, None).await {
            tracing::warn!(%error, branch = staging, "a staging branch is left behind");
        }
        released
    }

    /// Makes this branch from `source`, with a replay's outputs on it. It is never merged.
    pub(super) async fn fork(
        &self,
        source: &str,
        id: &str,
        files: &Tree,
        blobs: &Blobs,
    ) -> Result<String> {
        self.client.create_branch(self.name, source).await?;
        self.write(self.name, id, None, files, blobs).await?;
        Ok(self.location(self.name))
    }

    /// Replaces everything under the prefix, and commits.
    async fn write(
        &self,
        branch: &str,
        id: &str,
        previous: Option<String>,
        files: &Tree,
        blobs: &Blobs,
    ) -> Result<String> {
        let marker = to_json(&Marker {
            format: FORMAT,
            release: id.into(),
            previous,
        });
        let (snapshots, mut files) = (blobs.clone(), files.clone());
        files.insert(
            MARKER.into(),
            blocking(move || snapshots.put_bytes(marker.as_bytes())).await?,
        );
        let folder = format!("{}/", self.prefix);
        let existing = self.client.list(branch, &folder).await?;
        if !existing.is_empty() && !existing.contains(&join(self.prefix, MARKER)) {
            return Err(Error::refused(format_args!(
                "{folder} holds objects that no job published; choose an empty prefix"
            )));
        }
        for path in &existing {
            if path
                .strip_prefix(&folder)
                .is_some_and(|name| !files.contains_key(name))
            {
                self.client.delete(branch, Some(path)).await?;
            }
        }
        // The marker goes first, so that a write that was cut short is known for our own.
        for (name, blob) in files
            .get_key_value(MARKER)
            .into_iter()
            .chain(files.iter().filter(|(name, _)| *name != MARKER))
        {
            self.client
                .upload(
                    branch,
                    &join(self.prefix, name),
                    &blobs.path(blob),
                    blob.size,
                )
                .await?;
        }
        self.client.commit(branch, &format!("Release {id}")).await
    }

    fn location(&self, reference: &str) -> String {
        format!(
            "lakefs://{}/{reference}/{}",
            self.client.repository, self.prefix
        )
    }
}
