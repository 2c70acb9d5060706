//! Counts what happens in one run, and works out its figures.

use std::time::Duration;

use serde::Serialize;

/// A second is healthy if this share of the calls that began in it succeeded.
const HEALTHY: f64 = 0.95;
/// A run that ends with fewer healthy seconds than this has not shown a recovery.
const SETTLED_SECONDS: usize = 10;
/// Waiting trades time for success, so successes that came this soon are also counted apart.
const PROMPT: Duration = Duration::from_secs(5);

/// Calls are counted in the second that they began, and requests in the one that they arrived.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub(super) struct Second {
    pub(super) calls: u32,
    pub(super) succeeded: u32,
    pub(super) requests: u32,
}

#[derive(Debug)]
pub(super) struct Tally {
    timeline: Vec<Second>,
    /// How often the backend did the work of each call.
    executions: Vec<u32>,
    successes: Vec<Duration>,
    failures: Vec<Duration>,
}

#[derive(Debug, Serialize)]
pub(super) struct Outcome {
    pub(super) strategy: &'static str,
    pub(super) calls: usize,
    pub(super) succeeded: usize,
    pub(super) success_rate: f64,
    pub(super) success_within_5s_rate: f64,
    pub(super) requests: u64,
    /// Requests for each call.
    pub(super) load: f64,
    pub(super) peak_requests_per_second: u32,
    /// Calls whose work the backend did more than once.
    pub(super) repeated: usize,
    pub(super) success_latency_ms: Option<Percentiles>,
    pub(super) failure_latency_ms: Option<Percentiles>,
    /// From the end of the last fault. `None` if the run ended first.
    pub(super) recovery_ms: Option<u64>,
    pub(super) timeline: Vec<Second>,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub(super) struct Percentiles {
    pub(super) p50: u64,
    pub(super) p90: u64,
    pub(super) p95: u64,
    pub(super) p99: u64,
}

impl Tally {
    pub(super) fn new(seconds: usize) -> Self {
        let timeline = vec![Second::default(); seconds];
        Tally {
            timeline,
            executions: Vec::new(),
            successes: Vec::new(),
            failures: Vec::new(),
        }
    }

    /// The call's number, or `None` after the end of the run.
    pub(super) fn call_began(&mut self, now: Duration) -> Option<usize> {
        self.second(now)?.calls += 1;
        self.executions.push(0);
        Some(self.executions.len() - 1)
    }

    pub(super) fn request_arrived(&mut self, now: Duration, call: Option<usize>, executed: bool) {
        if let Some(second) = self.second(now) {
            second.requests += 1;
        }
        if let Some(call) = call {
            self.executions[call] += u32::from(executed);
        }
    }

    pub(super) fn call_ended(&mut self, began: Duration, now: Duration, succeeded: bool) {
        if let Some(second) = self.second(began) {
            second.succeeded += u32::from(succeeded);
            let latencies = if succeeded {
                &mut self.successes
            } else {
                &mut self.failures
            };
            latencies.push(now - began);
        }
    }

    pub(super) fn has_open_calls(&self) -> bool {
        self.successes.len() + self.failures.len() < self.executions.len()
    }

    fn second(&mut self, time: Duration) -> Option<&mut Second> {
        self.timeline.get_mut(time.as_secs() as usize)
    }

    pub(super) fn outcome(&mut self, strategy: &'static str, faults_end: Duration) -> Outcome {
        let calls = self.executions.len();
        let requests = self
            .timeline
            .iter()
            .map(|second| u64::from(second.requests))
            .sum();
        let per_call = |count: f64| count / calls.max(1) as f64;
        let prompt = self.successes.iter().filter(|took| **took <= PROMPT);
        Outcome {
            strategy,
            calls,
            succeeded: self.successes.len(),
            success_rate: per_call(self.successes.len() as f64),
            success_within_5s_rate: per_call(prompt.count() as f64),
            requests,
            load: per_call(requests as f64),
            peak_requests_per_second: self
                .timeline
                .iter()
                .map(|second| second.requests)
                .max()
                .unwrap_or(0),
            repeated: self.executions.iter().filter(|count| **count > 1).count(),
            success_latency_ms: percentiles(&mut self.successes),
            failure_latency_ms: percentiles(&mut self.failures),
            recovery_ms: self
                .healthy_from()
                .map(|time| time.saturating_sub(faults_end).as_millis() as u64),
            timeline: self.timeline.clone(),
        }
    }

    fn healthy_from(&self) -> Option<Duration> {
        let unhealthy =
            |second: &Second| f64::from(second.succeeded) < HEALTHY * f64::from(second.calls);
        let Some(last) = self.timeline.iter().rposition(unhealthy) else {
            return Some(Duration::ZERO);
        };
        let after = &self.timeline[last + 1..];
        let settled = after.len() >= SETTLED_SECONDS && after.iter().any(|second| second.calls > 0);
        settled.then(|| Duration::from_secs(last as u64 + 1))
    }
}

/// By nearest rank.
fn percentiles(latencies: &mut [Duration]) -> Option<Percentiles> {
    latencies.sort_unstable();
    let at = |percent: usize| {
        let rank = (latencies.len() * percent).div_ceil(100);
        Some(latencies[rank.checked_sub(1)?].as_millis() as u64)
    };
    Some(Percentiles {
        p50: at(50)?,
        p90: at(90)?,
        p95: at(95)?,
        p99: at(99)?,
    })
}
