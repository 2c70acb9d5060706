//! The scripted backend. Like a real one, it finishes work that its caller has given up on.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::time::Duration;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tower_ballast::{Effect, Failure};

use super::scenario::{Capacity, Fault, Kind};

/// How long a rejection takes.
const ROUND_TRIP: Duration = Duration::from_millis(2);

/// Times are measured from the start of the run.
#[derive(Debug)]
pub(super) struct Backend {
    capacity: Capacity,
    /// The faults that strike every kind of call.
    faults: Faults,
    kinds: Vec<(Kind, Faults)>,
    /// When each request that has been given to a worker will be finished.
    busy: BinaryHeap<Reverse<Duration>>,
    /// When work will begin on each waiting request.
    queue: VecDeque<Duration>,
}

/// What becomes of a request.
pub(super) struct Service {
    /// `None` is success.
    pub(super) failure: Option<Failure>,
    /// When the reply's head is sent.
    pub(super) head: Duration,
    /// How long the reply goes on after that.
    pub(super) stream: Duration,
}

/// Faults that do not overlap, in order of time.
#[derive(Debug)]
struct Faults {
    faults: Vec<Fault>,
    /// A window of the rate limit, and the requests that it has let through.
    admitted: (u64, u32),
}

impl Backend {
    pub(super) fn new(capacity: &Capacity, kinds: &[Kind], faults: &[Fault]) -> Self {
        let faults_of = |kind: Option<&str>| Faults {
            faults: Vec::from_iter(
                faults
                    .iter()
                    .filter(|it| it.kind.as_deref() == kind)
                    .cloned(),
            ),
            admitted: (0, 0),
        };
        Backend {
            capacity: capacity.clone(),
            faults: faults_of(None),
            kinds: Vec::from_iter(
                kinds
                    .iter()
                    .map(|it| (it.clone(), faults_of(Some(&it.name)))),
            ),
            busy: BinaryHeap::new(),
            queue: VecDeque::new(),
        }
    }

    /// Takes a request of a kind. `luck` seeds the request's own draws, so that they do not depend on
    /// what else was sent.
    pub(super) fn receive(&mut self, now: Duration, kind: usize, luck: u64) -> Service {
        let mut luck = SmallRng::seed_from_u64(luck);
        let (error_draw, pace) = (luck.random(), luck.random_range(0.5..1.5));
        let reject = |failure| Service {
            failure: Some(failure),
            head: now + ROUND_TRIP,
            stream: Duration::ZERO,
        };
        let own_failure = self.kinds[kind].1.failure(now, error_draw);
        if let Some(failure) = own_failure.or_else(|| self.faults.failure(now, error_draw)) {
            return reject(failure);
        }
        let Some(start) = self.wait_for_worker(now) else {
            return reject(Failure::from_code("HTTP_503"));
        };
        let (kind, own_faults) = &self.kinds[kind];
        let (fault_draw, slow_draw): (f64, f64) = (luck.random(), luck.random());
        let slowed = |faults: &Faults| {
            let fault = faults.at(start)?;
            (fault_draw < fault.slow_share.unwrap_or(1.0)).then_some(fault.latency?)
        };
        let capacity = &self.capacity;
        let latency = slowed(own_faults)
            .or_else(|| slowed(&self.faults))
            .or(capacity
                .slow_latency
                .filter(|_| slow_draw < capacity.slow_share))
            .or(kind.latency)
            .unwrap_or(capacity.latency);
        let head = start + latency.mul_f64(pace);
        if capacity.workers.is_some() {
            self.busy.push(Reverse(head + kind.stream));
        }
        Service {
            failure: None,
            head,
            stream: kind.stream,
        }
    }

    /// When work on a new request begins, or `None` if the queue is full.
    fn wait_for_worker(&mut self, now: Duration) -> Option<Duration> {
        while self.queue.pop_front_if(|start| *start <= now).is_some() {}
        if self.queue.is_empty() && self.next_chance(now).is_none() {
            return Some(now);
        }
        if self.queue.len() >= self.capacity.queue {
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
        let fault = self.faults.at(time);
        let left = fault.and_then(|fault| fault.workers);
        let workers = left.or(self.capacity.workers)?;
        let Reverse(end) = *self.busy.peek().filter(|_| self.busy.len() >= workers)?;
        Some(fault.map_or(end, |fault| end.min(fault.until)))
    }
}

impl Faults {
    fn index_at(&self, time: Duration) -> Option<usize> {
        let next = self.faults.partition_point(|fault| fault.until <= time);
        (self.faults.get(next)?.from <= time).then_some(next)
    }

    fn at(&self, time: Duration) -> Option<&Fault> {
        Some(&self.faults[self.index_at(time)?])
    }

    fn failure(&mut self, now: Duration, error_draw: f64) -> Option<Failure> {
        let fault = &self.faults[self.index_at(now)?];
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
