//! Stage, verify, commit.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{ObjectStore, ObjectStoreExt};
use tower_ballast::ServicePolicy;
use tower_ballast::governance::Declaration;

use super::format::Files;
use super::release::check_id;
use super::{Error, ErrorKind, Manifest, Pointer, Release, format, transfer};

/// Files in transfer at once. Each holds up to three parts of 5 MiB.
const PARALLEL_FILES: usize = 4;
/// How often a commit may lose the race for the next number.
const MAX_RACES: usize = 100;

type IsNewer<'a> = &'a (dyn Fn(&Pointer) -> bool + Sync);

/// One place that releases are published to. Any number of processes may share it.
#[derive(Clone, Debug)]
pub struct Publisher {
    store: Arc<dyn ObjectStore>,
    governance: Option<(ServicePolicy, Declaration)>,
    #[cfg(unix)]
    folder: Option<std::path::PathBuf>,
}

impl Publisher {
    /// Publishes under `prefix` in a store that honours [`object_store::PutMode::Create`].
    pub fn new(store: Arc<dyn ObjectStore>, prefix: impl Into<Path>) -> Self {
        Self {
            store: Arc::new(PrefixStore::new(store, prefix)),
            governance: None,
            #[cfg(unix)]
            folder: None,
        }
    }

    /// Publishes in a local folder, which is made if need be. Readers use `current/NAME` in it.
    #[cfg(unix)]
    pub fn folder(folder: impl AsRef<std::path::Path>) -> Result<Self, Error> {
        let folder = super::folder::prepare(folder.as_ref())?;
        let store =
            object_store::local::LocalFileSystem::new_with_prefix(&folder)?.with_fsync(true);
        Ok(Self {
            folder: Some(folder),
            ..Self::new(Arc::new(store), "")
        })
    }

    /// Puts each release before the `[governance]` rules of `policy`: as the operation `stage` before
    /// anything is written, and as `publish` or `rollback` just before the pointer moves.
    ///
    /// The payload that a `masked` or `validated` declaration must match is [`Release::digest`].
    #[must_use]
    pub fn governed_by(self, policy: &ServicePolicy, declaration: Declaration) -> Self {
        Self {
            governance: Some((policy.clone(), declaration)),
            ..self
        }
    }

    /// Stages the files, checks them, and makes the release current.
    ///
    /// If it has been published before, this gives the pointer of that time and moves nothing,
    /// even when another release has since become current.
    pub async fn publish(&self, release: &Release) -> Result<Pointer, Error> {
        self.publish_unless(release, |_| false).await
    }

    /// Like [`publish`](Self::publish), but fails as [`ErrorKind::Superseded`] if `is_newer` holds for
    /// the current release. It is asked before staging, and again for the very pointer that is replaced.
    pub async fn publish_unless(
        &self,
        release: &Release,
        is_newer: impl Fn(&Pointer) -> bool + Send + Sync,
    ) -> Result<Pointer, Error> {
        let files = release.checksums().await?;
        let pointer = match self.published(&release.id).await {
            Ok((manifest, pointer)) if manifest.files == files => pointer,
            Ok(_) => return Err(Error::id_taken(&release.id)),
            Err(error) if error.kind() == ErrorKind::NotPublished => {
                self.stage_and_commit(release, files, &is_newer).await?
            }
            Err(error) => return Err(error),
        };
        self.update_link().await?;
        Ok(pointer)
    }

    /// Verifies `to`, a release that was published earlier, and makes it current in place of `from`.
    ///
    /// If `to` is current already, nothing moves. If neither is, this fails with a conflict.
    pub async fn rollback(&self, from: &str, to: &str) -> Result<Pointer, Error> {
        let (manifest, published) = self.published(to).await?;
        self.verify_files(&manifest).await?;
        for _ in 0..MAX_RACES {
            let current = self.pointer(self.last_number().await?).await?;
            if current.release == to {
                self.update_link().await?;
                return Ok(current);
            }
            if current.release != from {
                let problem = format!("release {:?} is current, not {from:?}", current.release);
                return Err(Error::conflict(problem));
            }
            self.ask("rollback", &manifest.files).await?;
            let next = Pointer {
                number: current.number.saturating_add(1),
                previous: Some(current.release),
                rollback: true,
                ..published.clone()
            };
            if format::create(&self.store, &pointer_path(next.number), &next).await? {
                self.update_link().await?;
                return Ok(next);
            }
        }
        Err(lost_every_race())
    }

    /// The current release, if any. Read its files from `releases/ID/NAME`.
    pub async fn current(&self) -> Result<Option<Pointer>, Error> {
        match self.last_number().await? {
            0 => Ok(None),
            number => self.pointer(number).await.map(Some),
        }
    }

    /// Every pointer, oldest first.
    pub async fn history(&self) -> Result<Vec<Pointer>, Error> {
        let pointers =
            stream::iter(1..=self.last_number().await?).map(|number| self.pointer(number));
        pointers.buffered(PARALLEL_FILES).try_collect().await
    }

    /// The manifest of a published release.
    pub async fn manifest(&self, release: &str) -> Result<Manifest, Error> {
        Ok(self.published(release).await?.0)
    }

    /// Reads every file of a published release, and checks it against the manifest.
    pub async fn verify(&self, release: &str) -> Result<Manifest, Error> {
        let manifest = self.manifest(release).await?;
        self.verify_files(&manifest).await?;
        Ok(manifest)
    }

    /// Removes the files of a release that is not current. Its manifest and pointers stay, and so
    /// does anything else in its folder. Nobody may roll back to it meanwhile.
    pub async fn remove(&self, release: &str) -> Result<(), Error> {
        check_id(release)?;
        let current = self.current().await?;
        if current.is_some_and(|current| current.release == release) {
            return Err(Error::conflict(format!("release {release:?} is current")));
        }
        let stored = format::read::<Manifest>(&self.store, &manifest_path(release)).await?;
        let Some((manifest, _)) = stored.filter(|(manifest, _)| manifest.release == release) else {
            return Ok(());
        };
        let paths = manifest.files().map(|(name, _)| file_path(release, name));
        let paths = paths.collect::<Result<Vec<_>, _>>()?;
        #[cfg(unix)]
        if let Some(folder) = &self.folder {
            return super::folder::remove(folder, manifest).await;
        }
        let removals = paths.iter().map(|path| async move {
            match self.store.delete(path).await {
                Err(object_store::Error::NotFound { .. }) => Ok(()),
                result => Ok(result?),
            }
        });
        in_parallel(removals.collect()).await
    }

    async fn stage_and_commit(
        &self,
        release: &Release,
        files: Files,
        is_newer: IsNewer<'_>,
    ) -> Result<Pointer, Error> {
        // Asked first as well, so that what may not be here is not even staged here.
        self.ask("stage", &files).await?;
        refuse_newer(self.current().await?.as_ref(), is_newer)?;
        let (manifest, digest) = self.claim(release, files).await?;
        self.stage(release, &manifest).await?;
        self.ask("publish", &manifest.files).await?;
        self.commit(&manifest, &digest, is_newer).await
    }

    async fn stage(&self, release: &Release, manifest: &Manifest) -> Result<(), Error> {
        #[cfg(unix)]
        if let Some(folder) = &self.folder {
            let store = object_store::local::LocalFileSystem::new();
            for (name, _) in &release.files {
                // It refuses a name that it could not read back.
                store.path_to_filesystem(&file_path(&release.id, name)?)?;
            }
            return super::folder::stage(folder, release, manifest).await;
        }
        let transfers = release.files.iter().map(|(name, source)| async {
            let path = file_path(&release.id, name)?;
            transfer::stage(&self.store, &path, source, &manifest.files[name.as_str()]).await
        });
        in_parallel(transfers.collect()).await
    }

    /// Passes a call that does nothing through the policy, so that its rules and ledger all apply.
    async fn ask(&self, operation: &'static str, files: &Files) -> Result<(), Error> {
        let Some((policy, declaration)) = &self.governance else {
            return Ok(());
        };
        let digest = format::digest(files);
        let call = policy
            .call()
            .operation(operation)
            .declaration(declaration.clone());
        let nothing = || std::future::ready(std::io::Result::Ok(()));
        call.digest(move || digest)
            .run(nothing)
            .await
            .map_err(Error::refused)
    }

    /// Binds the id to this content, unless it is bound already. Gives the manifest and its digest.
    async fn claim(&self, release: &Release, files: Files) -> Result<(Manifest, String), Error> {
        let ours = Manifest {
            files,
            release: release.id.clone(),
            staged_after: self.last_number().await?,
        };
        let path = manifest_path(&release.id);
        format::create(&self.store, &path, &ours).await?;
        match format::read::<Manifest>(&self.store, &path).await? {
            Some((stored, digest))
                if stored.files == ours.files && stored.release == ours.release =>
            {
                Ok((stored, digest))
            }
            Some(_) => Err(Error::id_taken(&ours.release)),
            None => Err(Error::conflict(format!(
                "another writer is creating {path}; try again"
            ))),
        }
    }

    async fn commit(
        &self,
        manifest: &Manifest,
        digest: &str,
        is_newer: IsNewer<'_>,
    ) -> Result<Pointer, Error> {
        for _ in 0..MAX_RACES {
            let current = self.current().await?;
            let last = current.as_ref().map_or(0, Pointer::number);
            // This also finds our own write, when its reply was lost and its retry refused.
            if let Some(pointer) = self.first_pointer_to(manifest, last).await? {
                return Ok(pointer);
            }
            refuse_newer(current.as_ref(), is_newer)?;
            let next = Pointer {
                number: last.saturating_add(1),
                release: manifest.release.clone(),
                manifest_sha256: digest.to_owned(),
                previous: current.map(|current| current.release),
                rollback: false,
            };
            if format::create(&self.store, &pointer_path(next.number), &next).await? {
                return Ok(next);
            }
        }
        Err(lost_every_race())
    }

    /// A release's manifest, checked against the pointer that first published it.
    async fn published(&self, release: &str) -> Result<(Manifest, Pointer), Error> {
        check_id(release)?;
        let never = || Error::not_published(release);
        let path = manifest_path(release);
        let (manifest, digest) = format::read::<Manifest>(&self.store, &path)
            .await?
            .ok_or_else(never)?;
        let pointer = self
            .first_pointer_to(&manifest, self.last_number().await?)
            .await?;
        let pointer = pointer.ok_or_else(never)?;
        if pointer.manifest_sha256 != digest || pointer.release != release {
            return Err(Error::corrupt(path, "has changed since it was published"));
        }
        Ok((manifest, pointer))
    }

    async fn verify_files(&self, manifest: &Manifest) -> Result<(), Error> {
        let files = manifest.files().map(|(name, checksum)| async move {
            transfer::verify(&self.store, &file_path(&manifest.release, name)?, checksum).await
        });
        in_parallel(files.collect()).await
    }

    async fn first_pointer_to(
        &self,
        manifest: &Manifest,
        last: u64,
    ) -> Result<Option<Pointer>, Error> {
        for before in manifest.staged_after..last {
            let pointer = self.pointer(before + 1).await?;
            if pointer.release == manifest.release {
                return Ok(Some(pointer));
            }
        }
        Ok(None)
    }

    async fn pointer(&self, number: u64) -> Result<Pointer, Error> {
        let path = pointer_path(number);
        match format::read::<Pointer>(&self.store, &path).await? {
            Some((pointer, _))
                if pointer.number == number && check_id(&pointer.release).is_ok() =>
            {
                Ok(pointer)
            }
            Some(_) => Err(Error::corrupt(path, "has a wrong number or release id")),
            None => Err(Error::corrupt(path, "is missing")),
        }
    }

    /// The number of the current pointer; 0 when nothing is published.
    async fn last_number(&self) -> Result<u64, Error> {
        let mut listing = self.store.list(Some(&"history".into()));
        let mut last = 0;
        while let Some(object) = listing.try_next().await? {
            let number = object
                .location
                .filename()
                .and_then(|name| name.strip_suffix(".json"));
            last = last.max(number.and_then(|number| number.parse().ok()).unwrap_or(0));
        }
        Ok(last)
    }

    async fn update_link(&self) -> Result<(), Error> {
        #[cfg(unix)]
        if let Some(folder) = &self.folder {
            let lock = super::folder::LinkLock::acquire(folder).await?;
            if let Some(current) = self.current().await? {
                lock.point_at(["releases", &current.release].iter().collect())
                    .await?;
            }
        }
        Ok(())
    }
}

fn refuse_newer(current: Option<&Pointer>, is_newer: IsNewer<'_>) -> Result<(), Error> {
    match current {
        Some(current) if is_newer(current) => Err(Error::superseded(&current.release)),
        _ => Ok(()),
    }
}

async fn in_parallel(work: Vec<impl Future<Output = Result<(), Error>>>) -> Result<(), Error> {
    stream::iter(work)
        .buffer_unordered(PARALLEL_FILES)
        .try_collect()
        .await
}

fn manifest_path(release: &str) -> Path {
    format!("manifests/{release}.json").into()
}

/// Padded, so that a listing is in order.
fn pointer_path(number: u64) -> Path {
    format!("history/{number:012}.json").into()
}

/// Parsed rather than converted, which would percent-encode some names.
fn file_path(release: &str, name: &str) -> Result<Path, Error> {
    Path::parse(format!("releases/{release}/{name}"))
        .map_err(|error| Error::invalid(error.to_string()))
}

fn lost_every_race() -> Error {
    Error::conflict(format!(
        "other writers moved the pointer first, {MAX_RACES} times; try again"
    ))
}
