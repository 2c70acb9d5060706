//! What can be told about a job's local files without freezing them.

use std::{collections::BTreeSet, fs::File, io::Read, path::Path};

use tower_ballast::policy::{Problem, reading::Problems};

use crate::{
    blobs::digest_file,
    error::{At, Error, Result},
    files::{CLUTTER, list},
    inputs::{Item, MAX_ITEM_BYTES, changed},
    job::{self, Input, Job, Source, Spec},
};

impl Job {
    /// Every mistake in a job file and in the local files that it names. It uses no network.
    pub fn check(path: impl AsRef<Path>) -> Vec<Problem> {
        let mut problems = Problems::default();
        if let Some(spec) = job::read_file(path.as_ref(), &mut problems) {
            local_files(&spec, path.as_ref(), &mut problems);
        }
        problems
            .finish()
            .unwrap_or_else(|error| error.problems().to_vec())
    }
}

fn local_files(job: &Spec, file: &Path, problems: &mut Problems) {
    let mut report = |problem: Problem| problems.push(problem.in_file(file, None));
    for path in job
        .steps
        .values()
        .flat_map(|step| &step.code)
        .collect::<BTreeSet<_>>()
    {
        if let Err(error) = list(&job.folder.join(path), &job.folder, CLUTTER) {
            report(Problem::error(format!("code `{path}`: {error}")));
        }
    }
    if let Err(error) = job.require_lock_files() {
        report(Problem::error(error.to_string()));
    }
    let used: BTreeSet<_> = job.steps.values().flat_map(|step| &step.inputs).collect();
    for (name, input) in &job.inputs {
        let label = input.label(name);
        if !job.steps.is_empty() && !used.contains(name) {
            report(Problem::warning(format!(
                "{label} is in no step's `inputs`"
            )));
        }
        let Some((path, within)) = input.source.place(&job.folder) else {
            continue;
        };
        // Data is often absent where job files are checked.
        if !input.stac && path.symlink_metadata().is_err() {
            report(Problem::warning(format!(
                "{label}: {} is missing, and a run would be refused",
                input.source
            )));
        } else if let Err(error) = check_input(input, &path, within) {
            report(Problem::error(format!("{label}: {error}")));
        }
    }
}

fn check_input(input: &Input, path: &Path, within: &Path) -> Result<()> {
    list(path, within, &[])?;
    if let Some(wanted) = input.sha256.as_ref().filter(|_| path.is_file()) {
        let found = digest_file(path)?.sha256;
        if found != *wanted {
            return Err(changed(&input.source, &found, wanted));
        }
    }
    if input.stac {
        check_item(&input.source, path)
    } else {
        Ok(())
    }
}

fn check_item(source: &Source, path: &Path) -> Result<()> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_ITEM_BYTES + 1).read_to_end(&mut bytes))
        .at(path)?;
    Item::check_size(bytes.len() as u64)?;
    Item::parse(&bytes, source)
        .map(drop)
        .map_err(Error::refused)
}
