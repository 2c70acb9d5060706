//! What one process may spend of the stated limits, and what it has wanted. It reads no clock.

use std::time::Duration;

use tokio::time::Instant;

use super::bucket::{Bucket, Flow};
use super::share::{Claim, Grant, RENEWAL, REQUESTS, SLOTS, TOKENS};
use super::{Cost, TokenQuota};

/// How much of each rate may be spent at once. For requests it only makes up for late timers.
const SLACK: [Duration; 2] = [Duration::from_millis(50), Duration::from_millis(300)];
/// The part of each rate that a process uses until it has had a lease.
const PROVISIONAL_PART: f64 = 0.02;
/// Until then it also has one slot, if the store has not answered in this time.
const PROVISIONAL_SLOT_AFTER: Duration = Duration::from_millis(250);
/// How far what a process has asked for may fall behind what it has used, and run ahead of it, in
/// seconds of the whole rate.
const MOST_DEFERRED: f64 = 0.2;
const MOST_PREPAID: f64 = 0.3;

/// The limits that an [`Allowance`] keeps.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Stated {
    pub(crate) rate: Option<f64>,
    pub(crate) tokens: Option<TokenQuota>,
    pub(crate) concurrency: Option<u32>,
    pub(crate) burst: u32,
    /// They are for a whole fleet.
    pub(crate) is_shared: bool,
}

impl Stated {
    /// The whole of each limit: a second's worth of the rates, and the slots.
    pub(super) fn sizes(&self) -> [Option<f64>; 3] {
        let tokens = self.tokens.map(TokenQuota::per_second);
        [self.rate, tokens, self.concurrency.map(f64::from)]
    }

    /// What a call pays. A guess may be more than the whole quota, and must still get its turn.
    pub(super) fn tokens_for(&self, cost: Cost) -> f64 {
        self.tokens
            .map_or(0.0, |quota| quota.tokens.min(cost.total() as f64))
    }

    /// How long it takes to save up for the largest call and the largest burst.
    pub(super) fn time_to_refill(&self) -> Duration {
        let burst = self.rate.map_or(0.0, |rate| f64::from(self.burst) / rate);
        let period = self.tokens.map_or(Duration::ZERO, |quota| quota.period);
        period.max(Duration::from_secs_f64(burst))
    }
}

/// Which limit has no room, and for how long. It is `MAX` until something else changes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Shortage {
    pub(super) limit: usize,
    pub(super) wait: Duration,
}

#[derive(Debug)]
pub(super) struct Allowance {
    stated: Stated,
    /// Each is made when its limit is first stated.
    buckets: [Option<Bucket>; 2],
    /// A process that joins a fleet borrows for its first call, which so waits for no lease.
    may_borrow: bool,
    in_flight: u32,
    began: Instant,
    /// The last grant, and when it was asked for.
    grant: Option<(Grant, Instant)>,
    /// Until when the share must not grow, because the lease had run out.
    frozen_until: Instant,
    demand: Demand,
}

/// What calls have asked for since the last claim.
#[derive(Debug)]
struct Demand {
    since: Instant,
    /// Requests and tokens that were spent, and the most calls in flight.
    used: [f64; 3],
    /// The part of each rate that was used, less what was asked for.
    owed: [f64; 2],
    /// How long each limit has held calls back.
    waited: [Duration; 3],
    /// The limit that holds the first call back, and since when.
    waiting: Option<(usize, Instant)>,
}

impl Allowance {
    pub(super) fn new(stated: Stated, now: Instant) -> Self {
        Self {
            stated,
            buckets: [None, None],
            may_borrow: stated.is_shared,
            in_flight: 0,
            began: now,
            grant: None,
            frozen_until: now,
            demand: Demand {
                since: now,
                used: [0.0; 3],
                owed: [0.0; 2],
                waited: [Duration::ZERO; 3],
                waiting: None,
            },
        }
    }

    /// Brings the buckets up to `now`, and then puts `stated` in force.
    pub(super) fn adopt(&mut self, stated: Stated, now: Instant) {
        self.fill(now);
        self.stated = stated;
    }

    pub(super) fn stated(&self) -> Stated {
        self.stated
    }

    fn fill(&mut self, now: Instant) {
        for limit in [REQUESTS, TOKENS] {
            let Some(flow) = self.flow(limit, now) else {
                continue;
            };
            let new = || match self.stated.is_shared {
                true => Bucket::empty(now),
                false => Bucket::full(flow, now),
            };
            self.buckets[limit].get_or_insert_with(new).fill(flow, now);
        }
    }

    /// This process's part of a limit.
    pub(super) fn part(&self, limit: usize, now: Instant) -> f64 {
        match &self.grant {
            _ if !self.stated.is_shared => 1.0,
            Some((grant, asked)) => grant.part(limit, now - *asked),
            None => PROVISIONAL_PART,
        }
    }

    /// How much of each stated limit that is.
    pub(super) fn own(&self, now: Instant) -> [Option<f64>; 3] {
        let sizes = self.stated.sizes();
        [REQUESTS, TOKENS, SLOTS].map(|limit| Some(sizes[limit]? * self.part(limit, now)))
    }

    fn bucket(&mut self, limit: usize, now: Instant) -> Option<(&mut Bucket, Flow)> {
        let flow = self.flow(limit, now)?;
        Some((self.buckets[limit].as_mut()?, flow))
    }

    fn flow(&self, limit: usize, now: Instant) -> Option<Flow> {
        let (part, burst) = (self.part(limit, now), f64::from(self.stated.burst));
        let per_second = self.stated.sizes()[limit]? * part;
        Some(Flow {
            per_second,
            slack: SLACK[limit],
            burst: (burst * part).max(1.0),
            most: match limit {
                TOKENS => self.stated.tokens?.tokens,
                _ => burst.max(1.0) + per_second,
            },
        })
    }

    fn wait_for_slot(&self, now: Instant) -> Option<Duration> {
        let all = f64::from(self.stated.concurrency?);
        let slots = (self.part(SLOTS, now) * all).round();
        Some(match self.grant {
            Some(_) if f64::from(self.in_flight) < slots => Duration::ZERO,
            None if self.in_flight == 0 => self.began + PROVISIONAL_SLOT_AFTER - now,
            _ => Duration::MAX,
        })
    }

    /// The limit that would hold a call of `tokens` back the longest, if any would.
    pub(super) fn shortage(&mut self, tokens: f64, now: Instant) -> Option<Shortage> {
        self.fill(now);
        let for_slot = self.wait_for_slot(now);
        let mut wait = |limit: usize, cost: f64| {
            let is_free = self.may_borrow || cost == 0.0;
            let (bucket, flow) = self.bucket(limit, now).filter(|_| !is_free)?;
            Some(bucket.wait(flow, cost))
        };
        let waits = [wait(REQUESTS, 1.0), wait(TOKENS, tokens), for_slot];
        let shortages = (0..3).filter_map(|limit| {
            let wait = waits[limit].filter(|wait| !wait.is_zero())?;
            Some(Shortage { limit, wait })
        });
        shortages.max_by_key(|shortage| shortage.wait)
    }

    /// Takes a slot and the call's cost together, so that neither is held while waiting for the other.
    pub(super) fn take(&mut self, tokens: f64, now: Instant) -> Result<(), Shortage> {
        let shortage = self.shortage(tokens, now);
        self.demand.end_wait(now);
        if let Some(shortage) = shortage {
            self.demand.waiting = Some((shortage.limit, now));
            return Err(shortage);
        }
        for (limit, cost) in [(REQUESTS, 1.0), (TOKENS, tokens)] {
            if let Some((bucket, flow)) = self.bucket(limit, now) {
                bucket.take(flow, cost);
                self.demand.used[limit] += cost;
            }
        }
        self.may_borrow = false;
        self.in_flight += 1;
        self.demand.used[SLOTS] = self.demand.used[SLOTS].max(self.in_flight.into());
        Ok(())
    }

    pub(super) fn in_flight(&self) -> u32 {
        self.in_flight
    }

    pub(super) fn release_slot(&mut self) {
        self.in_flight -= 1;
    }

    /// Corrects what a call has paid of a rate by `more`, which is negative for a refund.
    pub(super) fn correct(&mut self, limit: usize, more: f64, is_awaited: bool, now: Instant) {
        self.fill(now);
        self.demand.used[limit] += more;
        match self.bucket(limit, now) {
            Some((bucket, flow)) if more < 0.0 => bucket.refund(flow, -more, is_awaited),
            Some((bucket, flow)) => bucket.charge(flow, more),
            None => {}
        }
    }

    /// Whether forgetting this would let no call go sooner, given that no call has come for long.
    pub(super) fn is_at_rest(&mut self, now: Instant) -> bool {
        self.fill(now);
        self.in_flight == 0 && !self.buckets.iter().flatten().any(Bucket::is_in_debt)
    }

    /// Ends a period of demand, and says what to ask of the store. `queued` calls are waiting.
    pub(super) fn claim(&mut self, queued: usize, now: Instant) -> Claim {
        if (self.grant.as_ref()).is_some_and(|(grant, asked)| *asked + grant.lasts() <= now) {
            self.frozen_until = now + 2 * RENEWAL;
        }
        let (sizes, parts) = (self.stated.sizes(), [0, 1, 2].map(|it| self.part(it, now)));
        let demand = &mut self.demand;
        let waiting = demand.end_wait(now).filter(|_| queued > 0);
        demand.waiting = waiting.map(|limit| (limit, now));
        let period = (now - demand.since).max(RENEWAL / 2).as_secs_f64();
        let wanted = [REQUESTS, TOKENS, SLOTS].map(|limit| {
            let Some(size) = sizes[limit] else { return 0.0 };
            if limit == SLOTS {
                let waiting = if waiting == Some(SLOTS) { queued } else { 0 };
                return ((demand.used[limit] + waiting as f64) / size).min(1.0);
            }
            // What was used is asked for again, and so what was borrowed is paid back. Small amounts
            // are spread out, since a share lies idle whenever it changes hands.
            let owed = &mut demand.owed[limit];
            *owed += std::mem::take(&mut demand.used[limit]) / size / period;
            let steady = (*owed / 4.0).max(*owed - MOST_DEFERRED).max(0.0);
            // A queue that never empties shows that more is wanted, and not how much more.
            let busy = (demand.waited[limit].as_secs_f64() / period).min(1.0);
            let growth = if queued > 1 { 3.0 } else { 1.5 };
            let wanted = steady.max(growth * parts[limit] * busy.powi(4)).min(1.0);
            *owed = (*owed - wanted).max(-MOST_PREPAID);
            wanted
        });
        (demand.since, demand.used[SLOTS]) = (now, self.in_flight.into());
        demand.waited = [Duration::ZERO; 3];
        Claim {
            wanted,
            last: self.grant.as_ref().map(|(grant, _)| grant.clone()),
            is_stated: sizes.map(|size| size.is_some()),
            max_concurrency: sizes[SLOTS].unwrap_or(f64::INFINITY),
            in_flight: self.in_flight.into(),
            may_grow: self.frozen_until <= now,
        }
    }

    /// Puts in force the answer to the claim that was made at `asked`.
    pub(super) fn accept(&mut self, grant: &Grant, asked: Instant, now: Instant) {
        self.fill(now);
        self.grant = Some((grant.clone(), asked));
    }
}

impl Demand {
    fn end_wait(&mut self, now: Instant) -> Option<usize> {
        let (limit, since) = self.waiting.take()?;
        self.waited[limit] += now - since;
        Some(limit)
    }
}

#[cfg(test)]
mod simulation;
