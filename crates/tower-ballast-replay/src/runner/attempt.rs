//! One attempt: a fresh folder, the step itself, and its outputs.

use std::{collections::BTreeMap, fs, path::Path};

use tracing::Instrument;

use super::session::Session;
use crate::{
    Attempt, Exit,
    blobs::{Blobs, Tree, blocking, create_parent},
    error::{At, Error, ErrorKind, Result},
    exec::TEMPFAIL,
    inputs::{files, join},
    job::{Action, Step, Target},
    provenance::trace,
    record::{Category, Cause, Event, Finish},
};

/// How an attempt failed.
struct Fault {
    category: Category,
    message: String,
    may_have_run: bool,
}

impl Fault {
    fn before_start(category: Category, message: impl ToString) -> Self {
        Self {
            category,
            message: message.to_string(),
            may_have_run: false,
        }
    }

    fn after_start(category: Category, message: impl ToString) -> Self {
        Self {
            category,
            message: message.to_string(),
            may_have_run: true,
        }
    }
}

/// Separates a refusal, which is the attempt's fault, from an outage, which is the runner's.
pub(super) fn refusal<T>(result: Result<T>) -> Result<Result<T, Error>> {
    match result {
        Err(error) if error.kind() != ErrorKind::Refused => Err(error),
        result => Ok(result),
    }
}

impl Session<'_> {
    /// Makes and records one attempt, and gives its cause of failure if it has one.
    pub(super) async fn attempt(&self, name: &str, tier: u8) -> Result<Option<Cause>> {
        let number = self.record().step(name).attempts + 1;
        let attempt = self.attempt_in(name, &self.runner.attempt_folder(&self.id, name, number));
        let span = trace::attempt_span(name, number, tier);
        let mut events = vec![Event::AttemptStarted {
            step: name.into(),
            number,
            tier,
        }];
        let ended = match self
            .prepare(&attempt, tier)
            .instrument(span.clone())
            .await?
        {
            Some(fault) => Err(fault),
            None => {
                // Stored first: from here on, a crash means that the step may have run.
                self.note(std::mem::take(&mut events)).await?;
                self.perform(&attempt).instrument(span.clone()).await?
            }
        };
        let (cause, spent) = match ended {
            Ok(outputs) => {
                events.push(Event::StepFinished {
                    step: name.into(),
                    outputs,
                    how: Finish::Ran,
                });
                (None, attempt.folder)
            }
            Err(Fault {
                category,
                message,
                may_have_run,
            }) => {
                let cause = Cause::new(category, Some(name), message);
                trace::fail(&span, &cause);
                events.push(Event::AttemptFailed {
                    step: name.into(),
                    cause: cause.clone(),
                    may_have_run,
                });
                (Some(cause), attempt.folder.join("in"))
            }
        };
        self.note(events).await?;
        // These are copies of snapshots, so one that stays behind costs only space.
        let _ = tokio::fs::remove_dir_all(spent).await;
        Ok(cause)
    }

    pub(super) fn attempt_in(&self, step: &str, logs: &Path) -> Attempt {
        let secrets = self
            .plan
            .job
            .secrets
            .iter()
            .filter_map(|name| self.runner.env.get_key_value(name));
        let env: BTreeMap<_, _> = self
            .plan
            .env
            .iter()
            .chain(secrets)
            .map(|(name, value)| (name.clone(), value.clone()))
            .collect();
        Attempt {
            run_id: self.id.clone(),
            step: step.into(),
            folder: logs.join("work"),
            logs: logs.into(),
            env,
        }
    }

    async fn prepare(&self, attempt: &Attempt, tier: u8) -> Result<Option<Fault>> {
        if let Err(denied) = refusal(self.runner.check_consent(&self.plan.job).await)? {
            return Ok(Some(Fault::before_start(Category::Refused, denied)));
        }
        if tier == 2 {
            let freezer = self.runner.freezer(&self.plan.job.folder);
            for (label, frozen) in self.plan.pinned(Some(attempt.step())) {
                if let Err(mismatch) = refusal(freezer.restore(frozen, true).await)? {
                    return Ok(Some(Fault::before_start(
                        Category::CorruptInput,
                        mismatch.about(label),
                    )));
                }
            }
        }
        let step = &self.plan.job.steps[attempt.step()];
        let mut tree = self.plan.code_of(attempt.step());
        for input in &step.inputs {
            tree.extend(self.plan.inputs[input].under(&join("in", input)));
        }
        for earlier in &step.after {
            tree.extend(self.record().outputs_under("in", earlier));
        }
        let staged = refusal(self.stage(attempt, tree).await)?;
        Ok(staged
            .err()
            .map(|damage| Fault::before_start(Category::CorruptInput, damage)))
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
        let folders: Vec<_> = step
            .inputs
            .iter()
            .chain(&step.after)
            .filter(is_folder)
            .map(|name| attempt.input(name))
            .collect();
        let outputs: Vec<_> = step
            .outputs
            .iter()
            .map(|name| attempt.output(name))
            .collect();
        let (blobs, folder) = (self.runner.blobs.clone(), attempt.folder.clone());
        blocking(move || {
            if folder.exists() {
                fs::remove_dir_all(&folder).at(&folder)?;
            }
            for folder in folders
                .iter()
                .chain([&folder.join("in"), &folder.join("out")])
            {
                fs::create_dir_all(folder).at(folder)?;
            }
            outputs
                .iter()
                .try_for_each(|output| create_parent(output))?;
            blobs.export(&tree, &folder)
        })
        .await
    }

    async fn perform(&self, attempt: &Attempt) -> Result<Result<Tree, Fault>> {
        let step = &self.plan.job.steps[attempt.step()];
        let work = async {
            match &step.action {
                Action::Run(command) => self.runner.executor.execute(command, attempt).await,
                Action::Call(name) => self.runner.functions[name].call(attempt).await,
            }
        };
        let fault = match tokio::time::timeout(step.timeout, work).await {
            Ok(Exit::Code(0)) => {
                let outputs = refusal(self.collect(attempt).await)?;
                return Ok(
                    outputs.map_err(|error| Fault::after_start(Category::Deterministic, error))
                );
            }
            Ok(Exit::Code(code)) => {
                let listed = code == TEMPFAIL || step.retry.exit_codes.contains(&code);
                let category = if listed {
                    Category::Transient
                } else {
                    Category::Deterministic
                };
                Fault::after_start(category, format_args!("exited with {code}"))
            }
            Ok(Exit::Signal(signal)) => {
                Fault::after_start(Category::Killed, format_args!("killed by signal {signal}"))
            }
            Ok(Exit::Lost(why)) => {
                Fault::after_start(Category::LostRunner, format_args!("lost: {why}"))
            }
            Ok(Exit::NotStarted(why)) => {
                Fault::before_start(Category::Deterministic, format_args!("cannot start {why}"))
            }
            Err(_) => Fault::after_start(
                Category::Timeout,
                format_args!("timed out after {:?}", step.timeout),
            ),
        };
        Ok(Err(fault))
    }

    /// Snapshots the declared outputs. A missing one is `Refused`.
    pub(super) async fn collect(&self, attempt: &Attempt) -> Result<Tree> {
        let (blobs, step) = (
            self.runner.blobs.clone(),
            self.plan.job.steps[attempt.step()].clone(),
        );
        let folder = attempt.folder.clone();
        let outputs = blocking(move || snapshot_outputs(&blobs, &step, &folder)).await?;
        // The store of a folder keeps such names for its unfinished writes, so no resume could publish them.
        let is_reserved = |name: &&String| {
            let file = name.rsplit('/').next().unwrap_or(name);
            file.split_once('#').is_some_and(|(_, end)| {
                !end.is_empty() && end.bytes().all(|byte| byte.is_ascii_digit())
            })
        };
        match (&self.plan.job.publish, outputs.keys().find(is_reserved)) {
            (Some(Target::Folder(_)), Some(name)) => Err(Error::refused(format_args!(
                "output `{name}` cannot be published to a folder, as its name ends in `#` and digits; rename it"
            ))),
            _ => Ok(outputs),
        }
    }
}

fn snapshot_outputs(blobs: &Blobs, step: &Step, folder: &Path) -> Result<Tree> {
    let within = folder.canonicalize().unwrap_or_else(|_| folder.into());
    let mut tree = Tree::new();
    for output in &step.outputs {
        let about = |error: Error| error.about(format_args!("output `{output}`"));
        for (name, path) in files(&folder.join("out").join(output), &within).map_err(about)? {
            if name.contains(char::is_control) {
                return Err(about(Error::refused(format_args!(
                    "{name:?} has a control character"
                ))));
            }
            tree.insert(join(output, &name), blobs.put_file(&path).map_err(about)?);
        }
    }
    Ok(tree)
}
