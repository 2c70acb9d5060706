//! Saying what a run would do and why, without running, fetching or recording anything.

use std::{collections::BTreeMap, fmt, path::Path, sync::Arc};

use serde::Serialize;
use tower_ballast_store::runs::Filter;

use super::Runner;
use crate::{
    Job,
    blobs::{Contents, blocking, digest_of, timeless},
    cache::{Cache, Made},
    environment::{Survey, differing},
    error::Result,
    files::{CLUTTER, list},
    inputs::{Frozen, Plan, changed},
    job::{Input, Source, Spec, StepEffect, Values},
    record::{Entry, Event, Finish, Origin, Record},
    text::{one_line, some_of},
};

/// What [`Runner::run`] would do. `Display` gives a line for each step, and `Serialize` the JSON of the command.
#[derive(Debug, Clone, Serialize)]
pub struct DryRun {
    job: String,
    params: Values,
    /// The run that the reasons compare with.
    compared_with: Option<String>,
    steps: Vec<Planned>,
    publishes_to: Option<String>,
}

#[derive(Debug, Clone, Serialize)]
struct Planned {
    name: String,
    effect: StepEffect,
    action: Action,
    why: String,
}

#[derive(Debug, Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
enum Action {
    Run,
    /// It is reused if what it is given turns out as before.
    Maybe,
    Reuse,
    Skip,
}

impl fmt::Display for DryRun {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "dry run of {}", self.job)?;
        for (name, value) in &self.params {
            write!(f, " {name}={}", one_line(value))?;
        }
        if let Some(run) = &self.compared_with {
            write!(f, ", compared with run {run}")?;
        }
        let width = self
            .steps
            .iter()
            .map(|step| step.name.chars().count())
            .max();
        for Planned {
            name, action, why, ..
        } in &self.steps
        {
            let action = format!("{action:?}").to_lowercase();
            write!(
                f,
                "\n  {action:<6} {name:<0$}  {1}",
                width.unwrap_or(0),
                one_line(why)
            )?;
        }
        match &self.publishes_to {
            Some(target) => write!(f, "\nwould publish to {}", one_line(target)),
            None => f.write_str("\nwould publish nothing"),
        }
    }
}

impl Runner {
    /// Says which steps a run would run or reuse, and why. It reads local files, and changes nothing.
    ///
    /// # Errors
    ///
    /// Those for which [`run`](Self::run) would not start, as far as they show without a network.
    pub async fn dry_run(&self, job: &Job) -> Result<DryRun> {
        let job = self.admit(job).await?;
        let earlier = self.latest_like(&job.redacted()).await?;
        let (runner, despite) = (self.clone(), self.overridden().await?);
        let (plan, dry_run) = blocking(move || runner.foresee(&job, earlier.as_ref())).await?;
        self.check_no_twin_unfinished(&plan, &despite).await?;
        Ok(dry_run)
    }

    /// The job's newest run with the same parameters, or else with any.
    async fn latest_like(&self, job: &Spec) -> Result<Option<Record>> {
        let runs = Filter {
            job: Some(&job.name),
            is_replay: Some(false),
            ..Filter::default()
        };
        let latest = match self.runs_of(job, runs, 1).await?.pop() {
            None => self.runs.list(runs, 1).await?.pop(),
            twin => twin,
        };
        match latest {
            Some(run) => self.find(&run.id).await,
            None => Ok(None),
        }
    }

    /// Plays the run out on a record that is never stored.
    fn foresee(&self, job: &Spec, earlier: Option<&Record>) -> Result<(Arc<Plan>, DryRun)> {
        let cache = self.cache.read_only();
        let hashing = (job.reuse && !self.fresh).then_some(&cache);
        let (mut inputs, mut code, mut unread) = (BTreeMap::new(), BTreeMap::new(), Vec::new());
        for (name, input) in &job.inputs {
            let frozen = foresee_input(job, name, input, hashing, earlier);
            let frozen = frozen.map_err(|error| error.about(input.label(name)))?;
            unread.extend(frozen.is_none().then_some(name));
            inputs.insert(name.clone(), frozen.unwrap_or_default());
        }
        for path in job.steps.values().flat_map(|step| &step.code) {
            if !code.contains_key(path) {
                let frozen = look_at(&Source::Path(path.clone()), &job.folder, CLUTTER, hashing);
                let frozen = frozen.map_err(|error| error.about(format_args!("code `{path}`")))?;
                code.insert(path.clone(), frozen.unwrap_or_default());
            }
        }
        let plan = Arc::new(Plan::new(job, &self.env, inputs, code));
        let opened = Event::Opened {
            plan: Arc::clone(&plan),
            namespace: String::new(),
            replay: None,
            origin: Origin::default(),
        };
        let mut foresight = Foresight {
            runner: self,
            survey: Survey::take(&plan, &job.folder, &cache, |name, _| job.folder.join(name)),
            record: Record::new("", Entry::now(opened))?,
            earlier,
            unread,
        };
        let wanted = self.until.as_deref().map(|last| job.upstream(last));
        let steps = job.ordered().map(|(name, step)| {
            let (action, why) = match &wanted {
                Some(wanted) if !wanted.contains(name) => {
                    (Action::Skip, "--until leaves it out".into())
                }
                _ => foresight.step(name),
            };
            Planned {
                name: name.into(),
                effect: step.effect,
                action,
                why,
            }
        });
        let target = job.publish.as_ref().filter(|_| wanted.is_none());
        let dry_run = DryRun {
            job: job.name.clone(),
            params: plan.job.params.clone(),
            compared_with: earlier
                .filter(|_| hashing.is_some())
                .map(|run| run.id.clone()),
            steps: steps.collect(),
            publishes_to: target.map(ToString::to_string),
        };
        Ok((plan, dry_run))
    }
}

/// A local source as freezing would find it. Without `hashing` it is only seen to be there.
fn look_at(
    source: &Source,
    job_folder: &Path,
    skip: &[&str],
    hashing: Option<&Cache>,
) -> Result<Option<Frozen>> {
    let Some((top, within)) = source.place(job_folder) else {
        return Ok(None);
    };
    let listing = list(&top, within, skip)?;
    let contents = hashing.map(|cache| listing.hashed(|paths| cache.digest_files(&top, paths)));
    Ok(contents
        .transpose()?
        .map(|contents| Frozen::local(source, contents)))
}

/// `None` if only fetching it would tell. A remote input is pinned, so the same address has the same content.
fn foresee_input(
    job: &Spec,
    name: &str,
    input: &Input,
    hashing: Option<&Cache>,
    earlier: Option<&Record>,
) -> Result<Option<Frozen>> {
    let local = look_at(&input.source, &job.folder, &[], hashing)?;
    let found = local.as_ref().map(Frozen::digest);
    if let (Some(found), Some(wanted)) = (&found, &input.sha256)
        && found != wanted
    {
        return Err(changed(&input.source, found, wanted));
    }
    if local.is_some() && !input.stac {
        return Ok(local);
    }
    let as_before = || {
        let plan = &earlier?.plan;
        let (then, frozen) = (plan.job.inputs.get(name)?, &plan.inputs[name]);
        let is_same = match &found {
            // A STAC item pins its assets.
            Some(item) => frozen.files.values().any(|file| file.blob.sha256 == *item),
            None => {
                then.sha256 == input.sha256
                    && (input.sha256.is_some() || then.source == input.source)
            }
        };
        (is_same && then.stac == input.stac).then(|| frozen.clone())
    };
    Ok(as_before())
}

struct Foresight<'a> {
    runner: &'a Runner,
    survey: Survey,
    /// Its finished steps are those that would be reused.
    record: Record,
    earlier: Option<&'a Record>,
    unread: Vec<&'a String>,
}

impl Foresight<'_> {
    fn step(&mut self, name: &str) -> (Action, String) {
        let key = match self.runner.reuse_key(&self.record, name, &self.survey) {
            Ok(_) if self.runner.fresh => return (Action::Run, "--fresh reuses nothing".into()),
            Ok(key) => key,
            Err(why) => return (Action::Run, why),
        };
        let step = &self.record.plan.job.steps[name];
        let to_run = step
            .after
            .iter()
            .filter(|it| self.record.made(it).is_none());
        let to_fetch = step.inputs.iter().filter(|it| self.unread.contains(it));
        let open: Vec<_> = (to_run.map(|name| format!("what `{name}` makes")))
            .chain(to_fetch.map(|name| format!("input `{name}`")))
            .collect();
        if open.is_empty()
            && let Some(Made { run_id, outputs }) = self.runner.cache.made(&key)
        {
            self.record.apply(Entry::now(Event::StepFinished {
                step: name.into(),
                outputs,
                how: Finish::Reused,
                made_by: None,
            }));
            return (Action::Reuse, format!("as in run {run_id}"));
        }
        match self.changes(name) {
            changes if !changes.is_empty() => (Action::Run, some_of(&changes)),
            _ if !open.is_empty() => (
                Action::Maybe,
                format!("reused if this is as before: {}", some_of(&open)),
            ),
            _ => {
                let why = "a secret has another value, or its earlier output is no longer on offer";
                (Action::Run, why.into())
            }
        }
    }

    /// What is known to differ from the earlier run, for this step.
    fn changes(&self, name: &str) -> Vec<String> {
        let Some(earlier) = self.earlier else {
            return vec!["the job has not run before".into()];
        };
        let (then, now) = (&earlier.plan, &self.record.plan);
        let (Some(old), new) = (then.job.steps.get(name), &now.job.steps[name]) else {
            return vec!["it is a new step".into()];
        };
        let mut changed = Vec::new();
        if digest_of(&old.action) != digest_of(&new.action) {
            changed.push("its command".into());
        }
        if (&old.inputs, &old.after, &old.outputs) != (&new.inputs, &new.after, &new.outputs) {
            changed.push("its list of `inputs`, `after` or `outputs`".into());
        }
        let code = [then, now].map(|plan| timeless(&plan.code_of(name).files));
        changed.extend(differing(&code[0], &code[1]).map(|(file, ..)| format!("code `{file}`")));
        for input in new.inputs.iter().filter(|it| !self.unread.contains(it)) {
            let digest = |plan: &Plan| Some(plan.inputs.get(input)?.contents().digest());
            changed.extend((digest(then) != digest(now)).then(|| format!("input `{input}`")));
        }
        for step in &new.after {
            let [then, now] =
                [earlier, &self.record].map(|run| run.made(step).map(Contents::digest));
            changed.extend(
                then.zip(now)
                    .filter(|(then, now)| then != now)
                    .map(|_| format!("the output of `{step}`")),
            );
        }
        let variables = differing(&then.env, &now.env).filter(|(name, ..)| *name != "PATH");
        changed.extend(variables.map(|(name, ..)| format!("variable {name}")));
        let mut changes: Vec<_> = changed
            .iter()
            .map(|what| format!("{what} has changed"))
            .collect();
        match &earlier.environment {
            Some(then) => {
                let [then, now] =
                    [then, &self.survey.environment].map(|it| self.survey.used_by(name, it));
                changes.extend(now.changes_since(&then));
            }
            None => changes.push("the earlier run recorded no environment".into()),
        }
        if changes.is_empty() && earlier.made(name).is_none() {
            changes.push("it did not finish in the earlier run".into());
        }
        changes
    }
}
