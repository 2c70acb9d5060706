//! The scripted backend. Like a real one, it finishes work that its caller has given up on.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::time::Duration;

use rand::rngs::StdRng;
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
    rng: StdRng,
    /// When each worker will have finished all that it has been given.
    workers: BinaryHeap<Reverse<Duration>>,
    /// When work will begin on each waiting request.
    queue: VecDeque<Duration>,
    /// A second, and the requests that the rate limit has let through in it.
    admitted: (u64, u32),
}

impl Backend {
    pub(super) fn new(scenario: &Scenario, seed: u64) -> Self {
        Backend {
            workers: vec![Reverse(Duration::ZERO); scenario.backend.workers.unwrap_or(0)].into(),
            scenario: scenario.clone(),
            rng: StdRng::seed_from_u64(seed),
            queue: VecDeque::new(),
            admitted: (0, 0),
        }
    }

    /// Takes a request, and gives its reply with the time at which that is sent.
    pub(super) fn receive(&mut self, now: Duration) -> (Reply, Duration) {
        if let Some(failure) = self.scripted_failure(now) {
            return (Some(failure), now + ROUND_TRIP);
        }
        while self.queue.pop_front_if(|start| *start <= now).is_some() {}
        let start = self
            .workers
            .peek()
            .map_or(now, |Reverse(free)| now.max(*free));
        if start > now && self.queue.len() >= self.scenario.backend.queue {
            return (Some(Failure::from_code("HTTP_503")), now + ROUND_TRIP);
        }
        let slowed = self
            .scenario
            .fault_at(start)
            .and_then(|fault| fault.latency);
        let latency = slowed.unwrap_or(self.scenario.backend.latency);
        let end = start + latency.mul_f64(self.rng.random_range(0.5..1.5));
        if self.workers.pop().is_some() {
            self.workers.push(Reverse(end));
            self.queue.push_back(start);
        }
        (None, end)
    }

    fn scripted_failure(&mut self, now: Duration) -> Option<Failure> {
        let fault = self.scenario.fault_at(now)?;
        if self.admitted.0 != now.as_secs() {
            self.admitted = (now.as_secs(), 0);
        }
        if fault
            .rate_limit
            .is_some_and(|limit| self.admitted.1 >= limit)
        {
            return Some(failure(fault, "HTTP_429"));
        }
        self.admitted.1 += 1;
        let code = fault.code.as_deref().unwrap_or("HTTP_503");
        self.rng
            .random_bool(fault.error_rate)
            .then(|| failure(fault, code))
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
