//! Running the steps of a DAG, independent ones at the same time.

use std::{collections::BTreeSet, sync::Arc};

use futures_util::{StreamExt, stream::FuturesUnordered};

use super::{
    session::Session,
    tiers::{Next, Stop, next},
};
use crate::{
    blobs::blocking,
    environment::Survey,
    error::Result,
    job::{Frontier, StepEffect},
    record::{Event, Finish, Record, Terms},
};

/// How many steps may be under way without running: storing their outputs, backing off, or next in line.
const MAX_BETWEEN: usize = 16;

/// Which of the original's steps a replay runs again.
pub(super) struct Baseline<'a> {
    pub(super) original: &'a Record,
    skip_effects: bool,
    from: Option<BTreeSet<&'a str>>,
}

impl<'a> Baseline<'a> {
    pub(super) fn new(original: &'a Record, terms: &Terms) -> Self {
        let from = terms
            .from
            .as_deref()
            .map(|step| original.plan.job.downstream(step));
        Self {
            original,
            skip_effects: terms.skip_effects,
            from,
        }
    }

    /// What a replay records in place of running the step, if it does not run it.
    pub(super) fn instead_of(&self, name: &str) -> Option<Event> {
        let effect = self.original.plan.job.steps[name].effect;
        let skipped = self.skip_effects && effect.changes_the_world();
        let reused = skipped
            || effect == StepEffect::Capture
            || self.from.as_ref().is_some_and(|from| !from.contains(name));
        match self.original.made(name) {
            Some(outputs) if reused => Some(Event::StepFinished {
                step: name.into(),
                outputs: outputs.clone(),
                how: Finish::Reused,
                made_by: Some(
                    self.original
                        .step(name)
                        .made_by
                        .as_ref()
                        .unwrap_or(&self.original.id)
                        .clone(),
                ),
            }),
            None if skipped => Some(Event::StepHeld {
                step: name.into(),
                why: "effects are skipped".into(),
            }),
            _ => None,
        }
    }
}

impl Session<'_> {
    pub(super) fn terms(&self) -> Terms {
        self.record()
            .replay
            .as_ref()
            .map(|replay| replay.terms.clone())
            .unwrap_or_default()
    }

    /// Runs every step that can run. A failure holds back only the steps that depend on it.
    pub(super) async fn execute(&self, original: Option<&Record>) -> Result<Option<Stop>> {
        let survey = self.survey(original).await?;
        let baseline = original.map(|original| Baseline::new(original, &self.terms()));
        let wanted = self.wanted().filter(|_| original.is_none());
        let mut frontier = Frontier::new(self.plan.job.ordered());
        let mut running = FuturesUnordered::new();
        loop {
            while running.len() < self.runner.parallel.get().saturating_add(MAX_BETWEEN) {
                let Some(name) = frontier.take() else { break };
                if wanted.as_ref().is_none_or(|wanted| wanted.contains(name)) {
                    running.push(self.step(name, baseline.as_ref(), &survey));
                }
            }
            let Some(name) = running.next().await.transpose()? else {
                return Ok(self.stop());
            };
            if matches!(next(&self.record(), name), Next::Done) {
                frontier.finish(name);
            }
        }
    }

    /// The steps to run, if not all. Those that an earlier runner left in a queue are seen to their end.
    fn wanted(&self) -> Option<BTreeSet<&str>> {
        let mut last = self.running();
        last.push(self.runner.until.as_deref()?);
        Some(
            last.into_iter()
                .flat_map(|name| self.plan.job.upstream(name))
                .collect(),
        )
    }

    /// Looks at the programs and packages that are there now, and records them if they are news.
    async fn survey(&self, original: Option<&Record>) -> Result<Survey> {
        let (plan, folder) = (Arc::clone(&self.plan), self.job_folder.clone());
        let (cache, blobs) = (self.runner.cache.clone(), self.runner.blobs.clone());
        let take = move || {
            Ok(Survey::take(&plan, &folder, &cache, |_, blob| {
                blobs.path(blob)
            }))
        };
        let survey = blocking(take).await?;
        let own = self.record().environment.clone();
        if own.as_ref() != Some(&survey.environment) {
            let earlier = original.map_or(own, |original| original.environment.clone());
            let changes = earlier.map(|earlier| survey.environment.changes_since(&earlier));
            self.note([Event::Surveyed {
                environment: Arc::clone(&survey.environment),
                changes: changes.unwrap_or_default(),
            }])
            .await?;
        }
        Ok(survey)
    }

    async fn step<'a>(
        &self,
        name: &'a str,
        baseline: Option<&Baseline<'_>>,
        survey: &Survey,
    ) -> Result<&'a str> {
        // An earlier runner may have started it in another environment, so what it makes is not offered.
        if self.record().step(name).running {
            Box::pin(self.reattach(name)).await?;
        }
        let untouched = matches!(next(&self.record(), name), Next::TierOne);
        if let Some(baseline) = baseline.filter(|_| untouched) {
            let instead = match baseline.instead_of(name) {
                None => self.hold_if_diverged(name, baseline.original).await?,
                instead => instead,
            };
            if let Some(event) = instead {
                self.note([event]).await?;
            }
        } else if untouched {
            self.reuse(name, survey).await?;
        }
        if self.record().made(name).is_none() {
            self.climb_tiers(name).await?;
            self.offer_for_reuse(name, survey).await?;
        }
        Ok(name)
    }

    /// An approval covers the original's effects, not the same effects on other data.
    async fn hold_if_diverged(&self, name: &str, original: &Record) -> Result<Option<Event>> {
        let step = &self.plan.job.steps[name];
        if step.effect.changes_the_world() {
            // Not only its direct predecessors: the original may have no outputs to compare for those.
            let upstream = self.plan.job.upstream(name);
            for earlier in upstream.into_iter().filter(|earlier| *earlier != name) {
                if self
                    .compare(earlier, original)
                    .await?
                    .is_some_and(|differences| !differences.is_empty())
                {
                    return Ok(Some(Event::StepHeld {
                        step: name.into(),
                        why: format!("`{earlier}` diverged"),
                    }));
                }
            }
        }
        Ok(None)
    }

    /// An unknown outcome comes first, since it must be resolved whatever else has failed.
    fn stop(&self) -> Option<Stop> {
        let record = self.record();
        let stops = self
            .plan
            .job
            .order
            .iter()
            .filter_map(|name| match next(&record, name) {
                Next::Stop(stop) => Some(stop),
                _ => None,
            });
        stops.min_by_key(|stop| matches!(stop, Stop::Escalate(_)))
    }
}
