//! One node's retry budget: a bucket that calls and time fill, and retries drain.

use tokio::time::Instant;

use super::Budget;

/// Kept as the debt below a full bucket, so that a new `burst` needs no adjustment.
#[derive(Debug)]
pub(super) struct Bucket {
    debt: f64,
    updated: Instant,
}

impl Bucket {
    pub(super) fn full(now: Instant) -> Self {
        Self {
            debt: 0.0,
            updated: now,
        }
    }

    pub(super) fn deposit(&mut self, retries: f64) {
        self.debt = (self.debt - retries).max(0.0);
    }

    /// Takes one retry, if there is one to take.
    pub(super) fn withdraw(&mut self, budget: Budget, now: Instant) -> bool {
        // Five deposits of 0.2 must make one retry, whatever the rounding.
        const SLACK: f64 = 1e-9;
        self.refill(budget, now);
        let allowed = self.debt + 1.0 <= f64::from(budget.burst) + SLACK;
        if allowed {
            self.debt += 1.0;
        }
        allowed
    }

    pub(super) fn is_full(&mut self, budget: Budget, now: Instant) -> bool {
        self.refill(budget, now);
        self.debt == 0.0
    }

    fn refill(&mut self, budget: Budget, now: Instant) {
        self.deposit((now - self.updated).as_secs_f64() * budget.per_second);
        self.updated = self.updated.max(now);
    }
}
