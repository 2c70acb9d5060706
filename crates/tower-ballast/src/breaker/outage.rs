//! What a waiting breaker knows from its first failure until the last call that waited has gone.

use std::time::Duration;

use tokio::time::Instant;

use super::LONGEST_PROBE_GAP;
use crate::learning::{CatchUp, Suspects, Tokens};
use crate::protocol::Traits;

/// What a probe's failure may be late by, beyond the time that failures have been taking.
const GRACE: Duration = Duration::from_millis(100);

#[derive(Debug)]
pub(super) struct Outage {
    suspects: Suspects,
    last_failure: Instant,
    /// The longest that recent failures have taken.
    failure_took: Duration,
    catch_up: CatchUp,
    /// For the calls that have waited, once the breaker has closed.
    turns: Tokens,
    /// When the breaker last closed.
    ended: Option<Instant>,
}

impl Outage {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            suspects: Suspects::default(),
            last_failure: now,
            failure_took: Duration::ZERO,
            catch_up: CatchUp::new(now),
            turns: Tokens::new(0.0, now),
            ended: None,
        }
    }

    pub(super) fn note_failure(&mut self, call: Option<&Traits>, (sent, now): (Instant, Instant)) {
        self.suspects.blame(call, now - sent, now);
        self.last_failure = now;
        if self.ended.is_some_and(|ended| sent >= ended) {
            self.catch_up.note_failure(now);
        }
        self.failure_took = (now - sent).max(self.failure_took * 3 / 4);
    }

    pub(super) fn note_success(&mut self, took: Duration) {
        self.catch_up.note_success(took);
    }

    pub(super) fn note_waiter(&mut self, now: Instant) {
        self.catch_up.note_arrival(now);
    }

    pub(super) fn is_about(&self, call: Option<&Traits>) -> bool {
        self.suspects.include(call)
    }

    /// Whether calls unlike `call` are still failing.
    pub(super) fn goes_on_beside(&self, call: Option<&Traits>, now: Instant) -> bool {
        !self.is_about(call) && now - self.last_failure <= LONGEST_PROBE_GAP * 2 + self.failure_took
    }

    /// When the evidence against a call that came at `came` runs out, unless another failure comes.
    /// A probe's failure is then overdue, so the node is probably at work on it.
    pub(super) fn evidence_ends(&self, came: Instant, probe_gap: Duration) -> Option<Instant> {
        (came >= self.last_failure)
            .then(|| self.last_failure + probe_gap + self.failure_took + GRACE)
    }

    /// The breaker has closed on a success that came `took` after it was sent. The node would have
    /// served the calls that came meanwhile, so they go at once. But a success that nearly timed out
    /// may have waited behind old work, and says little of the node's room.
    pub(super) fn end(&mut self, took: Duration, now: Instant) {
        let held_in_vain = match took < self.failure_took / 2 {
            true => self.catch_up.demand() * took.min(self.failure_took / 4).as_secs_f64(),
            false => 0.0,
        };
        self.turns = Tokens::new(held_in_vain + 1.0, now);
        self.suspects = Suspects::default();
        self.ended = Some(now);
    }

    /// Lets one of the calls that have waited go, or says when to ask again.
    pub(super) fn release(&mut self, now: Instant) -> Result<(), Instant> {
        self.turns.take(self.catch_up.rate(now), 1.0, now)
    }
}
