//! Whether prompt calls need all of a node's quota. It counts calls, and not seconds, so it also works
//! where too few come to give a rate.

use std::time::Duration;

use tokio::time::Instant;

/// A throttle of a prompt attempt takes this many attempts to make up for. So contention lasts while one
/// in three is throttled, which random throttles seldom reach.
const THROTTLE: f64 = 3.0;
/// One throttle does not reach this score, and two together do.
const HIGH: f64 = THROTTLE;
const HIGHEST: f64 = 16.0;
/// New calls have stopped after so many of their usual gaps, or after this long.
const QUIET_GAPS: u32 = 8;
pub(crate) const LONGEST_QUIET: Duration = Duration::from_secs(60);
/// The usual gap is the mean of about this many.
const GAPS: u32 = 16;

#[derive(Debug)]
pub(super) struct Contention {
    score: f64,
    /// Of the recent attempts.
    prompt_share: f64,
    /// The throttled attempts that no retry has followed yet.
    unretried: u32,
    /// Whether a new call has come before such a retry. A caller that makes one call at a time has none
    /// to make room for.
    has_overlap: bool,
    last_new_call: Instant,
    /// The last new call or success. Gaps count from here, or else each hold of a fixed pool's callers
    /// would lengthen the next.
    last_activity: Instant,
    mean_gap: Duration,
    gaps: u32,
}

impl Contention {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            score: 0.0,
            prompt_share: 1.0,
            unretried: 0,
            has_overlap: false,
            last_new_call: now,
            last_activity: now,
            mean_gap: Duration::ZERO,
            gaps: 0,
        }
    }

    pub(super) fn note_new_call(&mut self, now: Instant) {
        let gap = (now - self.last_activity).min(LONGEST_QUIET);
        self.gaps = (self.gaps + 1).min(GAPS);
        self.mean_gap = (self.mean_gap * (self.gaps - 1) + gap) / self.gaps;
        self.has_overlap |= self.unretried > 0;
        self.last_new_call = now;
        self.last_activity = now;
    }

    pub(super) fn note_sent(&mut self, is_prompt: bool) {
        self.prompt_share += (f64::from(is_prompt) - self.prompt_share) / 8.0;
        self.score = (self.score - f64::from(is_prompt)).max(0.0);
    }

    pub(super) fn note_retry(&mut self) {
        self.unretried = self.unretried.saturating_sub(1);
    }

    pub(super) fn note_success(&mut self, now: Instant) {
        self.last_activity = now;
    }

    pub(super) fn note_throttle(&mut self) {
        self.unretried = self.unretried.saturating_add(1);
        self.score = (self.score + THROTTLE * self.prompt_share).min(HIGHEST);
    }

    /// Whether new calls are still coming, and more than one prompt attempt has lately been throttled.
    pub(super) fn is_high(&self, now: Instant) -> bool {
        self.score > HIGH && !self.is_quiet(now)
    }

    pub(super) fn is_quiet(&self, now: Instant) -> bool {
        let longest_gap = (self.mean_gap * QUIET_GAPS).min(LONGEST_QUIET);
        !self.has_overlap || now - self.last_new_call >= longest_gap
    }
}
