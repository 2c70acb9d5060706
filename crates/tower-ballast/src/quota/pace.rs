//! Paces calls by what a provider's replies say is left of an account's quota. It reads no clock.
//!
//! Other processes may spend the same quota. Two replies show how much went between them, and so
//! what part of it this process spent. It then allows itself about that part of what is left. It also
//! leaves a reserve, which takes up the calls that happen to coincide. Below the reserve every call
//! waits longer, whichever process it is in, so the parts even out.

use std::time::Duration;

use tokio::time::Instant;

use super::Cost;

/// How long it takes for old spending to count for a third as much.
const MEMORY: f64 = 6.0;
/// A process allows itself its part of the spending times this, plus the least part. So a large
/// part shrinks and a small one grows.
const KEPT_PART: f64 = 0.88;
const LEAST_PART: f64 = 0.025;
/// The reserve is this many seconds of the quota, or this many large calls if that is more.
const RESERVE_SECONDS: f64 = 2.0;
const RESERVE_CALLS: f64 = 8.0;
/// A process that seems to be alone leaves this much of it. With none, nobody else could begin.
const RESERVE_ALONE: f64 = 0.4;
/// A window's last calls are left to others only if it ends this soon.
const SHORT_WINDOW: Duration = Duration::from_secs(5);
/// How long a new window's first reply is waited for.
const FIRST_REPLY: Duration = Duration::from_secs(2);

/// What a quota counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[cfg_attr(not(feature = "http-core"), allow(dead_code))]
pub(crate) enum Unit {
    Requests,
    Tokens,
    InputTokens,
    OutputTokens,
}

/// An amount of each [`Unit`].
type Amounts = [f64; 4];

fn amounts(cost: Cost) -> Amounts {
    [1, cost.total(), cost.input, cost.output].map(|amount| amount as f64)
}

/// What one reply says of one quota.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Reading {
    pub(crate) unit: Unit,
    pub(crate) remaining: f64,
    pub(crate) limit: Option<f64>,
    /// The time until all of the quota is there again.
    pub(crate) reset: Duration,
    /// How fast it refills. `None` for a window, which is refilled all at once when it ends.
    pub(crate) per_second: Option<f64>,
}

/// Where one attempt stands among those that a [`Pacer`] has let go.
#[derive(Clone, Copy, Debug)]
pub(super) struct Mark {
    pub(super) cost: Cost,
    /// All that had been spent, with this attempt.
    spent: Amounts,
    pub(super) sent: Instant,
}

#[derive(Debug, Default)]
pub(super) struct Pacer {
    spent: Amounts,
    gauges: [Option<Gauge>; 4],
}

/// One quota, as it was when the latest attempt that has been answered reached the provider.
#[derive(Clone, Copy, Debug)]
struct Gauge {
    reading: Reading,
    at: Instant,
    resets_at: Instant,
    /// What this process had spent by then.
    spent: f64,
    /// Recent spending, by this process and by all.
    own: f64,
    total: f64,
    largest_cost: f64,
}

impl Pacer {
    /// How long a call should wait.
    pub(super) fn wait(&self, cost: Cost, now: Instant) -> Duration {
        let wait = |(unit, cost): (usize, f64)| {
            let gauge = self.gauges[unit].filter(|_| cost > 0.0)?;
            Some(gauge.wait(self.spent[unit] - gauge.spent, cost, now))
        };
        let waits = amounts(cost).into_iter().enumerate().filter_map(wait);
        waits.max().unwrap_or_default()
    }

    pub(super) fn take(&mut self, cost: Cost, now: Instant) -> Mark {
        for (spent, amount) in self.spent.iter_mut().zip(amounts(cost)) {
            *spent += amount;
        }
        Mark {
            cost,
            spent: self.spent,
            sent: now,
        }
    }

    /// Forgets an attempt that was never sent.
    pub(super) fn give_back(&mut self, mark: Mark) {
        for (unit, amount) in amounts(mark.cost).into_iter().enumerate() {
            if let Some(gauge) = &mut self.gauges[unit] {
                gauge.spent = (gauge.spent + amount).min(self.spent[unit]);
            }
        }
    }

    /// Learns from the reply to the attempt at `mark`.
    pub(super) fn note(&mut self, mark: Mark, reading: Reading, is_throttled: bool, now: Instant) {
        let unit = reading.unit as usize;
        let (cost, spent) = (amounts(mark.cost)[unit], mark.spent[unit]);
        let Some(resets_at) = now.checked_add(reading.reset) else {
            return;
        };
        let mut gauge = Gauge {
            reading,
            at: mark.sent,
            resets_at,
            spent,
            own: 0.0,
            total: 0.0,
            largest_cost: cost,
        };
        match self.gauges[unit] {
            // A slow reply tells of an earlier time.
            Some(last) if (mark.sent, spent) < (last.at, last.spent) => return,
            Some(last) => {
                let kept = (-(mark.sent - last.at).as_secs_f64() / MEMORY).exp();
                let uncharged = if is_throttled { cost } else { 0.0 };
                let own = (spent - last.spent - uncharged).max(0.0);
                let total = last.spent_until(&gauge).unwrap_or(own);
                gauge.own = last.own * kept + own;
                gauge.total = last.total * kept + total;
                gauge.largest_cost = cost.max(last.largest_cost * kept.sqrt());
            }
            // Somebody else has spent it, and there is no telling yet how many they are.
            None if is_throttled => (gauge.own, gauge.total) = (cost / 4.0, cost),
            None => {}
        }
        self.gauges[unit] = Some(gauge);
    }

    /// What the latest replies said of each quota that has not been refilled since, with the time to that.
    pub(super) fn readings(&self, now: Instant) -> impl Iterator<Item = (Reading, Duration)> {
        let gauges = self
            .gauges
            .iter()
            .flatten()
            .filter(move |gauge| gauge.resets_at > now);
        gauges.map(move |gauge| (gauge.reading, gauge.resets_at - now))
    }

    /// Whether every quota has been refilled since it was last heard of.
    pub(super) fn is_outdated(&self, now: Instant) -> bool {
        let mut gauges = self.gauges.iter().flatten();
        gauges.all(|gauge| gauge.resets_at <= now && now - gauge.at > Duration::from_secs(60))
    }
}

impl Gauge {
    /// How much the quota holds when it is full.
    fn size(&self) -> f64 {
        let Reading {
            remaining, reset, ..
        } = self.reading;
        let refill = self.reading.per_second.unwrap_or(f64::INFINITY);
        // A provider may enforce a minute's limit over a shorter time, and only the reset shows that.
        (remaining + refill * reset.as_secs_f64()).min(self.reading.limit.unwrap_or(f64::INFINITY))
    }

    /// What all processes spent between this reading and the next.
    fn spent_until(&self, next: &Self) -> Option<f64> {
        let (before, after) = (self.reading.remaining, next.reading.remaining);
        match next.reading.per_second {
            Some(rate) => {
                let refilled = before + rate * (next.at - self.at).as_secs_f64();
                Some(refilled.min(next.size()) - after)
            }
            None if after <= before && next.at < self.resets_at => Some(before - after),
            None => Some(next.reading.limit? - after),
        }
    }

    /// The part of the quota that this process allows itself.
    fn part(&self) -> f64 {
        match self.is_alone() {
            true => 1.0,
            false => self.own / self.total * KEPT_PART + LEAST_PART,
        }
    }

    fn is_alone(&self) -> bool {
        self.own >= 0.99 * self.total
    }

    /// How long `cost` must wait, when `since` has been spent since the reading.
    fn wait(&self, since: f64, cost: f64, now: Instant) -> Duration {
        let (remaining, size, part) = (self.reading.remaining, self.size(), self.part());
        // What can never fit is the provider's to refuse.
        if cost > size {
            return Duration::ZERO;
        }
        let Some(rate) = self.reading.per_second else {
            return self.wait_for_window(since + cost, now);
        };
        let wanted = (rate * RESERVE_SECONDS).max(self.largest_cost * RESERVE_CALLS);
        let room = (size - self.largest_cost).max(0.0) / 2.0;
        let reserve = wanted.min(room) * if self.is_alone() { RESERVE_ALONE } else { 1.0 };
        let spare = (remaining - reserve) * part.max(self.plenty(2.0 * reserve));
        let seconds = (since + cost - spare) / (rate * part);
        let wait = Duration::try_from_secs_f64(seconds.max(0.0)).unwrap_or(Duration::MAX);
        wait.saturating_sub(now - self.at)
    }

    fn wait_for_window(&self, spent: f64, now: Instant) -> Duration {
        let mut allowed = self.part().max(self.plenty(0.0)) * self.reading.remaining;
        if self.reading.reset > SHORT_WINDOW {
            allowed = allowed.ceil();
        }
        if spent <= allowed {
            Duration::ZERO
        } else if spent <= allowed + (self.part() * self.size()).ceil() {
            self.resets_at - now
        } else {
            // The next window is not all ours either. Its first reply will say more.
            self.resets_at + FIRST_REPLY - now
        }
    }

    /// From 0 at `low` to 1 when the quota is full. Nobody need hold back from a full one.
    fn plenty(&self, low: f64) -> f64 {
        let above = (self.reading.remaining - low).max(0.0);
        (above / (self.size() - low).max(1.0)).powi(2).min(1.0)
    }
}

#[cfg(test)]
mod simulation;
