//! The places that inputs come from and outputs go to: folders, S3, lakeFS and the web.

mod download;
mod http;
mod lakefs;
mod lakefs_release;
mod s3;

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock},
};

use tower_ballast_clients::{
    publish::{self, Publisher, Release},
    storage::Connector,
};

pub(crate) use self::http::{authorization, policy};
use self::{http::Http, lakefs::Lakefs};
use crate::{
    blobs::{Blobs, Tree, blocking},
    error::{Error, Result, chain},
    job::{Source, Target},
    record::Publication,
};

type Env = BTreeMap<String, String>;

#[derive(Clone)]
pub(crate) struct Remotes {
    env: Arc<Env>,
    clients: Arc<Clients>,
}

#[derive(Default)]
struct Clients {
    s3: OnceLock<Result<Connector>>,
    lakefs: OnceLock<Result<Http>>,
    web: OnceLock<Result<Http>>,
}

/// A place with a pointer to its current release.
enum Shelf<'a> {
    Objects(Publisher),
    Lakefs(lakefs_release::Branch<'a>),
}

impl Remotes {
    pub(crate) fn new(env: Arc<Env>) -> Self {
        Self {
            env,
            clients: Arc::default(),
        }
    }

    fn lakefs<'a>(&'a self, repository: &'a str) -> Result<Lakefs<'a>> {
        Lakefs::new(&self.clients.lakefs, &self.env, repository)
    }

    /// The files of a remote input, each with its name below the input.
    pub(crate) async fn list(&self, source: &Source) -> Result<Vec<(String, Source)>> {
        match source {
            Source::Lakefs {
                repository,
                commit,
                path,
            } => self
                .lakefs(repository)?
                .frozen_files(commit, path)
                .await
                .map_err(|error| error.about(source)),
            _ => Ok(vec![(String::new(), source.clone())]),
        }
    }

    /// Whether what is needed to reach `target` is set. It sends and makes nothing.
    pub(crate) fn check_settings(&self, target: &Target) -> Result<()> {
        match target {
            Target::Folder(_) => Ok(()),
            remote => self.shelf(remote).map(drop),
        }
    }

    fn shelf<'a>(&'a self, target: &'a Target) -> Result<Shelf<'a>> {
        Ok(match target {
            Target::Folder(folder) => Shelf::Objects(Publisher::folder(folder)?),
            Target::S3 { bucket, prefix } => {
                Shelf::Objects(Publisher::new(self.s3(bucket)?, s3::path(prefix)?))
            }
            Target::Lakefs {
                repository,
                branch,
                prefix,
            } => Shelf::Lakefs(lakefs_release::Branch {
                client: self.lakefs(repository)?,
                name: branch,
                prefix,
            }),
        })
    }

    /// Makes `manifest` the current release, named `id`. A replay's goes to a parallel place.
    pub(crate) async fn publish(
        &self,
        to: &Target,
        replay: bool,
        id: &str,
        manifest: Tree,
        blobs: &Blobs,
    ) -> Result<Publication> {
        let target = if replay {
            to.for_replay(id)
        } else {
            to.clone()
        };
        let (location, previous) = match self.shelf(&target)? {
            Shelf::Objects(publisher) => {
                let release = manifest
                    .iter()
                    .fold(Release::new(id), |release, (name, blob)| {
                        release.pinned_file(name, blobs.path(blob), &blob.sha256)
                    });
                let pointer = publisher.publish(&release).await?;
                (
                    format!("{target}/releases/{id}"),
                    pointer.previous().map(Into::into),
                )
            }
            Shelf::Lakefs(branch) => {
                verify_snapshots(&manifest, blobs).await?;
                match to {
                    Target::Lakefs { branch: source, .. } if replay => {
                        (branch.fork(source, id, &manifest, blobs).await?, None)
                    }
                    _ => branch.publish(id, None, &manifest, blobs).await?,
                }
            }
        };
        Ok(Publication {
            target,
            location,
            previous,
            manifest,
        })
    }

    pub(crate) async fn current(&self, target: &Target) -> Result<Option<String>> {
        match self.shelf(target)? {
            Shelf::Objects(publisher) => Ok(publisher
                .current()
                .await?
                .map(|pointer| pointer.release().into())),
            Shelf::Lakefs(branch) => branch.current().await,
        }
    }

    /// Reads every file that restoring the release would serve, and checks it against the registry.
    pub(crate) async fn verify(&self, id: &str, bundle: &Publication, blobs: &Blobs) -> Result<()> {
        let Shelf::Objects(publisher) = self.shelf(&bundle.target)? else {
            return verify_snapshots(&bundle.manifest, blobs).await;
        };
        let found = publisher.verify(id).await?;
        let registered = bundle
            .manifest
            .iter()
            .map(|(name, blob)| (name.as_str(), blob.sha256.as_str()));
        match found
            .files()
            .map(|(name, checksum)| (name, checksum.sha256()))
            .eq(registered)
        {
            true => Ok(()),
            false => Err(Error::refused(
                "its manifest is not the one in the registry",
            )),
        }
    }

    /// Makes release `to` current in place of `from`, unless it is already.
    pub(crate) async fn restore(
        &self,
        from: &str,
        to: &str,
        bundle: &Publication,
        blobs: &Blobs,
    ) -> Result<()> {
        match self.shelf(&bundle.target)? {
            Shelf::Objects(publisher) => Ok(publisher.rollback(from, to).await.map(drop)?),
            Shelf::Lakefs(branch) => {
                verify_snapshots(&bundle.manifest, blobs).await?;
                branch
                    .publish(to, Some(from), &bundle.manifest, blobs)
                    .await
                    .map(drop)
            }
        }
    }
}

async fn verify_snapshots(tree: &Tree, blobs: &Blobs) -> Result<()> {
    let (tree, blobs) = (tree.clone(), blobs.clone());
    blocking(move || {
        tree.iter()
            .try_for_each(|(name, blob)| blobs.verify(blob).map_err(|error| error.about(name)))
    })
    .await
}

/// A variable that must be set before `service` can be used.
fn required<'a>(env: &'a Env, name: &str, service: &str) -> Result<&'a str> {
    let value = env.get(name).filter(|value| !value.is_empty());
    value
        .map(String::as_str)
        .ok_or_else(|| Error::unavailable(format_args!("set {name} to use {service}")))
}

impl From<publish::Error> for Error {
    fn from(error: publish::Error) -> Self {
        match error.kind() {
            publish::ErrorKind::Io | publish::ErrorKind::Store => Self::unavailable(chain(&error)),
            _ => Self::refused(error),
        }
    }
}
