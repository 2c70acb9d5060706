//! How busy, slow and faulty an endpoint is, for choosing between two.
//!
//! The choice goes by the work in flight, streams included. Latency matters only as far as it is a
//! large part of a call's whole time.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::Instant;

use crate::outcome::{Category, Failure};
use crate::support::lock;

/// A latency or a failure counts for `1/e` of itself after this long, so that a bad endpoint is tried again.
const FADE: Duration = Duration::from_secs(10);
/// The least time, in seconds, that a reply is taken to need after its head, and that an open stream is.
/// Latencies well below it only break ties.
const LEAST_BODY: f64 = 0.01;
const LEAST_STREAM: f64 = 0.25;
/// An endpoint that has just failed counts as this many times as busy. Or else the one that fails
/// fastest would draw the most traffic.
const PENALTY: f64 = 100.0;

#[derive(Debug, Default)]
pub(crate) struct Load(Mutex<LoadState>);

#[derive(Clone, Copy, Debug, Default)]
struct LoadState {
    in_flight: u32,
    /// Those of them whose heads have come.
    streams: u32,
    /// The sum of their ages in seconds, with the time at which it held.
    stream_time: Option<(f64, Instant)>,
    /// In seconds, likewise.
    latency: Option<(f64, Instant)>,
    failed_at: Option<Instant>,
    /// The share of recent replies that rejected their request.
    rejected: Option<f64>,
}

fn weight(age: Duration) -> f64 {
    (-age.div_duration_f64(FADE)).exp()
}

impl LoadState {
    fn latency(&self, now: Instant) -> Option<f64> {
        self.latency.map(|(latency, at)| latency * weight(now - at))
    }

    fn stream_time(&self, now: Instant) -> f64 {
        let grown =
            |(sum, at): (f64, Instant)| sum + f64::from(self.streams) * (now - at).as_secs_f64();
        self.stream_time.map_or(0.0, grown).max(0.0)
    }

    fn busyness(&self, now: Instant) -> f64 {
        let fault = self.failed_at.map_or(0.0, |at| weight(now - at));
        (f64::from(self.in_flight) + 1.0) * (1.0 + PENALTY * fault)
    }

    fn mostly_rejects(&self) -> bool {
        self.rejected.is_some_and(|share| share > 0.5)
    }

    /// A peak counts at once. Anything less is averaged in, unless it is only a least time.
    fn note_latency(&mut self, took: Duration, is_least: bool, now: Instant) {
        let (known, kept) = self
            .latency
            .map_or((0.0, 0.0), |(known, at)| (known, weight(now - at)));
        let (took, share) = (took.as_secs_f64(), if is_least { 0.0 } else { 1.0 - kept });
        self.latency = Some((took.max(known * kept + took * share), now));
    }
}

impl Load {
    /// Whether a request would likely be served sooner here than at `other`. An endpoint that has
    /// not answered yet is taken to be as quick as the other.
    pub(super) fn is_below(&self, other: &Self, now: Instant) -> bool {
        let [own, other] = [self, other].map(|load| *lock(&load.0));
        let body_time = match own.streams + other.streams {
            0 => LEAST_BODY,
            streams => {
                LEAST_STREAM + (own.stream_time(now) + other.stream_time(now)) / f64::from(streams)
            }
        };
        let (own_latency, other_latency) =
            own.latency(now).zip(other.latency(now)).unwrap_or_default();
        own.busyness(now) * (own_latency + body_time)
            < other.busyness(now) * (other_latency + body_time)
    }

    /// Whether it may be idle only because it rejects requests that `other` would serve.
    pub(super) fn rejects_more_than(&self, other: &Self) -> bool {
        let [own, other] = [self, other].map(|load| lock(&load.0).mostly_rejects());
        own && !other
    }

    pub(crate) fn begin(self: &Arc<Self>, sent: Instant) -> LoadGuard {
        lock(&self.0).in_flight += 1;
        LoadGuard {
            load: self.clone(),
            sent,
            answered: None,
        }
    }
}

/// One attempt's part in an endpoint's load, until its body has ended.
#[derive(Debug)]
pub(crate) struct LoadGuard {
    load: Arc<Load>,
    sent: Instant,
    answered: Option<Instant>,
}

impl LoadGuard {
    /// Learns from the head, and again from the end of a body.
    pub(crate) fn learn(&mut self, failure: Option<&Failure>) {
        let (now, mut seen) = (Instant::now(), lock(&self.load.0));
        let is_fault =
            failure.is_some_and(|it| it.is_backends_own() && it.category() != Category::Contention);
        if is_fault {
            seen.failed_at = Some(now);
        }
        if self.answered.is_some() {
            return;
        }
        self.answered = Some(now);
        seen.stream_time = Some((seen.stream_time(now), now));
        seen.streams += 1;
        // A quick failure or rejection says nothing of how long the work takes.
        seen.note_latency(now - self.sent, failure.is_some(), now);
        let is_rejection = f64::from(failure.is_some() && !is_fault);
        let share = seen.rejected.get_or_insert(is_rejection);
        *share += (is_rejection - *share) / 4.0;
    }
}

impl Drop for LoadGuard {
    fn drop(&mut self) {
        let (now, mut seen) = (Instant::now(), lock(&self.load.0));
        seen.in_flight -= 1;
        match self.answered {
            Some(at) => {
                seen.stream_time = Some((seen.stream_time(now) - (now - at).as_secs_f64(), now));
                seen.streams -= 1;
            }
            None => seen.note_latency(now - self.sent, true, now),
        }
    }
}
