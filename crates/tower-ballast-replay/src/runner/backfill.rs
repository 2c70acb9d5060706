//! One run, with its own release, for each value of a parameter.

use std::{collections::HashMap, fmt, num::NonZeroUsize};

use futures_util::{StreamExt, stream};
use serde::Serialize;
use tower_ballast_store::runs::Filter;

use super::{Runner, listing::any_of, locks::Lock, publish::is_newer};
use crate::{
    Job, State,
    blobs::digest_of,
    error::{Error, ErrorKind, Result},
    job::{Spec, Target},
    text::one_line,
};

/// What became of one value of a backfill. `Display` says it on one line.
#[derive(Debug, Clone, Serialize)]
pub struct Partition {
    value: String,
    run_id: Option<String>,
    state: Option<State>,
    skipped: bool,
    error: Option<String>,
}

impl Partition {
    /// The parameter's value.
    pub fn value(&self) -> &str {
        &self.value
    }

    /// Its run, unless none could start.
    pub fn run_id(&self) -> Option<&str> {
        self.run_id.as_deref()
    }

    /// Whether it was published already.
    pub fn skipped(&self) -> bool {
        self.skipped
    }

    /// Why it is not published, if it is not.
    pub fn error(&self) -> Option<&str> {
        self.error.as_deref()
    }
}

impl fmt::Display for Partition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what = match &self.error {
            Some(error) => format!("failed: {error}"),
            None if self.skipped => "published already".into(),
            None => "published".into(),
        };
        let run = self.run_id().map(|id| format!(" (run {id})"));
        let line = format!("{}: {what}{}", self.value, run.unwrap_or_default());
        f.write_str(&one_line(&line.replace("\n  ", " ")))
    }
}

impl Runner {
    /// Runs `job` once for each value of its parameter `param`, and gives the partitions in order.
    ///
    /// It skips a value that is published, resumes one that was interrupted, and goes on past a
    /// failure. With [`fresh`](Self::fresh) it runs the published ones again, unless the job has an
    /// irreversible step. `done` is called as each ends.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Usage`], before anything runs, if a value does not fit or two would publish to one place.
    pub async fn backfill(
        &self,
        job: &Job,
        param: &str,
        values: &[String],
        at_once: NonZeroUsize,
        done: impl Fn(&Partition),
    ) -> Result<Vec<Partition>> {
        let mut places = HashMap::new();
        for value in values {
            let (_, target) = partition_of(job, param, value)?;
            if let Some(other) = places.insert(target.to_string(), value) {
                return Err(Error::usage(format_args!(
                    "{other:?} and {value:?} would both publish to {target}; \
                     give each value once, and put {{{{{param}}}}} in `publish.to`"
                )));
            }
        }
        let partitions = stream::iter(0..values.len()).map(|index| {
            let mut partition = Partition {
                value: values[index].clone(),
                run_id: None,
                state: None,
                skipped: false,
                error: None,
            };
            let done = &done;
            async move {
                if let Err(error) = Box::pin(self.fill(job, param, &mut partition)).await {
                    partition.error = Some(error.to_string());
                }
                done(&partition);
                (index, partition)
            }
        });
        let mut ended: Vec<_> = partitions.buffer_unordered(at_once.get()).collect().await;
        ended.sort_by_key(|(index, _)| *index);
        Ok(ended.into_iter().map(|(_, partition)| partition).collect())
    }

    async fn fill(&self, job: &Job, param: &str, partition: &mut Partition) -> Result<()> {
        let (job, target) = partition_of(job, param, &partition.value)?;
        let lock = self.folder.join("partitions").join(digest_of(&target));
        let _lock = Lock::try_take(&lock)?
            .ok_or_else(|| Error::new(ErrorKind::Busy, "another backfill is working on it"))?;
        let recorded = job.0.redacted();
        let published = self.published_with(&recorded, &target).await?;
        let id = match (self.interrupted_run(&recorded, &target).await?, published) {
            // The two are the same after a crash between the commit and its record.
            (Some(id), published)
                if published.as_ref().is_none_or(|other| !is_newer(other, &id)) =>
            {
                id
            }
            (_, Some(id)) if self.fresh => match recorded.irreversible().next() {
                None => self.start(&job).await?,
                Some(step) => {
                    return Err(Error::refused(format_args!(
                        "run {id} has published it, and --fresh would repeat the irreversible step `{step}`; \
                         to do so on purpose, use `ballast run`"
                    )));
                }
            },
            (_, Some(id)) => {
                partition.run_id = Some(id);
                (partition.state, partition.skipped) = (Some(State::Complete), true);
                return Ok(());
            }
            _ => self.start(&job).await?,
        };
        partition.run_id = Some(id.clone());
        let resumed = self.resume(&id).await;
        let record = self.load(&id).await?;
        partition.state = Some(record.state);
        partition.error = record.cause.as_ref().map(ToString::to_string);
        resumed.map(drop)
    }

    /// The current release, unless it is known to be of another job or other parameters, or to be gone.
    async fn published_with(&self, job: &Spec, target: &Target) -> Result<Option<String>> {
        let Some(current) = self.remotes.current(target).await? else {
            return Ok(None);
        };
        let known = self.find(&current.release).await?;
        let is_there = match target {
            Target::Folder(folder) => {
                let release = folder.join("releases").join(&current.release);
                let published = known.iter().filter_map(|run| run.publication.as_ref());
                let mut files = published.flat_map(|it| it.manifest.keys());
                folder.join("current").exists()
                    && release.is_dir()
                    && files.all(|name| release.join(name).exists())
            }
            _ => true,
        };
        // An edit to the job's `[params]` is no reason to repeat an irreversible step.
        let agrees = |earlier: &Spec| match job.irreversible().next() {
            Some(_) => super::twins::are_twins(earlier, job),
            None => earlier.name == job.name && earlier.params == job.params,
        };
        let fits = known.as_ref().is_none_or(|run| agrees(&run.plan.job));
        Ok((fits && is_there).then_some(current.release))
    }

    /// The newest run of the same job, parameters and place that has neither ended nor been paused.
    async fn interrupted_run(&self, job: &Spec, target: &Target) -> Result<Option<String>> {
        let states = any_of(&[State::Execute, State::Unknown]);
        let open = Filter {
            is_replay: Some(false),
            states: Some(&states),
            ..Filter::default()
        };
        for listed in self.runs_of(job, open, usize::MAX).await? {
            let run = self.read(&listed.id).await?;
            if run.paused.is_none() && self.target(&run).as_ref() == Some(target) {
                return Ok(Some(listed.id));
            }
        }
        Ok(None)
    }
}

fn partition_of(job: &Job, param: &str, value: &str) -> Result<(Job, Target)> {
    let job = job.with_params([(param, value)])?;
    job.0.require_params()?;
    let target = job.0.publish.clone().ok_or_else(|| {
        Error::usage(format_args!(
            "a backfill makes a release for each value; give the job a `publish.to` with {{{{{param}}}}} in it"
        ))
    })?;
    Ok((job, target))
}
