//! Cleaning up: retiring old runs, and removing the files that no run needs.
//!
//! A run is retired in its journal before any file of it goes, so a clean-up that is killed leaves
//! no run half there, and the next one finishes the work.

mod choice;

use std::{
    collections::{BTreeMap, HashSet},
    fmt, fs,
    path::{Path, PathBuf},
    time::Duration,
};

use serde::Serialize;
use tower_ballast_store::runs::Filter;

use self::choice::Choice;
use super::{Runner, session::Session};
use crate::{
    blobs::{INCOMING, blocking, digest_file, is_sha256},
    error::{At, Error, Result},
    files::remove_folder,
    job::Target,
    provenance::attestation,
    record::{Event, Record},
};

/// A download that has written nothing for this long has no runner.
const ABANDONED: Duration = Duration::from_hours(1);

/// How much [`Runner::gc`] removes. By default, only what no run needs.
#[derive(Debug, Clone, Default)]
pub struct Cleanup {
    keep: Option<usize>,
    dry_run: bool,
}

impl Cleanup {
    /// Also retires the runs of each publish target that are older than its newest `releases`.
    ///
    /// The current release stays, with the one that a rollback would restore, and so does every run
    /// that has not ended or awaits a person. A failed or paused run stays until a later one has
    /// completed. A target that cannot be read keeps all of its runs,
    /// and the report names it.
    #[must_use]
    pub fn keep(mut self, releases: usize) -> Self {
        self.keep = Some(releases);
        self
    }

    /// Only reports what would go.
    #[must_use]
    pub fn dry_run(mut self, dry_run: bool) -> Self {
        self.dry_run = dry_run;
        self
    }
}

/// What [`Runner::gc`] removed, or would remove.
#[derive(Debug, Clone, Serialize)]
pub struct Cleaned {
    removed_runs: Vec<String>,
    /// Old enough to go, but it or a replay of it has not ended or awaits a person.
    waiting_runs: Vec<String>,
    /// Why each could not be read. Nothing of their runs was removed.
    unreadable_targets: BTreeMap<String, String>,
    freed_bytes: u64,
    dry_run: bool,
}

impl Cleaned {
    /// The runs and replays that were retired.
    pub fn removed_runs(&self) -> &[String] {
        &self.removed_runs
    }

    /// The total size of the files.
    pub fn freed_bytes(&self) -> u64 {
        self.freed_bytes
    }
}

impl fmt::Display for Cleaned {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (retired, freed) = match self.dry_run {
            true => ("would retire", "would free"),
            false => ("retired", "freed"),
        };
        for id in &self.removed_runs {
            writeln!(f, "{retired} {id}")?;
        }
        for id in &self.waiting_runs {
            writeln!(
                f,
                "kept {id}: it or a replay of it has not ended, or awaits a person"
            )?;
        }
        for (target, why) in &self.unreadable_targets {
            writeln!(f, "kept the runs of {target}, which cannot be read: {why}")?;
        }
        let mebibytes = self.freed_bytes as f64 / f64::from(1 << 20);
        write!(f, "{freed} {} bytes ({mebibytes:.1} MiB)", self.freed_bytes)
    }
}

impl Runner {
    /// Frees space. It is safe beside running jobs, which wait for it before they record an output.
    pub async fn gc(&self, cleanup: Cleanup) -> Result<Cleaned> {
        let lock = self.own_snapshots().await?;
        let listed = self.runs.list(Filter::default(), u32::MAX).await?;
        let ids: Vec<_> = listed.into_iter().map(|run| run.id).collect();
        self.check_folder_is_ours(&ids)?;
        let Choice {
            retire: removed_runs,
            waiting: waiting_runs,
            unreadable: mut unreadable_targets,
        } = match cleanup.keep {
            Some(keep) => self.choose(&ids, keep).await?,
            None => Choice::default(),
        };
        let retiring: HashSet<_> = removed_runs.iter().collect();
        let (mut needed, mut retired) = (HashSet::new(), Vec::new());
        // Newest first, so that no replay outlasts its original.
        for id in &ids {
            if retiring.contains(id) && !cleanup.dry_run {
                let session = Session::open(self, id).await?;
                session.finish(Box::pin(session.retire())).await?;
            }
            let record = self.load(id).await?;
            match record.retired || retiring.contains(id) {
                true => retired.push(id),
                false => needed.extend(self.snapshots_of(&record)),
            }
        }
        let runner = self.clone();
        let mut freed_bytes = blocking(move || {
            let _held = lock;
            remove(runner.unneeded(&needed), cleanup.dry_run)
        })
        .await?;
        for id in retired {
            if let Some((target, why)) = self.out_of_reach(id).await? {
                unreadable_targets.insert(target.to_string(), why.to_string());
                continue;
            }
            let removed = self.remove_files_of(id, cleanup.dry_run).await;
            freed_bytes += removed.map_err(|error| error.about(format_args!("run {id}")))?;
        }
        Ok(Cleaned {
            removed_runs,
            waiting_runs,
            unreadable_targets,
            freed_bytes,
            dry_run: cleanup.dry_run,
        })
    }

    /// Seen from the wrong store, every snapshot would seem unneeded.
    fn check_folder_is_ours(&self, ids: &[String]) -> Result<()> {
        let ours: HashSet<_> = ids.iter().map(|id| self.run_folder(id)).collect();
        let mut folders = children(&self.folder.join("runs"));
        match folders.find(|folder| folder.is_dir() && !ours.contains(folder)) {
            Some(stranger) => Err(Error::refused(format_args!(
                "{} is of a run that this store does not know, so nothing tells which snapshots it needs; \
                 name the right store, and give each store a jobs folder of its own",
                stranger.display()
            ))),
            None => Ok(()),
        }
    }

    fn snapshots_of(&self, record: &Record) -> Vec<String> {
        let frozen = record.plan.inputs.values().chain(record.plan.code.values());
        let frozen = frozen.flat_map(|frozen| frozen.under(""));
        let published = record.publication.iter().flat_map(|it| it.manifest.clone());
        let named = frozen.chain(record.all_outputs()).chain(published);
        // A run that is publishing has a snapshot of this, which its journal does not name yet.
        let statement = self.run_folder(&record.id).join(attestation::OWN_FILE);
        let blobs = named
            .map(|(_, blob)| blob)
            .chain(digest_file(&statement).ok());
        blobs.map(|blob| blob.sha256).collect()
    }

    fn unneeded(&self, needed: &HashSet<String>) -> Vec<PathBuf> {
        let is_unneeded = |path: &PathBuf| {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            is_sha256(&name) && !needed.contains(&*name)
        };
        let is_abandoned = |path: &PathBuf| {
            let written = path.metadata().and_then(|found| found.modified());
            written.is_ok_and(|time| time.elapsed().is_ok_and(|age| age > ABANDONED))
        };
        let snapshots = children(&self.blobs.root).flat_map(|folder| children(&folder));
        snapshots
            .filter(is_unneeded)
            .chain(children(&self.blobs.root.join(INCOMING)).filter(is_abandoned))
            .chain(self.cache.useless(|blob| needed.contains(&blob.sha256)))
            .collect()
    }

    /// The target on which a retired run may have files left, and why it cannot be read now.
    async fn out_of_reach(&self, id: &str) -> Result<Option<(Target, Error)>> {
        if !self.run_folder(id).join(attestation::OWN_FILE).exists() {
            return Ok(None);
        }
        let record = self.load(id).await?;
        let original = self.original_of(&record).await?.unwrap_or(record);
        let Some(target) = self.target(&original) else {
            return Ok(None);
        };
        let read = self
            .read_target(&target, original.publication.is_some())
            .await;
        Ok(read.err().map(|why| (target, why)))
    }

    /// The attestation is written before anything is published, so it goes last and marks work left.
    async fn remove_files_of(&self, id: &str, dry_run: bool) -> Result<u64> {
        let folder = self.run_folder(id);
        let mut freed = 0;
        if folder.join(attestation::OWN_FILE).exists() {
            let record = self.load(id).await?;
            let in_place = |target: &Target| !matches!(target, Target::Lakefs { .. });
            if let Some(bundle) = self
                .bundle(&record)
                .filter(|bundle| in_place(&bundle.target))
            {
                freed = bundle.manifest.values().map(|blob| blob.size).sum();
            }
            if let Some(target) = self.target(&record).filter(|_| !dry_run) {
                self.remotes
                    .remove(&target, id, record.replay.is_some())
                    .await?;
            }
        }
        let own = ["steps", "outputs", attestation::OWN_FILE].map(|name| folder.join(name));
        Ok(freed + blocking(move || remove(own.into(), dry_run)).await?)
    }
}

impl Session<'_> {
    async fn retire(&self) -> Result<()> {
        if choice::is_waiting(&self.record()) {
            return Err(Error::refused("it was taken up meanwhile; try again"));
        }
        self.audit("retire", "", None).await?;
        self.note([Event::Retired]).await
    }
}

fn children(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|entry| entry.path())
}

/// Removes files and folders in order, and gives their size. No link is followed.
fn remove(paths: Vec<PathBuf>, dry_run: bool) -> Result<u64> {
    let mut freed = 0;
    for path in paths {
        let Ok(found) = path.symlink_metadata() else {
            continue;
        };
        let mut open = vec![path.clone()];
        while let Some(next) = open.pop() {
            match next.symlink_metadata() {
                Ok(inner) if inner.is_dir() => open.extend(children(&next)),
                inner => freed += inner.map_or(0, |file| file.len()),
            }
        }
        match found.is_dir() {
            _ if dry_run => {}
            true => remove_folder(&path)?,
            false => fs::remove_file(&path).at(&path)?,
        }
    }
    Ok(freed)
}
