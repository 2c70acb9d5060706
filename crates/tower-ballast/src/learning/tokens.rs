//! A token bucket whose rate may change at any time.

use std::time::Duration;

use tokio::time::Instant;

/// A timer may fire this late, and the tokens that have come meanwhile must not be lost.
const TIMER_SLACK: f64 = 0.005;
/// The longest wait that is asked for, since the rate may be higher by then.
const LONGEST_WAIT: f64 = 1.0;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Tokens {
    level: f64,
    filled_at: Instant,
}

impl Tokens {
    pub(crate) fn new(level: f64, now: Instant) -> Self {
        Self {
            level,
            filled_at: now,
        }
    }

    /// Takes a token, or says when to ask again. Time fills the bucket up to `depth`.
    pub(crate) fn take(&mut self, rate: f64, depth: f64, now: Instant) -> Result<(), Instant> {
        let earned = rate * (now - self.filled_at).as_secs_f64();
        let full = depth + rate * TIMER_SLACK;
        self.level = (self.level + earned).min(full).max(self.level);
        self.filled_at = self.filled_at.max(now);
        // A rounding error must not ask for another wait.
        if self.level >= 1.0 - 1e-3 {
            self.level -= 1.0;
            return Ok(());
        }
        let wait = ((1.0 - self.level) / rate).min(LONGEST_WAIT);
        Err(now + Duration::from_secs_f64(wait).max(Duration::from_micros(1)))
    }
}
