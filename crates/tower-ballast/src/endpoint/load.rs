//! How busy and how slow an endpoint is, for choosing between two.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::Instant;

use crate::outcome::{Category, Failure};
use crate::support::lock;

/// A latency counts for `1/e` of itself after this long, so that a bad endpoint is tried again.
const FADE: Duration = Duration::from_secs(10);

#[derive(Debug, Default)]
pub(crate) struct Load(Mutex<Seen>);

#[derive(Debug, Default)]
struct Seen {
    in_flight: u32,
    /// In seconds, with the time at which it held.
    latency: Option<(f64, Instant)>,
}

fn weight(age: Duration) -> f64 {
    (-age.div_duration_f64(FADE)).exp()
}

impl Load {
    /// Whether a request would likely be answered sooner here than at `other`. An endpoint that has
    /// not answered yet is taken to be as quick as the other.
    pub(super) fn is_below(&self, other: &Self, now: Instant) -> bool {
        let [(own_queue, own), (other_queue, other)] = [self, other].map(|load| {
            let seen = lock(&load.0);
            (
                f64::from(seen.in_flight) + 1.0,
                seen.latency.map(|(latency, at)| latency * weight(now - at)),
            )
        });
        let (own, other) = own.zip(other).unwrap_or((1.0, 1.0));
        (own * own_queue, own_queue) < (other * other_queue, other_queue)
    }

    /// A failure will count as a reply that took `penalty`.
    pub(crate) fn begin(self: &Arc<Self>, sent: Instant, penalty: Duration) -> LoadGuard {
        lock(&self.0).in_flight += 1;
        LoadGuard {
            load: self.clone(),
            sent: Some(sent),
            penalty,
        }
    }

    /// A peak counts at once. Anything less is averaged in, unless it is only a least time.
    fn note(&self, took: Duration, is_least: bool) {
        let (now, took, mut seen) = (Instant::now(), took.as_secs_f64(), lock(&self.0));
        let (known, kept) = seen
            .latency
            .map_or((0.0, 0.0), |(known, at)| (known, weight(now - at)));
        let share = if is_least { 0.0 } else { 1.0 - kept };
        seen.latency = Some((took.max(known * kept + took * share), now));
    }
}

/// One attempt's part in an endpoint's load, until its body has ended.
#[derive(Debug)]
pub(crate) struct LoadGuard {
    load: Arc<Load>,
    /// Taken when the head has come.
    sent: Option<Instant>,
    penalty: Duration,
}

impl LoadGuard {
    pub(crate) fn learn(&mut self, failure: Option<&Failure>) {
        let is_fault = |failure: &Failure| {
            failure.is_backends_own() && failure.category() != Category::Contention
        };
        match self.sent.take() {
            // Or else the endpoint that fails fastest would draw the most traffic.
            _ if failure.is_some_and(is_fault) => self.load.note(self.penalty, false),
            Some(sent) => self.load.note(sent.elapsed(), false),
            None => {}
        }
    }
}

impl Drop for LoadGuard {
    fn drop(&mut self) {
        if let Some(sent) = self.sent {
            self.load.note(sent.elapsed(), true);
        }
        lock(&self.load.0).in_flight -= 1;
    }
}
