//! The script of a simulation: the callers, the backend, and what goes wrong when.

use std::time::Duration;

use anyhow::ensure;

const MAX_CALLS: f64 = 2e6;

#[derive(Clone, Debug)]
pub(crate) struct Scenario {
    pub(crate) name: String,
    pub(crate) description: String,
    /// Calls a second, on average.
    pub(crate) rate: f64,
    pub(super) duration: Option<Duration>,
    /// Whether the calls are safe to repeat.
    pub(crate) safe: bool,
    /// The policy's operation that the calls belong to.
    pub(crate) operation: String,
    /// The calls that may be under way at once, as in a fixed pool of workers. Unlimited if unset.
    pub(crate) callers: Option<usize>,
    /// Client processes, each with breakers and limits of its own.
    pub(crate) processes: usize,
    /// One, with no name, unless the file lists some.
    pub(crate) kinds: Vec<Kind>,
    pub(crate) bursts: Vec<Burst>,
    pub(crate) backend: Capacity,
    /// What answers for the policy's `[[fallback]]` groups. No fault strikes it.
    pub(crate) fallback: Option<Capacity>,
    pub(crate) faults: Vec<Fault>,
}

/// A kind of call. What it leaves unset is as the scenario and its backend say.
#[derive(Clone, Debug, Default)]
pub(crate) struct Kind {
    pub(crate) name: String,
    /// Its part of `rate`, against the other kinds' weights. 1 if unset.
    pub(super) weight: Option<f64>,
    pub(crate) safe: Option<bool>,
    pub(crate) operation: Option<String>,
    pub(crate) latency: Option<Duration>,
    /// How long a reply goes on after its head.
    pub(crate) stream: Duration,
}

/// Calls that come all at once, beside those of `rate`.
#[derive(Clone, Debug)]
pub(crate) struct Burst {
    pub(crate) at: Duration,
    pub(crate) calls: u32,
}

#[derive(Clone, Debug)]
pub(crate) struct Capacity {
    pub(crate) latency: Duration,
    /// The share of healthy replies that take `slow_latency` instead.
    pub(crate) slow_share: f64,
    pub(crate) slow_latency: Option<Duration>,
    /// Requests worked on at once. Unlimited if unset.
    pub(crate) workers: Option<usize>,
    /// Requests that may wait for a worker.
    pub(crate) queue: usize,
    /// Each has these workers and this queue. Faults strike the first.
    pub(crate) replicas: usize,
}

#[derive(Clone, Debug)]
pub(crate) struct Fault {
    pub(crate) from: Duration,
    pub(crate) until: Duration,
    /// The one kind of call that it strikes. All, if unset.
    pub(crate) kind: Option<String>,
    pub(crate) error_rate: f64,
    pub(crate) code: Option<String>,
    pub(crate) latency: Option<Duration>,
    /// The share of requests that take `latency`. All, if unset.
    pub(crate) slow_share: Option<f64>,
    /// The backend's workers that are left.
    pub(crate) workers: Option<usize>,
    pub(crate) rate_limit: Option<f64>,
    pub(crate) retry_after: Option<Duration>,
}

impl Default for Capacity {
    fn default() -> Self {
        Capacity {
            latency: Duration::from_millis(50),
            slow_share: 0.0,
            slow_latency: None,
            workers: None,
            queue: 1_000,
            replicas: 1,
        }
    }
}

impl Scenario {
    pub(crate) fn operation_of<'a>(&'a self, kind: &'a Kind) -> &'a str {
        kind.operation.as_deref().unwrap_or(&self.operation)
    }

    /// The length of the run. Unless it is given, a breaker with this `recovery` has time to close.
    pub(crate) fn seconds(&self, recovery: Duration) -> anyhow::Result<usize> {
        let aftermath = recovery.min(Duration::from_secs(3_600)) + Duration::from_secs(120);
        let seconds = self
            .duration
            .unwrap_or(self.faults_end() + aftermath)
            .as_secs_f64()
            .ceil();
        let in_bursts: f64 = self.bursts.iter().map(|it| f64::from(it.calls)).sum();
        let calls = seconds * self.rate + in_bursts;
        ensure!(
            calls <= MAX_CALLS,
            "makes {calls:.0} calls, over the limit of {MAX_CALLS}: lower `rate` or `duration`"
        );
        Ok(seconds as usize)
    }

    pub(crate) fn faults_end(&self) -> Duration {
        let ends = self.faults.iter().map(|fault| fault.until);
        ends.max().unwrap_or_default()
    }

    /// The requests a second that the healthy backend can serve, if that is limited.
    pub(crate) fn capacity(&self) -> Option<f64> {
        self.backend.workers.map(|workers| {
            (workers * self.backend.replicas) as f64 / self.backend.latency.as_secs_f64()
        })
    }
}

impl Kind {
    pub(crate) fn weight(&self) -> f64 {
        self.weight.unwrap_or(1.0)
    }
}
