//! Whether a node has room for the retry of a timeout. It reads no clock.
//!
//! An overloaded node still works on what has timed out, so a retry would add to its queue. A few
//! retries are taken on trust. Any more must be earned by quick replies, which show that there is no
//! queue.

use std::time::Duration;

use tokio::time::Instant;

const TRUSTED: f64 = 2.0;
/// Trust comes back with so many quick replies, or after this long with no timeout.
const REPLIES_FOR_TRUST: f64 = 40.0;
const DISTRUST: Duration = Duration::from_secs(60);
/// The same while nothing has succeeded since. Many clients that each call seldom would otherwise all
/// trust the node afresh, and their retries would keep its queue full.
const SILENT_DISTRUST: Duration = Duration::from_secs(600);

#[derive(Debug)]
pub(super) struct RetryRoom {
    trusted: f64,
    last_timeout: Instant,
    distrust: Duration,
    earned: f64,
    earned_until: Instant,
}

impl RetryRoom {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            trusted: TRUSTED,
            last_timeout: now,
            distrust: Duration::ZERO,
            earned: 0.0,
            earned_until: now,
        }
    }

    pub(super) fn note_timeout(&mut self, now: Instant) {
        if self.is_as_good_as_new(now) {
            self.trusted = TRUSTED;
        }
        (self.last_timeout, self.distrust) = (now, SILENT_DISTRUST);
    }

    pub(super) fn note_success(&mut self) {
        self.distrust = self.distrust.min(DISTRUST);
    }

    /// It earns one retry, which must be used within `lasts`.
    pub(super) fn note_quick_reply(&mut self, lasts: Duration, now: Instant) {
        self.trusted = TRUSTED.min(self.trusted + TRUSTED / REPLIES_FOR_TRUST);
        self.earned = self.earned(now) + 1.0;
        self.earned_until = now + lasts;
    }

    pub(super) fn take(&mut self, now: Instant) -> bool {
        self.earned = self.earned(now);
        let mut saved = [&mut self.earned, &mut self.trusted].into_iter();
        saved
            .find(|count| **count >= 1.0)
            .map(|count| *count -= 1.0)
            .is_some()
    }

    pub(super) fn is_as_good_as_new(&self, now: Instant) -> bool {
        self.trusted >= TRUSTED || now - self.last_timeout >= self.distrust
    }

    fn earned(&self, now: Instant) -> f64 {
        match now <= self.earned_until {
            true => self.earned,
            false => 0.0,
        }
    }
}
