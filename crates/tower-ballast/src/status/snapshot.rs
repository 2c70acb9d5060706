//! The state of a program's services at one moment, as plain data.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// What is wrong, and each service's figures. Made by [`Policies::status`](crate::Policies::status).
///
/// It prints as `ballast status` shows it, and serializes as the admin router's `/status`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Snapshot {
    /// By service, with causes before their effects. It is empty when all is well.
    pub troubles: Vec<Trouble>,
    /// In order of name. A policy that both serves and calls is listed twice.
    pub services: Vec<ServiceStatus>,
}

/// One thing that is wrong.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Trouble {
    /// The name of the policy.
    pub service: String,
    /// The host and port, if it is about one.
    pub endpoint: Option<String>,
    /// A word for programs, such as `breaker-open` or `shedding`.
    pub kind: String,
    /// How long ago it began.
    pub age_ms: u64,
    /// What is wrong, since when and why, for people. Its wording may change.
    pub sentence: String,
}

impl Trouble {
    pub(crate) fn new(
        service: &str,
        endpoint: &str,
        kind: &str,
        age: Duration,
        sentence: String,
    ) -> Self {
        Self {
            service: service.into(),
            endpoint: (!endpoint.is_empty()).then(|| endpoint.into()),
            kind: kind.into(),
            age_ms: age.as_millis() as u64,
            sentence,
        }
    }
}

/// One service, at one end of its calls.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ServiceStatus {
    /// The name of the policy.
    pub service: String,
    /// `client` or `server`.
    pub side: String,
    /// Whole calls, as their callers saw them.
    pub calls: Figures,
    /// Those that had an attempt in the last five minutes. A server has none.
    pub endpoints: Vec<EndpointStatus>,
    /// The limits and quotas that are in force.
    pub limits: Vec<Limit>,
}

/// One endpoint of a service.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct EndpointStatus {
    /// The host and port. It is empty for calls that name none, and `_OTHER` for those past the limit.
    pub endpoint: String,
    /// Its group's number, if it is a fallback.
    pub fallback: Option<usize>,
    /// `open` or `half-open`, if one of its breakers is.
    pub breaker: Option<String>,
    /// The attempts that were sent to it.
    pub attempts: Figures,
}

/// The calls or attempts that ended in the last minute.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Figures {
    /// Those that succeeded.
    pub ok: u64,
    /// Those that were the request's own fault, such as HTTP 404.
    pub rejected: u64,
    /// All others.
    pub failed: u64,
    /// The rejected and the failed ones, by code.
    pub codes: BTreeMap<String, u64>,
    /// Attempts after a call's first.
    pub retries: u64,
    /// Calls that a fallback served.
    pub fallbacks: u64,
    /// The median time, to within a tenth.
    pub p50_ms: Option<f64>,
    /// The time that one in a hundred exceeds.
    pub p99_ms: Option<f64>,
    /// The calls that are waiting now, by what they wait for.
    pub waiting: BTreeMap<String, u32>,
    /// The last five minutes.
    pub history: History,
}

impl Figures {
    /// How many ended, in whatever way.
    pub fn total(&self) -> u64 {
        self.ok
            .saturating_add(self.rejected)
            .saturating_add(self.failed)
    }
}

/// Figures for charts. Each list has a value for each step, oldest first. The last step has not ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct History {
    /// The length of a step.
    pub step_ms: u64,
    /// Those that succeeded or were rejected.
    pub answered: Vec<u32>,
    /// Those that failed.
    pub failed: Vec<u32>,
    /// The mean time, where any ended.
    pub mean_ms: Vec<Option<f64>>,
    /// The most calls that waited at once.
    pub waiting: Vec<u32>,
}

/// One limit or quota that is in force. It prints as a phrase.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Limit {
    /// The host and port. It is empty for a server's own limits.
    pub endpoint: String,
    /// The operation that has this limit to itself. Otherwise it is empty.
    pub operation: String,
    /// What [`Figures::waiting`] calls it: `concurrency`, `rate`, `tokens` or `quota`.
    pub cause: String,
    /// `stated` in the policy, this process's part of one that is `shared`, `learned` from throttles and
    /// timeouts, or `reported` by the backend's replies.
    pub source: String,
    /// Attempts at once, or attempts or tokens a second. For a quota, what is left of it.
    pub value: f64,
    /// What a quota counts, such as `tokens`.
    pub unit: Option<String>,
    /// The time until a quota is whole again.
    pub resets_in_ms: Option<u64>,
}

impl Limit {
    pub(crate) fn new(
        endpoint: &str,
        operation: &str,
        cause: &str,
        source: &str,
        value: f64,
    ) -> Self {
        Self {
            endpoint: endpoint.into(),
            operation: operation.into(),
            cause: cause.into(),
            source: source.into(),
            value,
            unit: None,
            resets_in_ms: None,
        }
    }
}
