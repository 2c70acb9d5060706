//! Running the steps of a DAG, independent ones at the same time.

use std::collections::BTreeSet;

use futures_util::{StreamExt, stream::FuturesUnordered};

use super::{
    session::Session,
    tiers::{Next, next},
};
use crate::{
    error::Result,
    job::{Frontier, StepEffect},
    record::{Category, Cause, Event, Finish, Record, Terms},
};

/// Why a run cannot go on.
pub(super) enum Stop {
    Unknown(Cause),
    Escalate(Cause),
}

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
        match self.original.outputs(name) {
            Some(outputs) if reused => Some(Event::StepFinished {
                step: name.into(),
                outputs: outputs.clone(),
                how: Finish::Reused,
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

    /// Runs every step that can run. After a stop, those under way may finish, and no other starts.
    pub(super) async fn execute(&self, original: Option<&Record>) -> Result<Option<Stop>> {
        self.note_lost_attempts().await?;
        let baseline = original.map(|original| Baseline::new(original, &self.terms()));
        let mut frontier = Frontier::new(self.plan.job.ordered());
        let mut running = FuturesUnordered::new();
        let mut stopped = self.stop().is_some();
        loop {
            while !stopped && running.len() < self.runner.parallel.get() {
                let Some(name) = frontier.take() else { break };
                running.push(self.step(name, baseline.as_ref()));
            }
            let Some(name) = running.next().await.transpose()? else {
                return Ok(self.stop());
            };
            match next(&self.record(), name) {
                Next::Done => frontier.finish(name),
                Next::Held => {}
                _ => stopped = true,
            }
        }
    }

    async fn step<'a>(&self, name: &'a str, baseline: Option<&Baseline<'_>>) -> Result<&'a str> {
        let untouched = matches!(next(&self.record(), name), Next::TierOne);
        if let Some(baseline) = baseline.filter(|_| untouched) {
            let instead = match baseline.instead_of(name) {
                None => self.hold_if_diverged(name, baseline.original).await?,
                instead => instead,
            };
            if let Some(event) = instead {
                self.note([event]).await?;
            }
        }
        self.climb_tiers(name).await.map(|()| name)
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

    async fn note_lost_attempts(&self) -> Result<()> {
        let lost = |name: &String| Event::AttemptFailed {
            step: name.clone(),
            cause: Cause::new(Category::LostRunner, Some(name), "its runner was lost"),
            may_have_run: true,
        };
        let events: Vec<_> = self
            .plan
            .job
            .order
            .iter()
            .filter(|name| self.record().step(name).running)
            .map(lost)
            .collect();
        if events.is_empty() {
            Ok(())
        } else {
            self.note(events).await
        }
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
