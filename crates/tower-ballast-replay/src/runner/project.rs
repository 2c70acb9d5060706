//! Where a run's project is now. A journal has absolute paths, and a project may be moved or copied.

use std::path::{Path, PathBuf};

use super::Runner;
use crate::{
    error::{Error, Result},
    job::{Source, Spec, Target},
    record::Record,
    remote::Bundle,
};

impl Runner {
    /// The job's folder. If it has gone somewhere together with the runner's folder, the new place.
    pub(super) fn job_folder(&self, record: &Record) -> PathBuf {
        let job = &record.plan.job;
        let now = self
            .folder
            .canonicalize()
            .unwrap_or_else(|_| self.folder.clone());
        let is_gone = !job.folder.exists();
        // Each pair of roots is a guess at what was moved, and whereto.
        let moved = |old_root: &Path, new_root: &Path| {
            let then = old_root.join(now.strip_prefix(new_root).ok()?);
            let below = job.folder.strip_prefix(old_root).ok()?;
            let guess: PathBuf = new_root.components().chain(below.components()).collect();
            let fits = match &record.origin.jobs_folder {
                Some(recorded) => {
                    *recorded == then && (holds(&guess, job) || (is_gone && guess.is_dir()))
                }
                // Format 1 did not record it, but a copy leaves the run in the old place too.
                None => {
                    (is_gone || then.join("runs").join(record.original_id()).exists())
                        && holds(&guess, job)
                }
            };
            fits.then_some(guess)
        };
        let mut new_roots = now.ancestors().skip(1);
        new_roots
            .find_map(|new| job.folder.ancestors().find_map(|old| moved(old, new)))
            .unwrap_or_else(|| job.folder.clone())
    }

    /// Where the job publishes now. A folder within the job's own follows it.
    pub(super) fn job_target(&self, record: &Record) -> Option<Target> {
        let job = &record.plan.job;
        match published_within(job) {
            Some(below) => Some(Target::Folder(self.job_folder(record).join(below))),
            None => job.publish.clone(),
        }
    }

    /// The same for this very run, since a replay has a place of its own.
    pub(crate) fn target(&self, record: &Record) -> Option<Target> {
        let target = self.job_target(record)?;
        Some(match record.replay {
            Some(_) => target.for_replay(&record.id),
            None => target,
        })
    }

    /// What a run published, and where that is now.
    pub(crate) fn bundle<'a>(&self, record: &'a Record) -> Option<Bundle<'a>> {
        let publication = record.publication.as_ref()?;
        let target = self.target(record)?;
        Some(Bundle {
            id: &record.id,
            location: match &target {
                Target::Folder(_) => format!("{target}/releases/{}", record.id),
                _ => publication.location.clone(),
            },
            target,
            manifest: &publication.manifest,
        })
    }

    /// Publishing would otherwise bring back a folder that was moved away.
    pub(super) fn require_project(&self, record: &Record) -> Result<()> {
        let job = &record.plan.job;
        if published_within(job).is_none() || self.job_folder(record).is_dir() {
            return Ok(());
        }
        Err(Error::refused(format_args!(
            "it publishes within {}, which is gone and did not move together with {}; \
             leave a symbolic link there to the project's new place",
            job.folder.display(),
            self.folder.display()
        )))
    }
}

fn published_within(job: &Spec) -> Option<&Path> {
    match &job.publish {
        Some(Target::Folder(folder)) => folder.strip_prefix(&job.folder).ok(),
        _ => None,
    }
}

/// Whether a folder has the job's file or, for a job that was given as text, anything that it names.
fn holds(folder: &Path, job: &Spec) -> bool {
    let has = |path: &Path| folder.join(path).exists();
    if let Some(name) = job.file.as_deref().and_then(Path::file_name) {
        return has(name.as_ref())
            || published_within(job).is_some_and(|to| has(&to.join("history")));
    }
    let inputs = job.inputs.values().filter_map(|input| match &input.source {
        Source::Path(path) => Some(path),
        _ => None,
    });
    let code = job.steps.values().flat_map(|step| &step.code);
    let mut named = inputs
        .chain(code)
        .map(Path::new)
        .chain(published_within(job));
    named.any(has)
}
