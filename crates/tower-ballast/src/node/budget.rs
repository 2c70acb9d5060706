//! One node's retry budget: a bucket that calls and time fill, and retries drain.

use tokio::time::Instant;

use crate::policy::BudgetSettings;
use crate::sync::{AtomicU64, Mutex, Ordering, lock};

impl BudgetSettings {
    /// Every call earns more retries than it can make.
    pub(crate) const UNLIMITED: Self = Self {
        enabled: false,
        ratio: f64::MAX,
        per_second: 1e9,
        burst: u32::MAX,
    };
}

#[derive(Debug)]
pub(crate) struct Bucket {
    /// An `f64`: the debt below a full bucket, so that a new `burst` needs no adjustment.
    debt: AtomicU64,
    refilled: Mutex<Instant>,
}

impl Bucket {
    pub(crate) fn full(now: Instant) -> Self {
        Self {
            debt: AtomicU64::new(0.0_f64.to_bits()),
            refilled: Mutex::new(now),
        }
    }

    pub(crate) fn deposit(&self, retries: f64) {
        self.update(|debt| (debt > 0.0).then_some((debt - retries).max(0.0)));
    }

    /// Takes one retry, if there is one to take.
    pub(crate) fn withdraw(&self, budget: BudgetSettings, now: Instant) -> bool {
        // Five deposits of 0.2 must make one retry, whatever the rounding.
        const SLACK: f64 = 1e-9;
        self.refill(budget, now);
        self.update(|debt| Some(debt + 1.0).filter(|debt| *debt <= f64::from(budget.burst) + SLACK))
    }

    pub(super) fn is_full(&self, budget: BudgetSettings, now: Instant) -> bool {
        self.refill(budget, now);
        f64::from_bits(self.debt.load(Ordering::Relaxed)) == 0.0
    }

    fn refill(&self, budget: BudgetSettings, now: Instant) {
        let mut refilled = lock(&self.refilled);
        self.deposit((now - *refilled).as_secs_f64() * budget.per_second);
        *refilled = now.max(*refilled);
    }

    fn update(&self, f: impl Fn(f64) -> Option<f64>) -> bool {
        let f = |debt| f(f64::from_bits(debt)).map(f64::to_bits);
        self.debt
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, f)
            .is_ok()
    }
}
