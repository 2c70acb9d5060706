//! How long an attempt runs before it is hedged, and how many hedges there may be.

use std::sync::Mutex;
use std::time::Duration;

use tokio::time::Instant;

use crate::node::Bucket;
use crate::policy::BudgetSettings;
use crate::support::lock;

/// A tenth of calls, and a few to begin with.
const ALLOWANCE: BudgetSettings = BudgetSettings {
    enabled: true,
    ratio: 0.1,
    per_second: 0.0,
    burst: 10,
};
const SAMPLES: usize = 1_000;
/// The percentile is worked out afresh after so many successes. There is none before the first time.
const REVIEW: usize = 20;

#[derive(Debug)]
pub(crate) struct HedgeDelay {
    /// `None` follows the 95th percentile.
    stated: Option<Duration>,
    allowance: Bucket,
    seen: Mutex<Latencies>,
}

#[derive(Debug, Default)]
struct Latencies {
    ring: Vec<Duration>,
    count: usize,
    p95: Option<Duration>,
}

impl HedgeDelay {
    pub(crate) fn new(stated: Option<Duration>) -> Self {
        Self {
            stated,
            allowance: Bucket::full(Instant::now()),
            seen: Mutex::default(),
        }
    }

    pub(super) fn get(&self) -> Option<Duration> {
        self.stated.or_else(|| lock(&self.seen).p95)
    }

    /// Takes one hedge from the allowance, if `pay` can also take it from the retry budget.
    pub(super) fn allow(&self, now: Instant, pay: impl FnOnce() -> bool) -> bool {
        self.allowance.withdraw(ALLOWANCE, now) && pay()
    }

    pub(super) fn note_success(&self, sent: Instant) {
        self.allowance.deposit(ALLOWANCE.ratio);
        if self.stated.is_some() {
            return;
        }
        let (took, seen) = (sent.elapsed(), &mut *lock(&self.seen));
        match seen.ring.get_mut(seen.count % SAMPLES) {
            Some(oldest) => *oldest = took,
            None => seen.ring.push(took),
        }
        seen.count = seen.count.wrapping_add(1);
        if seen.count.is_multiple_of(REVIEW) {
            let rank = seen.ring.len() * 95 / 100;
            seen.p95 = Some(*seen.ring.clone().select_nth_unstable(rank).1);
        }
    }
}
