//! Which runs to retire. A run and its replays stay or go together.

use std::collections::{BTreeMap, HashMap, HashSet};

use crate::{
    Runner,
    error::{Error, Result},
    job::{Target, Values},
    record::{Record, State},
    remote::Current,
};

/// What to retire, and what would go if it could.
#[derive(Default)]
pub(super) struct Choice {
    pub(super) retire: Vec<String>,
    pub(super) waiting: Vec<String>,
    /// Why, by target.
    pub(super) unreadable: BTreeMap<String, String>,
}

/// The runs of one publish target, or of one job that publishes nothing, newest first.
#[derive(Default)]
struct Series {
    target: Option<Target>,
    runs: Vec<Run>,
}

struct Run {
    id: String,
    complete: bool,
    /// It failed or was paused, and somebody may yet finish it.
    can_be_finished: bool,
    /// It has run an irreversible step, and so holds up new runs with the same parameters.
    holds_up_twins: bool,
    job: (String, Values),
    /// Once it has published: the release that it replaced, if any.
    previous: Option<Option<String>>,
}

/// Whether it has not ended, or awaits a person.
pub(super) fn is_waiting(record: &Record) -> bool {
    let rolling_back = record.state == State::Rollback && record.rolled_back.is_none();
    let approved = (record.approvals.iter()).any(|it| it.by.is_some() && !it.spent);
    (record.is_open() && !record.is_mere_request() && record.paused.is_none())
        || rolling_back
        || (approved && record.state != State::Rollback)
        || record.open_requests().next().is_some()
}

impl Runner {
    pub(super) async fn choose(&self, ids: &[String], keep: usize) -> Result<Choice> {
        let mut all = BTreeMap::<_, Series>::new();
        let (mut replays, mut waiting) = (HashMap::<_, Vec<_>>::new(), HashSet::new());
        for id in ids {
            let record = self.load(id).await?;
            if record.retired {
                continue;
            }
            // The files of a run that has no folder here are not ours to give up.
            let is_ours = record.is_mere_request() || self.run_folder(id).exists();
            if is_waiting(&record) || !is_ours {
                waiting.insert(record.original_id().to_owned());
            }
            if let Some(replay) = &record.replay {
                replays
                    .entry(replay.original.clone())
                    .or_default()
                    .push(id.clone());
                continue;
            }
            let (job, target) = (&record.plan.job, self.target(&record));
            let key = match &target {
                Some(target) => (target.to_string(), None),
                None => {
                    let file = job.file.as_deref().and_then(|file| file.file_name());
                    let file = self.job_folder(&record).join(file.unwrap_or_default());
                    (job.name.clone(), Some((file, job.params.clone())))
                }
            };
            let series = all.entry(key).or_default();
            series.target = target;
            series.runs.push(Run {
                id: id.clone(),
                complete: record.state == State::Complete,
                can_be_finished: record.state == State::Escalate || record.paused.is_some(),
                holds_up_twins: record.irreversible_begun().next().is_some(),
                job: (job.name.clone(), job.params.clone()),
                previous: record.publication.as_ref().map(|it| it.previous.clone()),
            });
        }
        let mut choice = Choice::default();
        for ((place, _), series) in &all {
            waiting.extend(series.not_superseded().cloned());
            let old = series.older_than(keep);
            if old.is_empty() {
                continue;
            }
            let in_use = match self.in_use(series).await {
                Ok(in_use) => in_use,
                Err(why) => {
                    choice.unreadable.insert(place.clone(), why.to_string());
                    continue;
                }
            };
            for id in old {
                let mut together = replays.remove(id).unwrap_or_default();
                together.push(id.clone());
                if together.iter().any(|id| in_use.contains(id)) {
                    continue;
                }
                match waiting.contains(id) {
                    true => choice.waiting.push(id.clone()),
                    false => choice.retire.extend(together),
                }
            }
        }
        choice.retire.sort();
        choice.waiting.sort();
        Ok(choice)
    }

    /// The runs whose releases readers get, or would get after a rollback.
    async fn in_use(&self, series: &Series) -> Result<Vec<String>> {
        let Some(target) = &series.target else {
            return Ok(Vec::new());
        };
        let has_published = series.runs.iter().any(|run| run.previous.is_some());
        let mut in_use = Vec::from_iter(linked_release(target));
        // The target itself is asked, since another store may publish there too.
        if let Some(current) = self.read_target(target, has_published).await? {
            let own = series.runs.iter().find(|run| run.id == current.release);
            // After a rollback the pointer names the withdrawn release, which nothing restores.
            let restored = own.and_then(|run| run.previous.clone());
            in_use.extend(restored.unwrap_or(current.previous));
            in_use.push(current.release);
        }
        Ok(in_use)
    }

    /// Its current release. A volume that is not mounted looks like a target that never had one.
    pub(super) async fn read_target(
        &self,
        target: &Target,
        has_published: bool,
    ) -> Result<Option<Current>> {
        match self.remotes.current(target).await? {
            None if has_published => Err(Error::unavailable(
                "it is missing or has no release, although runs have published there",
            )),
            current => Ok(current),
        }
    }
}

impl Series {
    /// The runs that can be finished, and that no later complete run has made needless.
    fn not_superseded(&self) -> impl Iterator<Item = &String> {
        let mut complete = HashSet::new();
        let runs = self.runs.iter().filter(move |run| {
            complete.extend(run.complete.then_some(&run.job));
            run.can_be_finished
                && (complete.is_empty() || (run.holds_up_twins && !complete.contains(&run.job)))
        });
        runs.map(|run| &run.id)
    }

    fn older_than(&self, keep: usize) -> Vec<&String> {
        let mut releases = 0;
        let is_recent = |run: &&Run| {
            let recent = releases < keep;
            releases += usize::from(run.complete);
            recent
        };
        let old = self.runs.iter().skip_while(is_recent);
        old.map(|run| &run.id).collect()
    }
}

/// Where a folder's `current` leads, which somebody may have changed by hand.
fn linked_release(target: &Target) -> Option<String> {
    let Target::Folder(folder) = target else {
        return None;
    };
    let release = folder.join("current").canonicalize().ok()?;
    Some(release.file_name()?.to_str()?.into())
}
