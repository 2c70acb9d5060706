//! How fast the calls that have waited may follow, once their node has recovered.
//!
//! They come on top of the new calls, and whatever the node has no room for delays those. A quick node
//! shows a queue of its own at once, in its latency, and the rate then falls. A slow node shows it too
//! late, so it is given little more than its usual traffic. So is a node that turns calls away.

use std::time::Duration;

use tokio::time::Instant;

/// The demand is the most that has come in any such window.
const WINDOW: Duration = Duration::from_secs(5);

/// As shares of the demand: what even a slow node is given, and the most that any is.
const LEAST_SHARE: f64 = 0.2;
const MOST_SHARE: f64 = 2.0;
/// Beyond the least share, the calls that catch up may keep this many seconds of demand in flight.
const EXTRA_WORK: f64 = 0.15;
/// After a failure they get only the least share for this long.
const CROWDED: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub(crate) struct CatchUp {
    /// In calls a second, of the windows that have ended.
    peak: f64,
    /// The present window's calls, and when its first and last came.
    calls: f64,
    first: Instant,
    last: Instant,
    /// Of recent successes, in seconds.
    latency: Option<f64>,
    crowded_until: Instant,
}

impl CatchUp {
    pub(crate) fn new(now: Instant) -> Self {
        Self {
            peak: 0.0,
            calls: 0.0,
            first: now,
            last: now,
            latency: None,
            crowded_until: now,
        }
    }

    pub(crate) fn note_arrival(&mut self, now: Instant) {
        if self.calls == 0.0 || now - self.first >= WINDOW {
            self.peak = self.demand();
            self.calls = 0.0;
            self.first = now;
        }
        self.calls += 1.0;
        self.last = now;
    }

    pub(crate) fn note_success(&mut self, took: Duration) {
        let took = took.as_secs_f64();
        let latency = self.latency.get_or_insert(took);
        *latency += (took - *latency) / 8.0;
    }

    /// The node may have turned a call away for lack of room.
    pub(crate) fn note_failure(&mut self, now: Instant) {
        self.crowded_until = now + CROWDED;
    }

    /// In calls a second.
    pub(crate) fn rate(&self, now: Instant) -> f64 {
        let extra = match now < self.crowded_until {
            true => 0.0,
            false => EXTRA_WORK / self.latency(),
        };
        self.demand() * (LEAST_SHARE + extra).min(MOST_SHARE)
    }

    /// In seconds, and zero until a success has been seen.
    pub(crate) fn latency(&self) -> f64 {
        self.latency.unwrap_or(0.0)
    }

    /// In calls a second.
    pub(crate) fn demand(&self) -> f64 {
        let span = (self.last - self.first).as_secs_f64().max(1.0);
        self.peak.max(self.calls.max(1.0) / span)
    }
}
