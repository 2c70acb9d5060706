//! The scripted backend. Like a real one, it finishes work that its caller has given up on.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::time::Duration;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tower_ballast::{Effect, Failure};

use super::scenario::{Fault, Scenario};

/// How long a rejection takes.
const ROUND_TRIP: Duration = Duration::from_millis(2);

/// `None` is success.
pub(super) type Reply = Option<Failure>;

/// Times are measured from the start of the run.
#[derive(Debug)]
pub(super) struct Backend {
    scenario: Scenario,
    /// When each request that has been given to a worker will be finished.
    busy: BinaryHeap<Reverse<Duration>>,
    /// When work will begin on each waiting request.
    queue: VecDeque<Duration>,
    /// A window of the rate limit, and the requests that it has let through.
    admitted: (u64, u32),
}

impl Backend {
    pub(super) fn new(scenario: &Scenario, replica: usize) -> Self {
        let mut scenario = scenario.clone();
        scenario.faults.retain(|_| replica == 0);
        Backend {
            scenario,
            busy: BinaryHeap::new(),
            queue: VecDeque::new(),
            admitted: (0, 0),
        }
    }

    /// Takes a request, and gives its reply with the time at which that is sent. `luck` seeds the
    /// request's own draws, so that they do not depend on what else was sent.
    pub(super) fn receive(&mut self, now: Duration, luck: u64) -> (Reply, Duration) {
        let mut luck = SmallRng::seed_from_u64(luck);
        let (error_draw, pace) = (luck.random(), luck.random_range(0.5..1.5));
        if let Some(failure) = self.scripted_failure(now, error_draw) {
            return (Some(failure), now + ROUND_TRIP);
        }
        let Some(start) = self.wait_for_worker(now) else {
            return (Some(Failure::from_code("HTTP_503")), now + ROUND_TRIP);
        };
        let slowed = self
            .scenario
            .fault_at(start)
            .filter(|fault| fault.slow_share.is_none_or(|share| luck.random_bool(share)))
            .and_then(|fault| fault.latency);
        let latency = slowed.unwrap_or(self.scenario.backend.latency);
        let end = start + latency.mul_f64(pace);
        if self.scenario.backend.workers.is_some() {
            self.busy.push(Reverse(end));
        }
        (None, end)
    }

    /// When work on a new request begins, or `None` if the queue is full.
    fn wait_for_worker(&mut self, now: Duration) -> Option<Duration> {
        while self.queue.pop_front_if(|start| *start <= now).is_some() {}
        if self.queue.is_empty() && self.next_chance(now).is_none() {
            return Some(now);
        }
        if self.queue.len() >= self.scenario.backend.queue {
            return None;
        }
        let mut start = self.queue.back().copied().unwrap_or(now);
        while let Some(later) = self.next_chance(start) {
            start = later;
        }
        self.queue.push_back(start);
        Some(start)
    }

    /// If no worker is free at `time`, the next moment at which one may be.
    fn next_chance(&mut self, time: Duration) -> Option<Duration> {
        while self.busy.peek().is_some_and(|Reverse(end)| *end <= time) {
            self.busy.pop();
        }
        let fault = self.scenario.fault_at(time);
        let left = fault.and_then(|fault| fault.workers);
        let workers = left.or(self.scenario.backend.workers)?;
        let Reverse(end) = *self.busy.peek().filter(|_| self.busy.len() >= workers)?;
        Some(fault.map_or(end, |fault| end.min(fault.until)))
    }

    fn scripted_failure(&mut self, now: Duration, error_draw: f64) -> Option<Failure> {
        let fault = self.scenario.fault_at(now)?;
        if let Some(limit) = fault.rate_limit {
            // A window is a second, or as much longer as makes its allowance a whole number.
            let allowance = limit.ceil();
            let window = (now.as_secs_f64() * (limit / allowance.max(1.0))) as u64;
            if self.admitted.0 != window {
                self.admitted = (window, 0);
            }
            if f64::from(self.admitted.1) >= allowance {
                return Some(failure(fault, "HTTP_429"));
            }
            self.admitted.1 += 1;
        }
        let code = fault.code.as_deref().unwrap_or("HTTP_503");
        (error_draw < fault.error_rate).then(|| failure(fault, code))
    }
}

fn failure(fault: &Fault, code: &str) -> Failure {
    let failure = Failure::from_code(code.to_owned());
    match fault.retry_after {
        // As over HTTP, where a 503 that says when to come back is a refusal.
        Some(wait) if code == "HTTP_503" => failure.with_hint(wait).with_effect(Effect::NotApplied),
        Some(wait) => failure.with_hint(wait),
        None => failure,
    }
}
