//! Which runs to retire. A run and its replays stay or go together.

use std::collections::{BTreeMap, HashMap, HashSet};

use crate::{
    Runner,
    error::Result,
    job::Target,
    record::{Record, State},
};

/// The runs of one publish target, newest first.
#[derive(Default)]
struct Series {
    target: Option<Target>,
    runs: Vec<Run>,
}

struct Run {
    id: String,
    complete: bool,
    /// Once it has published: the release that it replaced, if any.
    previous: Option<Option<String>>,
}

/// Whether it has not ended, or awaits a person.
pub(super) fn is_waiting(record: &Record) -> bool {
    let rolling_back = record.state == State::Rollback && record.rolled_back.is_none();
    let approved = (record.approvals.iter()).any(|it| it.by.is_some() && !it.spent);
    record.is_open()
        || rolling_back
        || (approved && record.state != State::Rollback)
        || record.open_requests().next().is_some()
}

impl Runner {
    /// Of `ids`, those to retire, and the runs that would go if they were not waiting.
    pub(super) async fn choose(
        &self,
        ids: &[String],
        keep: usize,
    ) -> Result<(Vec<String>, Vec<String>)> {
        let mut all = BTreeMap::<_, Series>::new();
        let (mut replays, mut waiting) = (HashMap::<_, Vec<_>>::new(), HashSet::new());
        for id in ids {
            let record = self.load(id).await?;
            if record.retired {
                continue;
            }
            // The files of a run that has no folder here are not ours to give up.
            if is_waiting(&record) || !self.run_folder(id).exists() {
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
                None => (job.name.clone(), Some(job.params.clone())),
            };
            let series = all.entry(key).or_default();
            series.target = target;
            series.runs.push(Run {
                id: id.clone(),
                complete: record.state == State::Complete,
                previous: record.publication.map(|it| it.previous),
            });
        }
        let (mut retire, mut held) = (Vec::new(), Vec::new());
        for series in all.values() {
            for id in self.old_runs(series, keep).await? {
                if waiting.contains(id) {
                    held.push(id.clone());
                } else {
                    retire.push(id.clone());
                    retire.extend(replays.remove(id).into_iter().flatten());
                }
            }
        }
        retire.sort();
        held.sort();
        Ok((retire, held))
    }

    async fn old_runs<'a>(&self, series: &'a Series, keep: usize) -> Result<Vec<&'a String>> {
        let mut releases = 0;
        let is_recent = |run: &&Run| {
            let recent = releases < keep;
            releases += usize::from(run.complete);
            recent
        };
        let mut old: Vec<_> = series
            .runs
            .iter()
            .skip_while(is_recent)
            .map(|run| &run.id)
            .collect();
        // The target itself is asked, since another store may publish there too.
        if let Some(target) = series.target.as_ref().filter(|_| !old.is_empty())
            && let Some(current) =
                (self.remotes.current(target).await).map_err(|error| error.about(target))?
        {
            let own = series.runs.iter().find(|run| run.id == current.release);
            // After a rollback the pointer names the withdrawn release, which nothing restores.
            let restored = own
                .and_then(|run| run.previous.as_ref())
                .unwrap_or(&current.previous)
                .as_ref();
            old.retain(|id| **id != current.release && Some(*id) != restored);
        }
        Ok(old)
    }
}
