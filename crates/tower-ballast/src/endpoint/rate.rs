//! Learns from a node's throttles how many attempts a second it accepts. It reads no clock.

use std::time::Duration;

use tokio::time::Instant;

use crate::context::earliest;

const PERIOD: Duration = Duration::from_secs(1);
/// It sleeps again after this long with no throttle and no waiting.
const CALM: Duration = Duration::from_secs(10);
/// Sending a little more than is accepted is how a raised limit is found.
const OVERSHOOT: f64 = 1.1;
const GROWTH: f64 = 1.5;
const MAX_RATE: f64 = 1e6;

#[derive(Debug)]
pub(super) struct LearnedRate {
    /// `None` in the first period, which only counts: nothing is counted while all is well.
    rate: Option<f64>,
    period_since: Instant,
    period: Counts,
    /// The period before it.
    last: Counts,
    /// The most that was accepted while throttled, and what was sent to get that.
    peak: (f64, f64),
    /// The quickest reply since it woke, and the attempt's timeout.
    best: Duration,
    timeout: Duration,
    awake_until: Instant,
}

#[derive(Clone, Copy, Debug, Default)]
struct Counts {
    sent: f64,
    throttled: f64,
    has_waited: bool,
    successes: f64,
    /// The quickest reply or timeout.
    quickest: Option<Duration>,
}

impl Counts {
    fn accepted(self) -> f64 {
        (self.sent - self.throttled).max(0.0)
    }
}

impl LearnedRate {
    pub(super) fn new(now: Instant) -> Self {
        let (rate, period, last, peak) = Default::default();
        Self {
            rate,
            period_since: now,
            period,
            last,
            peak,
            best: Duration::MAX,
            timeout: Duration::MAX,
            awake_until: now,
        }
    }

    pub(super) fn rate(&self) -> Option<f64> {
        self.rate
    }

    pub(super) fn note_sent(&mut self, count: f64) {
        self.period.sent += count;
    }

    pub(super) fn note_reply(&mut self, is_success: bool, took: Duration, timeout: Duration) {
        self.period.successes += f64::from(is_success);
        self.period.quickest = earliest(self.period.quickest, Some(took));
        (self.best, self.timeout) = (self.best.min(took), timeout);
    }

    pub(super) fn note_wait(&mut self, now: Instant) {
        self.period.has_waited = true;
        self.awake_until = self.awake_until.max(now + CALM);
    }

    /// Says how long it is until attempts are paced.
    pub(super) fn note_throttle(&mut self, hint: Duration, now: Instant) -> Duration {
        self.period.throttled += 1.0;
        // Those who were told to wait will all come back together.
        self.awake_until = self.awake_until.max(now + hint.min(CALM * 360) + CALM);
        self.rate
            .map_or(self.period_since + PERIOD - now, |_| Duration::ZERO)
    }

    /// Ends the period if it is over, and says whether there is still a reason to pace.
    pub(super) fn advance(&mut self, now: Instant) -> bool {
        if now - self.period_since >= PERIOD {
            let ended = std::mem::take(&mut self.period);
            (self.rate, self.period_since) = (Some(self.next_rate(ended).min(MAX_RATE)), now);
        }
        now < self.awake_until
    }

    /// The calls that have gathered could flood the node, so the rate rises only as far as its replies keep up.
    fn unthrottled_rate(&self, rate: f64, ended: Counts) -> f64 {
        let part_way = |parts| {
            self.best
                .saturating_add(self.timeout.saturating_sub(self.best) / parts)
        };
        match ended.quickest {
            Some(took) if took <= part_way(8) => {
                (ended.successes * GROWTH + 1.0).clamp(rate, rate * 2.0)
            }
            Some(took) if took > part_way(3) => {
                (ended.successes * 0.8).clamp(rate / 2.0, rate).max(1.0)
            }
            _ => rate,
        }
    }

    fn next_rate(&mut self, ended: Counts) -> f64 {
        let following = OVERSHOOT * ended.accepted() + 1.0;
        let last = std::mem::replace(&mut self.last, ended);
        let Some(rate) = self.rate else {
            self.peak = (ended.accepted(), ended.sent);
            // A burst that was sent before the first throttle came has left only its throttles.
            return following.max(ended.throttled / 8.0);
        };
        if ended.throttled == 0.0 {
            return if ended.has_waited {
                self.unthrottled_rate(rate, ended)
            } else {
                rate
            };
        }
        // One period can straddle two of the node's own, so a verdict needs two.
        let (accepted, sent) = self.peak;
        let is_less =
            |each: Counts| each.sent < 0.9 * sent && each.accepted() + 2.0 < 0.8 * accepted;
        if is_less(last) && is_less(ended) {
            // Sending less got less accepted, so the throttles are not about our rate.
            self.peak = (0.0, 0.0);
            return sent * 2.0;
        }
        let sustained = ended.accepted().min(last.accepted());
        if sustained >= accepted {
            self.peak = (sustained, ended.sent.max(last.sent));
        }
        following
    }
}
