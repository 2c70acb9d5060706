use tokio::time::Instant;

use super::budget::Bucket;
use super::pause::Pause;
use crate::policy::BudgetSettings;
use crate::sync::{AtomicBool, Mutex, Ordering, lock};

/// The record of one node.
#[derive(Debug)]
pub(crate) struct NodeRecord {
    pub(crate) bucket: Bucket,
    pause: Mutex<Pause>,
    /// Saves a call the lock on `pause`.
    may_be_paused: AtomicBool,
}

impl NodeRecord {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            bucket: Bucket::full(now),
            pause: Mutex::default(),
            may_be_paused: AtomicBool::new(false),
        }
    }

    pub(crate) fn may_be_paused(&self) -> bool {
        self.may_be_paused.load(Ordering::Acquire)
    }

    pub(crate) fn with_pause<R>(&self, f: impl FnOnce(&mut Pause) -> R) -> R {
        let mut pause = lock(&self.pause);
        let result = f(&mut pause);
        self.may_be_paused
            .store(!pause.is_empty(), Ordering::Release);
        result
    }

    pub(super) fn is_as_good_as_new(&self, budget: BudgetSettings, now: Instant) -> bool {
        self.with_pause(|pause| pause.forget_the_past(now));
        !self.may_be_paused() && self.bucket.is_full(budget, now)
    }
}
