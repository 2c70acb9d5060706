//! Releases on every kind of target: publishing, checking, restoring and removing them.

use futures_util::{StreamExt, TryStreamExt};
use object_store::ObjectStore;
use tower_ballast_clients::publish::{self, Publisher, Release};

use super::{
    Remotes,
    current::{Current, GivesWay, Published},
    lakefs_release::Branch,
    s3,
};
use crate::{
    blobs::{Blobs, Tree, blocking, digest_file},
    error::{Error, Result, chain},
    files::{join, remove_folder},
    job::{Source, Target},
};

/// A release that the registry knows.
pub(crate) struct Bundle<'a> {
    pub(crate) id: &'a str,
    pub(crate) target: Target,
    pub(crate) location: String,
    pub(crate) manifest: &'a Tree,
}

/// What a release is made from.
pub(crate) struct Outputs<'a> {
    pub(crate) manifest: &'a Tree,
    /// Only a local folder can have these.
    pub(crate) empty_folders: &'a [String],
    pub(crate) blobs: &'a Blobs,
    /// Whether a file that nothing has written to may be taken unread.
    pub(crate) reusing: bool,
}

/// A place with a pointer to its current release.
enum Shelf<'a> {
    Objects(Publisher),
    Lakefs(Branch<'a>),
}

impl Remotes {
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
            } => Shelf::Lakefs(Branch {
                client: self.lakefs(repository)?,
                name: branch,
                prefix,
            }),
        })
    }

    /// For all but publishing, which alone may make a folder.
    fn existing_shelf<'a>(&'a self, target: &'a Target) -> Result<Option<Shelf<'a>>> {
        match target {
            Target::Folder(folder) if !folder.exists() => Ok(None),
            _ => self.shelf(target).map(Some),
        }
    }

    fn shelf_of<'a>(&'a self, Bundle { target, .. }: &'a Bundle<'_>) -> Result<Shelf<'a>> {
        self.existing_shelf(target)?
            .ok_or_else(|| Error::refused(format_args!("{target} is missing")))
    }

    /// Makes `manifest` the current release of `target`, which for a replay is not the job's own.
    pub(crate) async fn publish(
        &self,
        job_target: &Target,
        target: &Target,
        id: &str,
        Outputs {
            manifest,
            empty_folders,
            blobs,
            reusing,
        }: Outputs<'_>,
        gives_way: GivesWay<'_>,
    ) -> Result<Published> {
        let publisher = match self.shelf(target)? {
            Shelf::Objects(publisher) => publisher,
            Shelf::Lakefs(branch) => {
                blobs.verify_tree(manifest).await?;
                return match job_target {
                    Target::Lakefs { branch: source, .. } if job_target != target => {
                        branch.fork(source, id, manifest, blobs).await
                    }
                    _ => branch.publish(id, id, manifest, blobs, gives_way).await,
                };
            }
        };
        let release = manifest
            .iter()
            .fold(Release::new(id), |release, (name, blob)| {
                let (path, unchanged) = (blobs.path(blob), reusing && blobs.is_sealed(blob));
                release.hashed_file(
                    name,
                    path,
                    &blob.sha256,
                    blob.size,
                    unchanged,
                    blob.attributes(),
                )
            });
        let release = empty_folders.iter().fold(release, Release::empty_folder);
        let published = publisher.publish_unless(&release, |current| gives_way(current.release()));
        match published.await {
            Ok(pointer) => Ok(Published::At {
                location: format!("{target}/releases/{id}"),
                previous: pointer.previous().map(Into::into),
            }),
            Err(error) if error.kind() == publish::ErrorKind::Superseded => {
                publisher.remove(id).await?;
                Ok(Published::Superseded)
            }
            Err(error) => {
                // This names a damaged snapshot, and keeps any later run from reusing it.
                if error.kind() == publish::ErrorKind::Corrupt {
                    blobs.verify_tree(manifest).await?;
                }
                Err(error.into())
            }
        }
    }

    pub(crate) async fn current(&self, target: &Target) -> Result<Option<Current>> {
        match self.existing_shelf(target)? {
            None => Ok(None),
            Some(Shelf::Lakefs(branch)) => branch.current().await,
            Some(Shelf::Objects(publisher)) => {
                Ok(publisher.current().await?.map(|pointer| Current {
                    release: pointer.release().into(),
                    previous: pointer.previous().map(Into::into),
                }))
            }
        }
    }

    /// Reads every file where readers get it, and checks it against the registry.
    pub(crate) async fn verify_published(&self, bundle: &Bundle<'_>, blobs: &Blobs) -> Result<()> {
        let current = self.current(&bundle.target).await?;
        let is_current = current.is_some_and(|current| current.release == bundle.id);
        match &bundle.target {
            Target::Lakefs {
                repository,
                branch,
                prefix,
            } => {
                // One that has been replaced lives on in its commit.
                let commit = bundle.location.split('/').nth(3).filter(|_| !is_current);
                for (name, blob) in bundle.manifest {
                    let object = Source::Lakefs {
                        repository: repository.clone(),
                        commit: commit.unwrap_or(branch).into(),
                        path: join(prefix, name),
                    };
                    let copy = Box::pin(self.fetch_aside(&object, blobs)).await?;
                    if blocking(move || digest_file(copy.path())).await?.sha256 != blob.sha256 {
                        return Err(Error::refused(format_args!(
                            "{object} has changed since it was published"
                        )));
                    }
                }
                Ok(())
            }
            Target::Folder(folder) if is_current && !is_linked(folder, bundle.id) => {
                Err(Error::refused(format_args!(
                    "{}/current does not lead to it, although it is the current release",
                    bundle.target
                )))
            }
            _ => self.verify_restorable(bundle, blobs).await,
        }
    }

    /// Reads every file that restoring the release would serve, and checks it against the registry.
    pub(crate) async fn verify_restorable(&self, bundle: &Bundle<'_>, blobs: &Blobs) -> Result<()> {
        let Shelf::Objects(publisher) = self.shelf_of(bundle)? else {
            return blobs.verify_tree(bundle.manifest).await;
        };
        let found = publisher.verify(bundle.id).await?;
        let found = found
            .files()
            .map(|(name, checksum)| (name, checksum.sha256()));
        let registered = bundle.manifest.iter();
        match found.eq(registered.map(|(name, blob)| (name.as_str(), blob.sha256.as_str()))) {
            true => Ok(()),
            false => Err(Error::refused(
                "its manifest is not the one in the registry",
            )),
        }
    }

    /// Makes the bundle current in place of release `from`, unless it is already.
    pub(crate) async fn restore(
        &self,
        from: &str,
        bundle: &Bundle<'_>,
        blobs: &Blobs,
    ) -> Result<()> {
        let branch = match self.shelf_of(bundle)? {
            Shelf::Objects(publisher) => {
                return Ok(publisher.rollback(from, bundle.id).await.map(drop)?);
            }
            Shelf::Lakefs(branch) => branch,
        };
        blobs.verify_tree(bundle.manifest).await?;
        let (work, gives_way) = (format!("{from}-rollback"), |current: &str| current != from);
        match branch
            .publish(&work, bundle.id, bundle.manifest, blobs, &gives_way)
            .await?
        {
            Published::At { .. } => Ok(()),
            Published::Superseded => Err(Error::refused(format_args!(
                "release {from} is no longer current"
            ))),
        }
    }

    /// Removes a release's files, or all of a replay's own place. lakeFS keeps its history by its own rules.
    pub(crate) async fn remove(&self, target: &Target, id: &str, is_replay: bool) -> Result<()> {
        match (target, self.existing_shelf(target)?) {
            (Target::Folder(folder), _) if is_replay => {
                let folder = folder.clone();
                blocking(move || remove_folder(&folder)).await
            }
            (Target::S3 { bucket, prefix }, _) if is_replay => {
                let store = self.s3(bucket)?;
                let objects = store
                    .list(Some(&s3::path(prefix)?))
                    .map_ok(|object| object.location);
                let removed = store
                    .delete_stream(objects.boxed())
                    .try_for_each(|_| async { Ok(()) });
                removed
                    .await
                    .map_err(|error| Error::unavailable(chain(&error)))
            }
            (_, Some(Shelf::Lakefs(branch))) if is_replay => {
                branch.client.delete(branch.name, None).await
            }
            (_, Some(Shelf::Objects(publisher))) => Ok(publisher.remove(id).await?),
            _ => Ok(()),
        }
    }
}

fn is_linked(folder: &std::path::Path, id: &str) -> bool {
    folder.join("current").canonicalize().ok()
        == folder.join("releases").join(id).canonicalize().ok()
}

impl From<publish::Error> for Error {
    fn from(error: publish::Error) -> Self {
        match error.kind() {
            publish::ErrorKind::Io | publish::ErrorKind::Store => Self::unavailable(chain(&error)),
            _ => Self::refused(error),
        }
    }
}
