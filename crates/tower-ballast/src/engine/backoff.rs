//! Exponential backoff with full jitter.

use std::time::Duration;

use rand::{Rng, RngExt};
use tokio::time::Instant;

use super::Plan;
use crate::outcome::Stop;

/// Draws sleeps that end while an attempt may still begin.
#[derive(Clone, Copy)]
pub(super) struct Sleeps<'a> {
    pub(super) plan: &'a Plan,
    pub(super) now: Instant,
    time_left: Duration,
}

impl<'a> Sleeps<'a> {
    pub(super) fn new(plan: &'a Plan, latest_start: Option<Instant>, now: Instant) -> Self {
        Self {
            plan,
            now,
            time_left: latest_start.map_or(Duration::MAX, |at| at - now),
        }
    }

    /// The backend's hint, if it gave one, plus jitter up to `ceiling`.
    pub(super) fn delay(self, hint: Option<Duration>, ceiling: Duration) -> Result<Duration, Stop> {
        match hint {
            Some(hint) if hint > self.plan.settings.retry.max_hint => Err(Stop::HintTooLong),
            Some(hint) => self.fit(hint, ceiling),
            None => Some(self.jitter(ceiling))
                .filter(|delay| *delay < self.time_left)
                .ok_or(Stop::Deadline),
        }
    }

    /// `least` plus jitter. Where `least` fits before the deadline, the jitter is made to fit too.
    pub(super) fn fit(self, least: Duration, ceiling: Duration) -> Result<Duration, Stop> {
        if least >= self.time_left {
            return Err(Stop::Deadline);
        }
        Ok(least + self.jitter(ceiling.min((self.time_left - least) / 2)))
    }

    fn jitter(self, ceiling: Duration) -> Duration {
        self.plan.nodes.draw(|rng| jitter(rng, ceiling))
    }
}

/// `min(max, base * 2^retries_made)`, without overflow.
pub(super) fn ceiling(base: Duration, max: Duration, retries_made: u32) -> Duration {
    // Doubling a nanosecond 96 times passes the longest `Duration`.
    (0..retries_made.min(96))
        .fold(base, |delay, _| delay.saturating_mul(2))
        .min(max)
}

/// A uniform draw from `0..=ceiling`.
fn jitter(rng: &mut impl Rng, ceiling: Duration) -> Duration {
    rng.random_range(Duration::ZERO..=ceiling)
}

#[cfg(test)]
mod tests {
    use rand::SeedableRng;
    use rand::rngs::SmallRng;

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn the_ceiling_doubles_from_the_base_up_to_the_cap() {
        let ceilings = [0, 1, 2, 5, 6].map(|n| ceiling(SECOND / 2, SECOND * 30, n).as_millis());
        assert_eq!(ceilings, [500, 1_000, 2_000, 16_000, 30_000]);
    }

    #[test]
    fn extreme_attempts_and_delays_stay_within_max_delay() {
        let mut rng = SmallRng::seed_from_u64(9);
        let delays = [
            Duration::ZERO,
            Duration::from_nanos(1),
            SECOND,
            Duration::MAX,
        ];
        for retries in [0, 1, 31, 32, 63, 64, 127, 128, u32::MAX] {
            for (base, max) in delays
                .into_iter()
                .flat_map(|base| delays.map(|max| (base, max)))
            {
                assert!(jitter(&mut rng, ceiling(base, max, retries)) <= max);
            }
        }
        assert_eq!(
            ceiling(Duration::from_nanos(1), Duration::MAX, u32::MAX),
            Duration::MAX
        );
    }

    #[test]
    fn sleeps_are_uniform_below_the_cap_and_at_it() {
        let mut rng = SmallRng::seed_from_u64(10);
        for (retries, top) in [(1, 1.0), (20, 30.0)] {
            let mut tenths = [0_u32; 10];
            for _ in 0..10_000 {
                let sleep = jitter(&mut rng, ceiling(SECOND / 2, SECOND * 30, retries));
                tenths[(sleep.as_secs_f64() / top * 10.0) as usize] += 1;
            }
            // Four standard deviations either side of 1,000.
            assert!(
                tenths.iter().all(|count| (880..=1_120).contains(count)),
                "{tenths:?}"
            );
        }
    }
}
