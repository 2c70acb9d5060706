//! Keeping an irreversible step from running twice, in two runs of the same job and parameters.
//!
//! Such runs are *twins*. A scheduler that retries its task starts one, whatever has become of the
//! inputs and the environment meanwhile, so neither counts here. Nor does a parameter that only one
//! of them declares, or that each leaves at its own default, since the same command starts both.

use std::{
    sync::LazyLock,
    time::{Duration, SystemTime},
};

use jiff::Timestamp;
use tower_ballast_store::runs::{Filter, Listed};

use super::{Runner, listing::any_of, session::Session};
use crate::{
    error::{Error, Result},
    inputs::Plan,
    job::{Spec, Values},
    record::{Record, State},
};

const FINISHED: &[State] = &[State::Complete, State::Rollback];
const UNFINISHED: &[State] = &[
    State::Execute,
    State::Unknown,
    State::Fail,
    State::Escalate,
    State::Superseded,
];

impl Runner {
    /// The newest `limit` runs of the job, with exactly its parameters, that pass the filter.
    pub(super) async fn runs_of(
        &self,
        job: &Spec,
        filter: Filter<'_>,
        limit: usize,
    ) -> Result<Vec<Listed>> {
        let filter = Filter {
            job: Some(&job.name),
            ..filter
        };
        let found = self.search(filter, |params| *params == job.params, limit);
        Ok(found.await?.into_iter().map(|(run, _)| run).collect())
    }

    /// The newest `limit` twins of a run of `job` that pass the filter.
    async fn twins(&self, job: &Spec, filter: Filter<'_>, limit: usize) -> Result<Vec<Listed>> {
        // Finding the defaults takes a reading of the job's text.
        let chosen = LazyLock::new(|| job.chosen_params());
        let may_agree = |params: &Values| {
            shared_params_agree(params, &job.params) || shared_params_agree(params, &chosen)
        };
        let mut twins = Vec::new();
        let filter = Filter {
            job: Some(&job.name),
            ..filter
        };
        for (run, params) in self.search(filter, may_agree, usize::MAX).await? {
            if twins.len() == limit {
                break;
            }
            // Only its journal has the defaults that it ran under.
            if shared_params_agree(&params, &job.params)
                || are_twins(&self.read(&run.id).await?.plan.job, job)
            {
                twins.push(run);
            }
        }
        Ok(twins)
    }

    /// The ids of the runs that were named with [`despite`](Self::despite).
    pub(super) async fn overridden(&self) -> Result<Vec<String>> {
        let mut ids = Vec::new();
        for run in &self.despite {
            // In a scheduler's command it would turn the guard off for good.
            if super::is_last(run) {
                return Err(Error::usage("--despite takes a run's id, and not `last`"));
            }
            ids.push(self.load(run).await?.id);
        }
        Ok(ids)
    }

    /// Refuses a new run while a twin has begun an irreversible step, and neither it nor a later one has finished.
    pub(super) async fn check_no_twin_unfinished(
        &self,
        plan: &Plan,
        despite: &[String],
    ) -> Result<()> {
        if plan.job.irreversible().next().is_none() {
            return Ok(());
        }
        let (unfinished, finished) = (any_of(UNFINISHED), any_of(FINISHED));
        let runs = |states| Filter {
            is_replay: Some(false),
            states: Some(states),
            ..Filter::default()
        };
        let mut despite = despite.to_vec();
        for listed in self.twins(&plan.job, runs(&unfinished), usize::MAX).await? {
            let twin = self.read(&listed.id).await?;
            despite.extend_from_slice(&twin.origin.despite);
            let Some(begun) = twin.irreversible_begun().next() else {
                continue;
            };
            let later = Filter {
                after: Some(listed.number),
                ..runs(&finished)
            };
            let is_latest = self.twins(&twin.plan.job, later, 1).await?.is_empty();
            let id = &twin.id;
            let why = match twin.step_in_doubt() {
                Some(step) if is_latest || has_same_inputs(&twin.plan, plan) => format!(
                    "the irreversible step `{step}` may have happened in run {id}, of the same job and \
                     parameters; settle that first, starting with `ballast run --resume {id}`"
                ),
                None if is_latest && !despite.contains(id) => format!(
                    "run {id}, of the same job and parameters, is unfinished and has run the irreversible \
                     step `{begun}`, which a new run would repeat.\n  \
                     To finish that run: ballast run --resume {id}\n  \
                     To start afresh on purpose, and run `{begun}` again, add: --despite {id}"
                ),
                _ => continue,
            };
            return Err(Error::refused(why));
        }
        Ok(())
    }
}

impl Session<'_> {
    /// Why no irreversible step may start: since this run began, a twin or a replay of it has begun one.
    pub(super) async fn overtaken(&self) -> Result<Option<String>> {
        if self.record().replay.is_some() {
            return Ok(None);
        }
        let mut despite = self.runner.overridden().await?;
        despite.extend_from_slice(&self.record().origin.despite);
        let since = start_of(&self.record());
        let active = Filter {
            held_since: since.try_into().ok(),
            ..Filter::default()
        };
        for listed in self
            .runner
            .twins(&self.plan.job, active, usize::MAX)
            .await?
        {
            let id = &listed.id;
            let replays_another = listed.original.as_ref().is_some_and(|run| *run != self.id);
            if *id == self.id || replays_another {
                continue;
            }
            let twin = self.runner.read(id).await?;
            let is_repeat = |step: &&str| {
                let is_excused = despite.contains(id) && !twin.is_unknown(step);
                twin.step(step).started >= Some(since) && !is_excused
            };
            if let Some(step) = twin.irreversible_begun().find(is_repeat) {
                return Ok(Some(format!(
                    "run {id}, of the same job and parameters, has begun the irreversible step `{step}` \
                     since this run started; to run it again on purpose: \
                     ballast run --resume {} --despite {id}",
                    self.id
                )));
            }
        }
        Ok(None)
    }
}

/// Whether one command could have started both.
pub(super) fn are_twins(one: &Spec, other: &Spec) -> bool {
    one.name == other.name
        && shared_params_agree(&one.chosen_params(), &other.params)
        && shared_params_agree(&one.params, &other.chosen_params())
}

fn shared_params_agree(one: &Values, other: &Values) -> bool {
    (one.iter()).all(|(name, value)| other.get(name).is_none_or(|it| it == value))
}

/// The time in its id, which was taken before its inputs were read.
fn start_of(record: &Record) -> Timestamp {
    let in_id = || {
        let (seconds, nanoseconds) = record
            .id
            .parse::<uuid::Uuid>()
            .ok()?
            .get_timestamp()?
            .to_unix();
        (SystemTime::UNIX_EPOCH + Duration::new(seconds, nanoseconds))
            .try_into()
            .ok()
    };
    in_id().unwrap_or(record.entries[0].at)
}

fn has_same_inputs(one: &Plan, other: &Plan) -> bool {
    let digests = |plan: &Plan| {
        plan.inputs
            .values()
            .map(|it| it.digest())
            .collect::<Vec<_>>()
    };
    digests(one) == digests(other)
}
