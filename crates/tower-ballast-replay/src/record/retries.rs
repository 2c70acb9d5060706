//! How much retrying a run needed. It is counted from the journal, so it spans every runner.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::{Category, Event, Record, State};

/// The most that the schema allows.
const MAX_BACKOFFS: usize = 100;

impl Record {
    /// It fits the schema of the layers' [`RunSummary`](tower_ballast::telemetry::RunSummary), with a step for a call.
    pub(crate) fn retry_summary(&self, ledger: &str) -> Value {
        let (mut retries, mut retried_timeouts, mut blocks) = (0, 0, 0);
        let (mut last_failure, mut retried) = (BTreeMap::new(), BTreeSet::new());
        let (mut transient, mut unknown) = (Vec::new(), 0);
        for pair in self.entries.windows(2) {
            match (&pair[0].event, &pair[1].event) {
                (
                    _,
                    Event::AttemptStarted {
                        step, number: 2.., ..
                    },
                ) => {
                    retries += 1;
                    retried_timeouts +=
                        u32::from(last_failure.get(step) == Some(&Category::Timeout));
                    retried.insert(step);
                }
                (
                    _,
                    Event::AttemptFailed {
                        step,
                        cause,
                        may_have_run,
                    },
                ) => {
                    last_failure.insert(step, cause.category);
                    blocks += u32::from(cause.category == Category::Refused);
                    let effect = self.plan.job.steps[step].effect;
                    unknown +=
                        u32::from(*may_have_run && effect == super::StepEffect::Irreversible);
                    if cause.category.tier() < 3 && cause.category != Category::Interrupted {
                        transient.push((step, cause.category));
                    }
                }
                (Event::Stopped(cause), Event::Moved(State::Fail)) if cause.step.is_none() => {
                    blocks += 1;
                }
                _ => {}
            }
        }
        let troubled: BTreeSet<_> = transient.iter().map(|(step, _)| *step).collect();
        let failures = troubled.iter().filter(|step| self.step(step).has_failed());
        let backoffs = retried.iter().take(MAX_BACKOFFS).map(|step| {
            let retry = &self.plan.job.steps[*step].retry;
            json!({
                "service": format!("{}.{step}", self.plan.job.name),
                "max_attempts": retry.max_attempts,
                "base_delay_ms": retry.base_delay.as_millis(),
                "max_delay_ms": retry.max_delay.as_millis(),
            })
        });
        let timeouts = transient.iter().filter(|(_, it)| *it == Category::Timeout);
        json!({
            "schema_version": 1,
            "pipeline_id": self.id,
            "retry_attempts": retries,
            "retry_failures": failures.count(),
            "backoff_profile": "exp_full_jitter",
            "backoff_parameters": backoffs.collect::<Value>(),
            "timeout_events": retried_timeouts,
            "timeouts_total": timeouts.count(),
            // Steps have no breaker.
            "circuit_breaker_trips": 0,
            "transient_errors_encountered": transient.len(),
            "transient_error_type": transient.last().map(|(_, category)| category.name()),
            "unknown_outcomes": unknown,
            "governance_blocks": blocks,
            "governance_ref": ledger,
        })
    }
}
