//! A token bucket that keeps an even pace, and yet lets a large call go after a quiet time.

use std::time::Duration;

use tokio::time::Instant;

/// How a [`Bucket`] fills. It is passed in each time, since a reload or a lease may change it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Flow {
    pub(super) per_second: f64,
    /// How much of the flow any calls may spend at once.
    pub(super) slack: Duration,
    /// How many calls may start together, whatever they cost.
    pub(super) burst: f64,
    /// The most that is ever saved up.
    pub(super) most: f64,
}

impl Flow {
    fn size(self) -> f64 {
        self.per_second * self.slack.as_secs_f64()
    }

    /// Whether a burst of such calls would leave the bucket too little room for a late timer.
    fn is_large(self, cost: f64) -> bool {
        cost * self.burst > self.size() / 2.0
    }
}

#[derive(Debug)]
pub(super) struct Bucket {
    /// Negative after calls have cost more than they paid.
    level: f64,
    /// What has overflowed. Only a large call or burst may draw on it.
    saved: f64,
    filled_at: Instant,
}

impl Bucket {
    /// A bucket that lets the first burst go at once.
    pub(super) fn full(flow: Flow, now: Instant) -> Self {
        Self {
            level: flow.size(),
            saved: flow.most,
            filled_at: now,
        }
    }

    pub(super) fn empty(now: Instant) -> Self {
        Self {
            level: 0.0,
            saved: 0.0,
            filled_at: now,
        }
    }

    pub(super) fn fill(&mut self, flow: Flow, now: Instant) {
        let elapsed = now - std::mem::replace(&mut self.filled_at, now);
        self.pour(flow, flow.per_second * elapsed.as_secs_f64());
    }

    fn pour(&mut self, flow: Flow, amount: f64) {
        let kept = amount.min((flow.size() - self.level).max(0.0));
        self.level += kept;
        self.saved = (self.saved + amount - kept).min(flow.most);
    }

    fn available(&self, flow: Flow, cost: f64) -> f64 {
        match flow.is_large(cost) {
            true => self.level + self.saved,
            false => self.level,
        }
    }

    /// How long it is until `cost` can be taken. It is `MAX` while nothing flows.
    pub(super) fn wait(&self, flow: Flow, cost: f64) -> Duration {
        let lacking = cost - self.available(flow, cost);
        // A rounding error must not ask for another wait.
        if lacking <= cost * 1e-9 {
            return Duration::ZERO;
        }
        Duration::try_from_secs_f64(lacking / flow.per_second).unwrap_or(Duration::MAX)
    }

    pub(super) fn take(&mut self, flow: Flow, cost: f64) {
        let rest_of_burst = flow.size().max(cost * (flow.burst - 1.0));
        let left = self.available(flow, cost) - cost;
        if flow.is_large(cost) {
            self.saved = 0.0;
        }
        self.level = left.min(rest_of_burst).max(self.level - cost);
    }

    /// Gives back what a call did not use. Calls that wait may use all of it, since an estimate is
    /// often many times too high. With none waiting it must not gather into a burst.
    pub(super) fn refund(&mut self, flow: Flow, amount: f64, is_awaited: bool) {
        match is_awaited {
            true => self.level = (self.level + amount).min(flow.most),
            false => self.pour(flow, amount),
        }
    }

    /// Takes what a call has used beyond its estimate. The debt is at most one whole quota.
    pub(super) fn charge(&mut self, flow: Flow, amount: f64) {
        let from_saved = amount.min(self.saved);
        self.saved -= from_saved;
        self.level = (self.level - (amount - from_saved)).max(-flow.most);
    }

    pub(super) fn is_in_debt(&self) -> bool {
        self.level < 0.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FLOW: Flow = Flow {
        per_second: 1000.0,
        slack: Duration::from_millis(500),
        burst: 1.0,
        most: 60_000.0,
    };

    /// When each of these calls goes, in milliseconds, if all come after `idle` seconds.
    fn starts(flow: Flow, idle: u64, costs: &[f64]) -> Vec<u128> {
        let mut now = Instant::now();
        let mut bucket = Bucket::empty(now);
        now += Duration::from_secs(idle);
        let began = now;
        let start = |cost: &f64| {
            bucket.fill(flow, now);
            now += bucket.wait(flow, *cost);
            bucket.fill(flow, now);
            assert!(bucket.wait(flow, *cost) < Duration::from_micros(1));
            bucket.take(flow, *cost);
            (now - began + Duration::from_micros(500)).as_millis()
        };
        costs.iter().map(start).collect()
    }

    #[test]
    fn a_quiet_time_saves_up_for_one_large_call_and_not_for_a_flood() {
        assert_eq!(starts(FLOW, 60, &[250.0; 4]), [0, 0, 250, 500]);
        assert_eq!(starts(FLOW, 60, &[100.0, 9e3, 9e3]), [0, 0, 8500]);
        assert_eq!(starts(FLOW, 2, &[9e3, 100.0]), [7000, 7100]);
    }

    #[test]
    fn a_burst_is_counted_in_calls() {
        let flow = Flow { burst: 3.0, ..FLOW };
        assert_eq!(starts(flow, 60, &[2e3; 5]), [0, 0, 0, 2000, 4000]);
    }
}
