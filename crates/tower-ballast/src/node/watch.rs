//! Whether any node has lately been in trouble. Only then are the traits of calls worked out.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tokio::time::Instant;

use crate::limit::LONGEST_QUIET;

/// Longer than a waiting breaker or a learned limit holds new calls after its last evidence.
const LENGTH: Duration = Duration::from_secs(10);
const OFF: u64 = 0;

#[derive(Debug, Default)]
pub(crate) struct Watch {
    /// In seconds since `origin`.
    until: AtomicU64,
    origin: OnceLock<Instant>,
}

impl Watch {
    /// Notes a failure that took `took` to show, or a call that waits.
    pub(crate) fn renew(&self, took: Duration, now: Instant) {
        self.extend(took * 2, now);
    }

    /// Notes a throttle whose retry comes after `hint`. Like calls must be told from others meanwhile, even
    /// where they are few.
    pub(crate) fn note_throttle(&self, hint: Duration, now: Instant) {
        self.extend(hint.saturating_add(LONGEST_QUIET), now);
    }

    fn extend(&self, extra: Duration, now: Instant) {
        let until = self.seconds(now) + (LENGTH + extra).as_secs();
        self.until.fetch_max(until, Ordering::Relaxed);
    }

    /// While all is well, this reads one word.
    #[inline]
    pub(crate) fn is_on(&self) -> bool {
        let until = self.until.load(Ordering::Relaxed);
        until != OFF && self.lasts(until)
    }

    #[cold]
    fn lasts(&self, until: u64) -> bool {
        let is_over = self.seconds(Instant::now()) > until;
        let end = || {
            self.until
                .compare_exchange(until, OFF, Ordering::Relaxed, Ordering::Relaxed)
        };
        !(is_over && end().is_ok())
    }

    fn seconds(&self, now: Instant) -> u64 {
        (now - *self.origin.get_or_init(|| now)).as_secs()
    }
}
