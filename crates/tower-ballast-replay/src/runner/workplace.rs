//! An attempt's folder: what goes in before it, and what is taken out afterwards.

use std::{fs, path::Path};

use super::session::Session;
use crate::{
    Attempt,
    blobs::{Blobs, Originals, Tree, blocking, create_parent},
    error::{At, Error, Result},
    files::{files, join},
    job::{Step, StepEffect, Target},
};

impl Session<'_> {
    pub(super) fn numbered_attempt(&self, step: &str, number: u32) -> Attempt {
        self.named_attempt(step, &number.to_string())
    }

    /// The attempt whose logs are in the step's folder `name`.
    pub(super) fn named_attempt(&self, step: &str, name: &str) -> Attempt {
        let (job, logs) = (
            &self.plan.job,
            self.runner.step_folder(&self.id, step).join(name),
        );
        let secrets = job.secrets.iter();
        let secrets = secrets.filter_map(|name| self.runner.env.get_key_value(name));
        let secrets = secrets.map(|(name, value)| (name.clone(), value.clone()));
        let mut attempt = Attempt {
            id: format!("{}.{step}.{name}", self.id),
            run_id: self.id.clone(),
            step: step.into(),
            folder: logs.join("work"),
            logs,
            env: self.plan.env.clone(),
            secrets: secrets.collect(),
            timeout: job.steps[step].timeout,
            resources: job.steps[step].resources.unwrap_or_default(),
        };
        attempt
            .env
            .retain(|name, _| !attempt.secrets.contains_key(name));
        attempt
    }

    /// A step's code and inputs, and the outputs of the steps that it comes after.
    pub(super) fn files_for(&self, name: &str) -> Tree {
        let step = &self.plan.job.steps[name];
        let mut tree = self.plan.code_of(name);
        for input in &step.inputs {
            tree.extend(self.plan.inputs[input].under(&join("in", input)));
        }
        for earlier in &step.after {
            tree.extend(self.record().outputs_under("in", earlier));
        }
        tree
    }

    /// Makes the attempt's folder, with `tree` in it.
    pub(super) async fn stage(&self, attempt: &Attempt, tree: Tree) -> Result<()> {
        let step = &self.plan.job.steps[attempt.step()];
        let is_folder = |name: &&String| {
            self.plan
                .inputs
                .get(*name)
                .is_none_or(|frozen| frozen.files.is_empty())
        };
        let folders = step.inputs.iter().chain(&step.after).filter(is_folder);
        let folders: Vec<_> = folders
            .map(|name| attempt.input(name))
            .chain(["in", "out"].map(|name| attempt.folder.join(name)))
            .collect();
        let outputs = step.outputs.iter().map(|name| attempt.output(name));
        let outputs: Vec<_> = outputs.collect();
        let (blobs, folder) = (self.runner.blobs.clone(), attempt.folder.clone());
        blocking(move || {
            blobs.export(&tree, &folder)?;
            for folder in &folders {
                fs::create_dir_all(folder).at(folder)?;
            }
            outputs.iter().try_for_each(|output| create_parent(output))
        })
        .await
    }

    /// Snapshots the declared outputs. A missing one is `Refused`.
    pub(super) async fn collect(&self, attempt: &Attempt) -> Result<Tree> {
        let step = self.plan.job.steps[attempt.step()].clone();
        let (blobs, folder) = (self.runner.blobs.clone(), attempt.folder.clone());
        let to_folder = matches!(self.plan.job.publish, Some(Target::Folder(_)));
        blocking(move || snapshot_outputs(&blobs, &step, &folder, to_folder)).await
    }

    /// Removes the copies that an attempt has no more use for. One that stays costs only space.
    pub(super) async fn tidy(&self, attempt: &Attempt, keep_evidence: bool) {
        let spent = match keep_evidence {
            true => attempt.folder.join("in"),
            false => attempt.folder.clone(),
        };
        let _ = tokio::fs::remove_dir_all(spent).await;
    }
}

fn snapshot_outputs(blobs: &Blobs, step: &Step, folder: &Path, to_folder: bool) -> Result<Tree> {
    let within = folder.canonicalize().unwrap_or_else(|_| folder.into());
    let (mut names, mut paths) = (Vec::new(), Vec::new());
    for output in &step.outputs {
        let about = |error: Error| error.about(format_args!("output `{output}`"));
        for (name, path) in files(&folder.join("out").join(output), &within).map_err(about)? {
            if name.contains(char::is_control) {
                return Err(about(Error::refused(format_args!(
                    "{name:?} has a control character"
                ))));
            }
            let name = join(output, &name);
            if to_folder && is_reserved(&name) {
                return Err(Error::refused(format_args!(
                    "output `{name}` cannot be published to a folder, as its name ends in `#` and digits; rename it"
                )));
            }
            names.push(name);
            paths.push(path);
        }
    }
    // After a crash, a person may have to put an irreversible step's outputs right, in place.
    let originals = match step.effect {
        StepEffect::Irreversible => Originals::Stay,
        _ => Originals::Go,
    };
    Ok(names
        .into_iter()
        .zip(blobs.put_files(&paths, originals)?)
        .collect())
}

/// A folder of releases keeps such names for its unfinished writes, so no resume could publish them.
fn is_reserved(name: &str) -> bool {
    let file = name.rsplit('/').next().unwrap_or(name);
    file.split_once('#')
        .is_some_and(|(_, end)| !end.is_empty() && end.bytes().all(|byte| byte.is_ascii_digit()))
}
