//! The run summary, and what each event adds to it.

use std::time::Duration;

use serde::Serialize;

use crate::event::{BreakerState, EventKind, Side};
use crate::outcome::{Category, Failure, Report, Stop};
use crate::support::clip;

/// How many different backoff settings one summary lists.
const MAX_BACKOFFS: usize = 100;

/// What the layers did during a run. It serializes to JSON that fits [`RunSummary::SCHEMA`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct RunSummary {
    schema_version: u32,
    /// The run id, or the name given to [`Tally::total`](super::Tally::total).
    pub pipeline_id: String,
    /// Retries, not counting first tries or those that a breaker or a gate then refused.
    pub retry_attempts: u64,
    /// Calls that met a transient failure and did not succeed in the end.
    pub retry_failures: u64,
    /// The shape of the backoff: `exp_full_jitter`.
    pub backoff_profile: &'static str,
    /// The settings under which retries were made.
    pub backoff_parameters: Vec<BackoffParameters>,
    /// Timeouts that led to a retry.
    pub timeout_events: u64,
    /// Time limits that ran out, whether or not a retry followed.
    pub timeouts_total: u64,
    /// How often a breaker opened, which starts its cycle from open to half-open.
    pub circuit_breaker_trips: u64,
    /// Attempts that failed in a way that the policy takes as transient.
    pub transient_errors_encountered: u64,
    /// The code of the last of those, such as `HTTP_429`.
    pub transient_error_type: Option<String>,
    /// Calls that must not be repeated, and that may have been applied.
    pub unknown_outcomes: u64,
    /// Calls and attempts that governance denied.
    pub governance_blocks: u64,
    /// The ledger that holds the run's entries, if any were written.
    pub governance_ref: Option<String>,
}

/// One service's retry settings, as a [`RunSummary`] lists them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct BackoffParameters {
    /// The policy's name.
    pub service: String,
    /// The most attempts, counting the first.
    pub max_attempts: u32,
    /// The longest first sleep.
    pub base_delay_ms: u64,
    /// The longest of any sleep.
    pub max_delay_ms: u64,
}

impl RunSummary {
    /// The JSON Schema of a serialized summary.
    pub const SCHEMA: &str = include_str!("run-summary.schema.json");

    pub(super) fn new(pipeline_id: &str) -> Self {
        Self {
            schema_version: 1,
            pipeline_id: pipeline_id.to_owned(),
            retry_attempts: 0,
            retry_failures: 0,
            backoff_profile: "exp_full_jitter",
            backoff_parameters: Vec::new(),
            timeout_events: 0,
            timeouts_total: 0,
            circuit_breaker_trips: 0,
            transient_errors_encountered: 0,
            transient_error_type: None,
            unknown_outcomes: 0,
            governance_blocks: 0,
            governance_ref: None,
        }
    }

    pub(super) fn add(&mut self, service: &str, side: Side, kind: &EventKind) {
        match kind {
            EventKind::Retrying {
                failure,
                max_attempts,
                base_delay,
                max_delay,
                ..
            } => {
                self.retry_attempts += 1;
                self.timeout_events += u64::from(failure.category() == Category::Timeout);
                self.add_transient(failure);
                let millis = |delay: &Duration| delay.as_millis().try_into().unwrap_or(u64::MAX);
                self.add_backoff(BackoffParameters {
                    service: service.to_owned(),
                    max_attempts: *max_attempts,
                    base_delay_ms: millis(base_delay),
                    max_delay_ms: millis(max_delay),
                });
            }
            // What a server answers is for its callers to count.
            EventKind::Failed { report } if side != Side::Server => self.add_failed_call(report),
            EventKind::Denied { .. } => self.governance_blocks += 1,
            EventKind::Recorded { ledger } => self.governance_ref = Some(ledger.clone()),
            EventKind::TimedOut { .. } => self.timeouts_total += 1,
            EventKind::Breaker {
                state: BreakerState::Open,
                ..
            } => self.circuit_breaker_trips += 1,
            _ => {}
        }
    }

    fn add_failed_call(&mut self, report: &Report) {
        let ended_on_transient = match report.stop() {
            Some(Stop::Permanent) => false,
            Some(Stop::Refused) => !report.failure().is_refusal(),
            Some(Stop::Exhausted) | None => report.failure().is_transient(),
            Some(_) => report.attempts() > 0,
        };
        if ended_on_transient {
            self.add_transient(report.failure());
        }
        let retry_was_refused = report.stop() == Some(Stop::Refused)
            && report.failure().is_refusal()
            && report.attempts() > 0;
        self.retry_attempts = self.retry_attempts.saturating_sub(retry_was_refused.into());
        self.retry_failures +=
            u64::from(ended_on_transient || retry_was_refused || report.attempts() > 1);
        self.unknown_outcomes += u64::from(report.is_outcome_unknown());
    }

    fn add_transient(&mut self, failure: &Failure) {
        self.transient_errors_encountered += 1;
        self.transient_error_type = Some(clip(failure.code()).to_owned());
    }

    fn add_backoff(&mut self, backoff: BackoffParameters) {
        let listed = &mut self.backoff_parameters;
        if listed.len() < MAX_BACKOFFS && !listed.contains(&backoff) {
            listed.push(backoff);
        }
    }
}
