//! One account at one node, and the queue of the calls that its replies hold back.

use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use tokio::time::Instant;

use super::pace::{Mark, Pacer};
use super::{Cost, Reading};
use crate::queue::{Place, Queue, QueueRequest, Turn};
use crate::status::Limit;
use crate::support::lock;

#[derive(Debug, Default)]
pub(crate) struct PacedAccount {
    /// Given by the first call that passes.
    node: OnceLock<Box<str>>,
    queue: Arc<Queue>,
    pacer: Mutex<Pacer>,
}

impl PacedAccount {
    pub(crate) fn name_once(&self, node: &str) {
        self.node.get_or_init(|| node.into());
    }

    /// It leaves out whose account this is, which only a credential says.
    pub(crate) fn in_force(&self, now: Instant) -> Vec<Limit> {
        let (Some(node), pacer) = (self.node.get(), lock(&self.pacer)) else {
            return Vec::new();
        };
        let limits = pacer.readings(now).map(|(reading, reset)| {
            let unit =
                ["requests", "tokens", "input tokens", "output tokens"][reading.unit as usize];
            Limit {
                unit: Some(unit.into()),
                resets_in_ms: Some(reset.as_millis() as u64),
                ..Limit::new(node, "", "quota", "reported", reading.remaining)
            }
        });
        limits.collect()
    }

    /// A call that would have to wait until after `latest` goes at once. The provider then decides.
    pub(crate) fn poll_turn(
        self: &Arc<Self>,
        cost: Cost,
        latest: Instant,
        place: &mut Option<Place>,
        queue_request: QueueRequest<'_>,
        now: Instant,
    ) -> Turn<PacePermit> {
        self.queue.poll_turn(place, queue_request, || {
            let wait = self.wait(cost, now);
            match wait.is_zero() || wait > latest - now {
                true => Ok(self.let_go(cost, now)),
                false => Err(Some(now + wait)),
            }
        })
    }

    /// Counts a call that goes now, whatever is left of the quota.
    pub(crate) fn let_go(self: &Arc<Self>, cost: Cost, now: Instant) -> PacePermit {
        PacePermit {
            account: self.clone(),
            mark: lock(&self.pacer).take(cost, now),
            is_sent: false,
        }
    }

    /// How long the first call in the queue would wait.
    pub(crate) fn wait(&self, cost: Cost, now: Instant) -> Duration {
        lock(&self.pacer).wait(cost, now)
    }

    pub(crate) fn is_as_good_as_new(&self, now: Instant) -> bool {
        lock(&self.pacer).is_outdated(now)
    }
}

/// One attempt's place among those of its account.
#[derive(Debug)]
pub(crate) struct PacePermit {
    account: Arc<PacedAccount>,
    mark: Mark,
    is_sent: bool,
}

impl PacePermit {
    pub(crate) fn note_sent(&mut self, now: Instant) {
        self.mark.sent = now;
        self.is_sent = true;
    }

    /// Learns from the attempt's reply, and says whether the same call would now be held back.
    pub(crate) fn note_reply(&self, mut readings: Vec<Reading>, is_throttled: bool) -> bool {
        // Of several quotas in one unit, the one with the least left binds.
        readings.sort_by(|a, b| {
            a.unit
                .cmp(&b.unit)
                .then(a.remaining.total_cmp(&b.remaining))
        });
        readings.dedup_by_key(|reading| reading.unit);
        let (mut pacer, now) = (lock(&self.account.pacer), Instant::now());
        for reading in readings {
            pacer.note(self.mark, reading, is_throttled, now);
        }
        let is_held = !pacer.wait(self.mark.cost, now).is_zero();
        drop(pacer);
        self.account.queue.wake_front(false);
        is_held
    }
}

impl Drop for PacePermit {
    fn drop(&mut self) {
        if !self.is_sent {
            lock(&self.account.pacer).give_back(self.mark);
        }
    }
}
