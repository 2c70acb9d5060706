//! Counts what happens in one run, and works out its figures.

use std::time::Duration;

use serde::Serialize;

use super::scenario::Scenario;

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
    calls: Vec<CallRecord>,
    ended: usize,
}

#[derive(Debug)]
struct CallRecord {
    kind: usize,
    /// The second in which it arrived.
    second: usize,
    /// How often the backend did its work.
    executions: u32,
    took: Duration,
    succeeded: bool,
}

#[derive(Debug, Serialize)]
pub(super) struct Outcome {
    pub(super) strategy: &'static str,
    #[serde(flatten)]
    pub(super) all: Figures,
    pub(super) requests: u64,
    /// Requests for each call.
    pub(super) load: f64,
    pub(super) peak_requests_per_second: u32,
    /// From the end of the last fault. `None` if the run ended first.
    pub(super) recovery_ms: Option<u64>,
    pub(super) kinds: Vec<KindOutcome>,
    pub(super) timeline: Vec<Second>,
}

#[derive(Debug, Serialize)]
pub(super) struct KindOutcome {
    name: String,
    #[serde(flatten)]
    pub(super) figures: Figures,
}

/// How some calls fared.
#[derive(Debug, Serialize)]
pub(super) struct Figures {
    calls: usize,
    succeeded: usize,
    pub(super) success_rate: f64,
    pub(super) success_within_5s_rate: f64,
    /// Calls whose work the backend did more than once.
    pub(super) repeated: usize,
    /// The time within which half of all the calls had succeeded, if that many did.
    median_ms: Option<u64>,
    pub(super) success_latency_ms: Option<Percentiles>,
    pub(super) failure_latency_ms: Option<Percentiles>,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub(super) struct Percentiles {
    pub(super) p50: u64,
    pub(super) p90: u64,
    pub(super) p95: u64,
    pub(super) p99: u64,
}

impl Figures {
    fn of<'a>(calls: impl Iterator<Item = &'a CallRecord>) -> Self {
        let (mut successes, mut failures, mut repeated) = (Vec::new(), Vec::new(), 0);
        for call in calls {
            repeated += usize::from(call.executions > 1);
            match call.succeeded {
                true => successes.push(call.took),
                false => failures.push(call.took),
            }
        }
        successes.sort_unstable();
        failures.sort_unstable();
        let calls = successes.len() + failures.len();
        let share = |count: usize| count as f64 / calls.max(1) as f64;
        Figures {
            calls,
            succeeded: successes.len(),
            success_rate: share(successes.len()),
            success_within_5s_rate: share(successes.iter().filter(|it| **it <= PROMPT).count()),
            repeated,
            median_ms: successes.get(calls / 2).map(|it| it.as_millis() as u64),
            success_latency_ms: percentiles(&successes),
            failure_latency_ms: percentiles(&failures),
        }
    }
}

impl Tally {
    pub(super) fn new(seconds: usize) -> Self {
        Tally {
            timeline: vec![Second::default(); seconds],
            calls: Vec::new(),
            ended: 0,
        }
    }

    /// The call's number, or `None` after the end of the run.
    pub(super) fn call_arrived(&mut self, now: Duration, kind: usize) -> Option<usize> {
        let second = now.as_secs() as usize;
        self.timeline.get_mut(second)?.calls += 1;
        self.calls.push(CallRecord {
            kind,
            second,
            executions: 0,
            took: Duration::ZERO,
            succeeded: false,
        });
        Some(self.calls.len() - 1)
    }

    pub(super) fn request_arrived(&mut self, now: Duration, call: Option<usize>, executed: bool) {
        if let Some(second) = self.timeline.get_mut(now.as_secs() as usize) {
            second.requests += 1;
        }
        if let Some(call) = call {
            self.calls[call].executions += u32::from(executed);
        }
    }

    pub(super) fn call_ended(&mut self, call: usize, took: Duration, succeeded: bool) {
        let call = &mut self.calls[call];
        call.took = took;
        call.succeeded = succeeded;
        self.timeline[call.second].succeeded += u32::from(succeeded);
        self.ended += 1;
    }

    pub(super) fn has_open_calls(&self) -> bool {
        self.ended < self.calls.len()
    }

    pub(super) fn outcome(&self, strategy: &'static str, scenario: &Scenario) -> Outcome {
        let each_second = self.timeline.iter().map(|second| second.requests);
        let requests: u64 = each_second.clone().map(u64::from).sum();
        let kinds = scenario.kinds.iter().enumerate();
        let kinds = kinds.map(|(index, kind)| KindOutcome {
            name: kind.name.clone(),
            figures: Figures::of(self.calls.iter().filter(|call| call.kind == index)),
        });
        Outcome {
            strategy,
            all: Figures::of(self.calls.iter()),
            requests,
            load: requests as f64 / self.calls.len().max(1) as f64,
            peak_requests_per_second: each_second.max().unwrap_or(0),
            recovery_ms: self
                .healthy_from()
                .map(|time| time.saturating_sub(scenario.faults_end()).as_millis() as u64),
            kinds: kinds.collect(),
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

/// By nearest rank, of sorted latencies.
fn percentiles(latencies: &[Duration]) -> Option<Percentiles> {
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
