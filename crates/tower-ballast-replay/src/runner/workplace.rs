//! An attempt's folder: what goes in before it, and what is taken out afterwards.

use std::{collections::BTreeMap, fs, path::Path, sync::Arc};

use super::session::Session;
use crate::{
    Attempt,
    blobs::{Blobs, Contents, Originals, blocking, create_parent},
    error::{At, Error, Result},
    files::{Listing, join, list},
    job::{Step, StepEffect, Target},
};

impl Session<'_> {
    pub(super) fn numbered_attempt(&self, step: &str, number: u32) -> Attempt {
        self.named_attempt(step, &number.to_string())
    }

    /// The attempt whose logs are in the step's folder `name`.
    pub(super) fn named_attempt(&self, step: &str, name: &str) -> Attempt {
        let job = &self.plan.job;
        let logs = self.runner.step_folder(&self.id, step).join(name);
        let id = format!("{}.{step}.{name}", self.id);
        let owned = |(name, value): (&str, &str)| (name.to_owned(), value.to_owned());
        let secrets: BTreeMap<_, _> = job.secrets_in(&self.runner.env).map(owned).collect();
        let mut env = self.plan.env.clone();
        env.retain(|name, _| !secrets.contains_key(name));
        let told = [
            ("BALLAST_RUN_ID", self.id.as_str()),
            ("BALLAST_STEP", step),
            ("BALLAST_ATTEMPT", &id),
        ];
        env.extend(told.map(owned));
        Attempt {
            id,
            run_id: self.id.clone(),
            step: step.into(),
            folder: logs.join("work"),
            logs,
            env,
            secrets,
            leaders: Arc::clone(&self.leaders),
            timeout: job.steps[step].timeout,
            resources: job.steps[step].resources.unwrap_or_default(),
        }
    }

    /// Makes the attempt's folder, with `contents` in it.
    pub(super) async fn stage(&self, attempt: &Attempt, mut contents: Contents) -> Result<()> {
        let step = &self.plan.job.steps[attempt.step()];
        let is_folder = |name: &&String| {
            self.plan
                .inputs
                .get(*name)
                .is_none_or(|frozen| frozen.files.is_empty())
        };
        let folders = step.inputs.iter().chain(&step.after).filter(is_folder);
        let folders = folders.map(|name| join("in", name));
        (contents.empty_folders).extend(folders.chain(["in".into(), "out".into()]));
        let outputs = step.outputs.iter().map(|name| attempt.output(name));
        let outputs: Vec<_> = outputs.collect();
        let (blobs, folder) = (self.runner.blobs.clone(), attempt.folder.clone());
        blocking(move || {
            blobs.export(&contents, &folder)?;
            outputs.iter().try_for_each(|output| create_parent(output))
        })
        .await
    }

    /// Snapshots the declared outputs, and names what else is in `out/`. A missing one is `Refused`.
    pub(super) async fn collect(&self, attempt: &Attempt) -> Result<(Contents, Vec<String>)> {
        let step = self.plan.job.steps[attempt.step()].clone();
        let (blobs, folder) = (self.runner.blobs.clone(), attempt.folder.clone());
        let to_folder = matches!(self.plan.job.publish, Some(Target::Folder(_)));
        blocking(move || {
            let outputs = snapshot_outputs(&blobs, &step, &folder, to_folder)?;
            Ok((outputs, unlisted(&step, &folder.join("out"))?))
        })
        .await
    }

    /// Masks an attempt's logs, and removes the copies that it has no more use for. One that stays costs only space.
    pub(super) async fn tidy(&self, attempt: &Attempt, keep_evidence: bool) {
        self.scrub_logs(attempt).await;
        let spent = match keep_evidence {
            true => attempt.folder.join("in"),
            false => attempt.folder.clone(),
        };
        let _ = tokio::fs::remove_dir_all(spent).await;
    }
}

fn snapshot_outputs(
    blobs: &Blobs,
    step: &Step,
    folder: &Path,
    to_folder: bool,
) -> Result<Contents> {
    let within = folder.canonicalize().unwrap_or_else(|_| folder.into());
    let mut all = Listing::default();
    for output in &step.outputs {
        let about = |error: Error| error.about(format_args!("output `{output}`"));
        let checked = |name: &str| match name.contains(char::is_control) {
            true => Err(about(Error::refused(format_args!(
                "{name:?} has a control character"
            )))),
            false => Ok(join(output, name)),
        };
        let found = list(&folder.join("out").join(output), &within, &[]).map_err(about)?;
        for (name, path) in found.files {
            let name = checked(&name)?;
            if to_folder && is_reserved(&name) {
                return Err(Error::refused(format_args!(
                    "output `{name}` cannot be published to a folder, as its name ends in `#` and digits; rename it"
                )));
            }
            all.files.push((name, path));
        }
        for name in found.empty_folders {
            all.empty_folders.push(checked(&name)?);
        }
    }
    // After a crash, a person may have to put an irreversible step's outputs right, in place.
    let originals = match step.effect {
        StepEffect::Irreversible => Originals::Stay,
        _ => Originals::Go,
    };
    all.hashed(|paths| blobs.put_files(paths, originals))
}

/// The files and folders in `out` that are no output, and neither hold one nor lie in one.
fn unlisted(step: &Step, out: &Path) -> Result<Vec<String>> {
    let (mut found, mut open) = (Vec::new(), vec![String::new()]);
    while let Some(folder) = open.pop() {
        for entry in fs::read_dir(out.join(&folder)).into_iter().flatten() {
            let name = join(&folder, &entry.at(out)?.file_name().to_string_lossy());
            match step
                .outputs
                .iter()
                .any(|it| Path::new(it).starts_with(&name))
            {
                true if step.outputs.contains(&name) => {}
                true => open.push(name),
                false => found.push(name),
            }
        }
    }
    found.sort();
    Ok(found)
}

/// A folder of releases keeps such names for its unfinished writes, so no resume could publish them.
fn is_reserved(name: &str) -> bool {
    let file = name.rsplit('/').next().unwrap_or(name);
    file.split_once('#')
        .is_some_and(|(_, end)| !end.is_empty() && end.bytes().all(|byte| byte.is_ascii_digit()))
}
