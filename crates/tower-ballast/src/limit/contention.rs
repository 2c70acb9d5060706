//! Whether prompt calls need all of a node's quota. It counts calls, and not seconds, so it also works
//! where too few come to give a rate.

use std::time::Duration;

use tokio::time::Instant;

/// A throttle of a prompt call takes this many unthrottled ones to make up for.
const THROTTLE: f64 = 4.0;
/// With no new call for this long, there is nobody to leave the quota to.
const LONGEST_QUIET: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub(super) struct Contention {
    score: f64,
    /// Of the recent attempts.
    prompt_share: f64,
    last_new_call: Instant,
    mean_gap: Duration,
}

impl Contention {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            score: 0.0,
            prompt_share: 0.0,
            last_new_call: now,
            mean_gap: Duration::ZERO,
        }
    }

    pub(super) fn note_new_call(&mut self, now: Instant) {
        let gap = (now - self.last_new_call).min(LONGEST_QUIET);
        self.mean_gap = (self.mean_gap * 7 + gap) / 8;
        self.last_new_call = now;
    }

    pub(super) fn note_sent(&mut self, is_prompt: bool) {
        self.prompt_share += (f64::from(is_prompt) - self.prompt_share) / 8.0;
        self.score = (self.score - f64::from(is_prompt)).max(0.0);
    }

    pub(super) fn note_throttle(&mut self) {
        self.score = (self.score + THROTTLE * self.prompt_share).min(4.0 * THROTTLE);
    }

    /// Whether prompt calls are still coming, and more than one of them has lately been throttled.
    pub(super) fn is_high(&self, now: Instant) -> bool {
        self.score > THROTTLE && !self.is_quiet(now)
    }

    pub(super) fn is_quiet(&self, now: Instant) -> bool {
        now - self.last_new_call >= (self.mean_gap * 4).min(LONGEST_QUIET)
    }
}
