//! Counts a closed breaker's failures.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

use super::BreakerSettings;
use crate::context::earliest;
use crate::learning::had_time_to_spare;

/// A waiting breaker's failures must have been sent over this long, so that one burst cannot open it.
const LEAST_STREAK: Duration = Duration::from_secs(1);
/// Unless there are this many. They have spent the default retry budget, so further calls would be lost.
const LONG_RUN: u32 = 100;
/// Timeouts must last so many times what a reply takes beyond a quick one, up to the longest streak.
const STREAK_IN_REPLIES: u32 = 30;
const QUICK_REPLY: Duration = Duration::from_millis(700);
const LONGEST_STREAK: Duration = Duration::from_secs(60);

#[derive(Debug, Default)]
pub(super) struct FailureCounts {
    in_a_row: u32,
    calls: u64,
    /// The numbers of the calls that failed within the window, oldest first.
    failed: VecDeque<u64>,
    /// When the earliest of the failures in a row was sent.
    pub(super) streak_since: Option<Instant>,
    /// When the latest known success was sent.
    last_success: Option<Instant>,
    /// How long that took. Failures often come back sooner than the successes sent with them.
    success_took: Duration,
    quickest_success: Option<Duration>,
}

impl FailureCounts {
    /// Whether a success would change nothing, and so need not be recorded.
    pub(super) fn is_clean(&self) -> bool {
        self.in_a_row == 0 && self.failed.is_empty()
    }

    pub(super) fn in_a_row(&self) -> u32 {
        self.in_a_row
    }

    pub(super) fn succeed(&mut self, settings: &BreakerSettings, (sent, now): (Instant, Instant)) {
        // A waiting breaker counts in the order of sending, so an old reply says nothing new.
        if !settings.waits() || self.streak_since <= Some(sent) {
            (self.in_a_row, self.streak_since) = (0, None);
        }
        (self.last_success, self.success_took) = (self.last_success.max(Some(sent)), now - sent);
        self.quickest_success = earliest(self.quickest_success, Some(now - sent));
        self.advance(settings);
    }

    /// Records a failure, and says whether the breaker should open.
    pub(super) fn fail(
        &mut self,
        settings: &BreakerSettings,
        threshold: u32,
        (sent, now): (Instant, Instant),
    ) -> bool {
        if settings.waits() && self.last_success > Some(sent) {
            return false;
        }
        let since = self.streak_since.map_or(sent, |since| since.min(sent));
        self.streak_since = Some(since);
        self.in_a_row = self.in_a_row.saturating_add(1);
        let has_lasted = !settings.waits() || self.has_lasted(since, (sent, now));
        self.advance(settings);
        // The share is of a whole window even before one has been seen, so that the first few calls
        // cannot open the breaker.
        let too_frequent = settings.failure_rate.is_some_and(|rate| {
            self.failed.push_back(self.calls);
            self.failed.len() as f64 / f64::from(settings.window) >= rate
        });
        too_frequent || (self.in_a_row >= threshold && has_lasted)
    }

    /// Whether the failures `since` then are an outage, and not a burst.
    fn has_lasted(&self, since: Instant, (sent, now): (Instant, Instant)) -> bool {
        // Until then, the successes that were sent among these failures may still be on their way.
        let Some(without_success) = (now - since).checked_sub(self.success_took) else {
            return false;
        };
        let least = self.least_streak(now - sent);
        (sent - since).min(without_success) >= least
            || (self.in_a_row >= LONG_RUN && least == LEAST_STREAK)
    }

    /// When a hang ends, callers go on waiting until a probe's reply has come. Where replies are slow,
    /// that makes them late, so the breaker opens only for a hang that is much longer than a reply.
    fn least_streak(&self, failure_took: Duration) -> Duration {
        // A success that nearly timed out may have been in a queue, which opening would drain.
        let reply = (self.quickest_success).filter(|took| had_time_to_spare(*took, failure_took));
        let excess = reply.unwrap_or_default().saturating_sub(QUICK_REPLY);
        (excess.saturating_mul(STREAK_IN_REPLIES)).clamp(LEAST_STREAK, LONGEST_STREAK)
    }

    fn advance(&mut self, settings: &BreakerSettings) {
        self.calls += 1;
        while self
            .failed
            .front()
            .is_some_and(|at| self.calls - at >= u64::from(settings.window))
        {
            self.failed.pop_front();
        }
    }
}
