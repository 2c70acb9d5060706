//! Releases on a lakeFS branch: staged on a branch of their own, and made visible by one merge.
//!
//! Every release rewrites a marker object, so two that race conflict and only one is merged.
//! Its attestation lists its files, and nothing else under the prefix is ever touched.

use std::collections::BTreeSet;

use futures_util::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tower_ballast::http::Body;

use super::{
    current::{Current, GivesWay, Published},
    lakefs::Lakefs,
};
use crate::{
    blobs::{Blobs, Tree, to_json},
    error::{At, Error, Result},
    files::{ATTESTATION, join},
};

const PARALLEL_REQUESTS: usize = 8;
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

    pub(super) async fn current(&self) -> Result<Option<Current>> {
        let current = |Marker {
                           release, previous, ..
                       }| Current { release, previous };
        Ok(self.head().await?.1.map(current))
    }

    /// Makes the release current, unless it gives way to the one that is.
    ///
    /// `work` names the staging branch, so that going on after a crash finds and removes it.
    pub(super) async fn publish(
        &self,
        work: &str,
        id: &str,
        files: &Tree,
        blobs: &Blobs,
        gives_way: GivesWay<'_>,
    ) -> Result<Published> {
        let staging = format!("ballast-{work}");
        self.client.delete(&staging, None).await?;
        let (head, previous) = match self.head().await? {
            (head, Some(marker)) if marker.release == id => {
                return Ok(self.published(&head, marker.previous));
            }
            (_, Some(marker)) if gives_way(&marker.release) => return Ok(Published::Superseded),
            (head, marker) => (head, marker.map(|marker| marker.release)),
        };
        // The merge decides, so a user who may not see changes loses only the early warning.
        if let Ok(Some(path)) = self.client.uncommitted(self.name).await {
            return Err(Error::refused(format_args!(
                "branch `{}` has uncommitted changes, such as to {path:?}, and lakeFS merges into no such branch; \
                 commit or reset them",
                self.name
            )));
        }
        let stale = self.stale_objects(&head, files).await?;
        self.client.create_branch(&staging, &head).await?;
        let released = async {
            let commit = self
                .write(&staging, id, previous.clone(), files, &stale, blobs)
                .await?;
            let message = format!("Make release {id} current");
            let Err(error) = self.client.merge(&commit, self.name, &message).await else {
                return Ok(self.published(&commit, previous));
            };
            match self.current().await? {
                // A merge that is sent again after a lost reply is refused, having nothing to add.
                Some(current) if current.release == id => Ok(self.published(&commit, previous)),
                Some(current) if gives_way(&current.release) => Ok(Published::Superseded),
                _ => Err(error.about("the merge failed")),
            }
        };
        let released = released.await;
        if let Err(error) = self.client.delete(&staging, None).await {
            tracing::warn!(%error, branch = staging, "a staging branch is left behind");
        }
        released
    }

    /// Makes this branch anew from `source`, with a replay's outputs on it. It is never merged.
    pub(super) async fn fork(
        &self,
        source: &str,
        id: &str,
        files: &Tree,
        blobs: &Blobs,
    ) -> Result<Published> {
        let head = self.client.resolve(source).await?;
        // No reader of the source is affected, so on this branch anything may be overwritten.
        let mut stale = self.released_objects(&head).await?;
        stale.retain(|name| name != MARKER && !files.contains_key(name));
        self.client.delete(self.name, None).await?;
        self.client.create_branch(self.name, &head).await?;
        self.write(self.name, id, None, files, &stale, blobs)
            .await?;
        Ok(self.published(self.name, None))
    }

    /// The names that belong to the release in `commit`.
    async fn released_objects(&self, commit: &str) -> Result<BTreeSet<String>> {
        #[derive(Deserialize)]
        struct Statement {
            subject: Vec<Subject>,
        }
        #[derive(Deserialize)]
        struct Subject {
            name: String,
        }
        let path = join(self.prefix, ATTESTATION);
        let statement: Option<Statement> = self
            .client
            .read(commit, &path)
            .await
            .map_err(|error| error.about(&path))?;
        let outputs = statement
            .into_iter()
            .flat_map(|statement| statement.subject);
        let names = outputs.map(|output| output.name);
        Ok(names.chain([MARKER.into(), ATTESTATION.into()]).collect())
    }

    /// What the release in `commit` has and `files` lacks. Refuses to replace anybody else's object.
    async fn stale_objects(&self, commit: &str, files: &Tree) -> Result<BTreeSet<String>> {
        let mut released = self.released_objects(commit).await?;
        let added = || files.keys().filter(|name| !released.contains(*name));
        // By step, since the prefix may hold any amount of other people's data.
        let steps = added().filter_map(|name| Some(name.split_once('/')?.0));
        for step in steps.collect::<BTreeSet<_>>() {
            let folder = format!("{}/{step}/", self.prefix);
            let there: BTreeSet<_> = self
                .client
                .list(commit, &folder)
                .await?
                .into_iter()
                .collect();
            if let Some(path) = added()
                .map(|name| join(self.prefix, name))
                .find(|path| there.contains(path))
            {
                return Err(Error::refused(format_args!(
                    "{path:?} is an object that no job published; move it, or choose another prefix"
                )));
            }
        }
        released.retain(|name| name != MARKER && !files.contains_key(name));
        Ok(released)
    }

    async fn write(
        &self,
        branch: &str,
        id: &str,
        previous: Option<String>,
        files: &Tree,
        stale: &BTreeSet<String>,
        blobs: &Blobs,
    ) -> Result<String> {
        let change = |name: String| async move {
            let path = join(self.prefix, &name);
            let Some(blob) = files.get(&name) else {
                return self.client.delete(branch, Some(&path)).await;
            };
            let file = blobs.path(blob);
            let body = Body::file(&file).await.at(&file)?;
            self.client.upload(branch, &path, body, blob.size).await
        };
        let names: Vec<_> = stale.iter().chain(files.keys()).cloned().collect();
        let changes = stream::iter(names)
            .map(change)
            .buffer_unordered(PARALLEL_REQUESTS);
        changes.try_collect::<()>().await?;
        let marker = to_json(&Marker {
            format: FORMAT,
            release: id.into(),
            previous,
        });
        let (path, size) = (join(self.prefix, MARKER), marker.len() as u64);
        self.client
            .upload(branch, &path, marker.into(), size)
            .await?;
        self.client.commit(branch, &format!("Release {id}")).await
    }

    fn published(&self, reference: &str, previous: Option<String>) -> Published {
        let location = format!(
            "lakefs://{}/{reference}/{}",
            self.client.repository, self.prefix
        );
        Published::At { location, previous }
    }
}
