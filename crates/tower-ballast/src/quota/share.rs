//! Divides limits among the processes of a fleet. It reads no clock and no database.

use std::time::Duration;

/// Leases are renewed this often, unless the fleet is so large that the store needs sparing.
pub(super) const RENEWAL: Duration = Duration::from_secs(1);
/// The renewals in a second that a large fleet settles at.
const FLEET_RENEWALS: f64 = 100.0;
/// A lease lasts this many renewals, so that a slow one does not lose it.
const LEASE_RENEWALS: u32 = 3;
/// The part of a rate that the fleet may borrow for a second, so that a process with few calls need
/// not hold a share that is mostly idle. What it uses, it holds in its next lease.
const HEADROOM: f64 = 0.4;
/// What is left of that without the store, so that an idle process can still make a call.
const HEADROOM_IN_OUTAGE: f64 = 0.02;
/// With more processes than slots, each keeps a slot for this many renewals.
const SLOT_TURN: u32 = 4;

pub(super) const REQUESTS: usize = 0;
pub(super) const TOKENS: usize = 1;
pub(super) const SLOTS: usize = 2;

/// A part, from 0 to 1, of each stated limit: the rate, the tokens and the concurrency.
pub type Parts = [f64; 3];

/// What a store keeps for one process.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Lease {
    /// What the process could use.
    pub wanted: Parts,
    /// What no other process may have.
    pub held: Parts,
}

/// A process's request to renew its lease.
#[derive(Clone, Debug)]
pub struct Claim {
    pub(super) wanted: Parts,
    pub(super) last: Option<Grant>,
    pub(super) is_stated: [bool; 3],
    pub(super) max_concurrency: f64,
    pub(super) in_flight: f64,
    /// After an outage the others' leases have run out, though they still use their shares.
    pub(super) may_grow: bool,
}

/// The answer to a [`Claim`].
#[derive(Clone, Debug)]
pub struct Grant {
    share: Parts,
    lease: Lease,
    processes: f64,
    interval: Duration,
    pub(super) renew_in: Duration,
    /// For how many renewals in a row the process has had a slot.
    turn: u32,
    /// It has just given its slots up, and must not take them straight back.
    has_yielded: bool,
}

impl Grant {
    /// The lease to store.
    pub fn lease(&self) -> Lease {
        self.lease
    }

    /// How long the lease lasts.
    pub fn lasts(&self) -> Duration {
        self.interval * LEASE_RENEWALS
    }

    /// The part of a limit that the process may use, when the grant is this old.
    pub(super) fn part(&self, limit: usize, age: Duration) -> f64 {
        let (share, even) = (self.share[limit], (self.processes + 1.0).recip());
        if limit == SLOTS {
            share
        } else if age < self.interval * 3 / 2 {
            let headroom = HEADROOM * even / self.interval.as_secs_f64();
            share.max(even.min(share + headroom))
        } else {
            share.max(HEADROOM_IN_OUTAGE * even)
        }
    }
}

impl Claim {
    /// Decides the process's share, given the live leases of all the others.
    ///
    /// Each process gets what it wants, up to a level that is the same for all. It takes only what
    /// no other holds, so the shares never add up to more than the limit.
    pub fn decide(&self, others: &[Lease]) -> Grant {
        let (mut share, mut is_short) = (Parts::default(), false);
        for limit in (0..3).filter(|limit| self.is_stated[*limit]) {
            let mut due = fair_share(self.wanted[limit], others, limit);
            let mut free = 1.0 - others.iter().map(|other| other.held[limit]).sum::<f64>();
            if !self.may_grow {
                free = free.min(self.last.as_ref().map_or(0.0, |last| last.share[limit]));
            }
            if limit == SLOTS {
                (due, free) = (self.in_whole_slots(due, others), self.round_down(free));
            }
            share[limit] = due.min(free).max(0.0);
            is_short |= share[limit] < 0.9 * due.min(self.wanted[limit]);
        }
        let mut held = share;
        // Calls in flight keep their slots until they end.
        held[SLOTS] = held[SLOTS].max(self.in_flight / self.max_concurrency);
        let interval = RENEWAL.mul_f64((others.len() as f64 / FLEET_RENEWALS).max(1.0));
        // After an outage few leases are live, and a fleet that looked small would borrow too much.
        let known = self.last.as_ref().filter(|_| !self.may_grow);
        let processes = known
            .map_or(0.0, |last| last.processes)
            .max(others.len() as f64 + 1.0);
        let turn = self.last.as_ref().map_or(0, |last| last.turn);
        Grant {
            share,
            lease: Lease {
                wanted: self.wanted,
                held,
            },
            processes,
            interval,
            // A share is passing from one process to another, which takes a renewal by each.
            renew_in: interval / if is_short || held != share { 2 } else { 1 },
            turn: if share[SLOTS] > 0.0 {
                turn.saturating_add(1)
            } else {
                0
            },
            has_yielded: turn > 0 && share[SLOTS] == 0.0 && self.in_flight > 0.0,
        }
    }

    /// Rounds up, unless that keeps a slot from a process that waits with none.
    fn in_whole_slots(&self, due: f64, others: &[Lease]) -> f64 {
        let is_starved = |other: &Lease| other.wanted[SLOTS] > 0.0 && other.held[SLOTS] == 0.0;
        let has_had_turn = |last: &Grant| last.turn >= SLOT_TURN || last.has_yielded;
        let has_several = due * self.max_concurrency > 1.0;
        let yields = (has_several || self.last.as_ref().is_some_and(has_had_turn))
            && others.iter().any(is_starved);
        if yields || self.wanted[SLOTS] == 0.0 {
            return self.round_down(due);
        }
        -self.round_down(-due)
    }

    fn round_down(&self, part: f64) -> f64 {
        // Stored parts are rounded.
        (part * self.max_concurrency + 1e-3).floor() / self.max_concurrency
    }
}

fn fair_share(wanted: f64, others: &[Lease], limit: usize) -> f64 {
    let all = || others.iter().map(|it| it.wanted[limit]).chain([wanted]);
    let count = others.len() as f64 + 1.0;
    let total: f64 = all().sum();
    if total <= 1.0 {
        // A part of what is spare stays free, so that a process that joins need not wait.
        return wanted + (1.0 - total) / (count + 1.0);
    }
    // Raise the level until those who want less leave nothing more to the rest.
    let mut level = 0.0;
    loop {
        let modest = all().filter(|wanted| *wanted <= level);
        let (left, rest) = modest.fold((1.0, count), |(left, rest), wanted| {
            (left - wanted, rest - 1.0)
        });
        if rest == 0.0 || left / rest <= level {
            return wanted.min(level);
        }
        level = left / rest;
    }
}
