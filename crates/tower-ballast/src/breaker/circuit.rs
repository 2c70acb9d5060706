//! One breaker, shared between threads.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tokio::time::Instant;

use super::Plan;
use super::machine::{Evidence, Machine, Ticket};
use crate::event::{BreakerKey, BreakerState, EventKind};
use crate::support::lock;

const NOT_CLOSED: u64 = 0b01;
const NOT_CLEAN: u64 = 0b10;
const FLAG_BITS: u32 = 2;

#[derive(Debug)]
pub(super) struct Circuit {
    pub(super) key: BreakerKey,
    /// The machine's epoch and two flags, so that calls to a healthy backend neither lock nor write.
    summary: AtomicU64,
    machine: Mutex<Machine>,
}

impl Circuit {
    pub(super) fn new(key: BreakerKey) -> Self {
        Self {
            key,
            summary: AtomicU64::new(0),
            machine: Mutex::default(),
        }
    }

    #[inline]
    pub(super) fn admit(&self, plan: &Plan, now: Instant) -> Result<Ticket, Duration> {
        let summary = self.summary.load(Ordering::Acquire);
        if summary & NOT_CLOSED == 0 {
            return Ok(Ticket {
                epoch: summary >> FLAG_BITS,
                probe: None,
            });
        }
        self.change(plan, |machine| machine.admit(&plan.settings, now))
    }

    #[inline]
    pub(super) fn settle(&self, plan: &Plan, ticket: Ticket, evidence: Evidence) {
        if evidence == Evidence::Unhealthy || !self.is_clean() {
            let now = Instant::now();
            self.change(plan, |machine| {
                machine.settle(ticket, evidence, &plan.settings, now)
            });
        }
    }

    #[inline]
    pub(super) fn is_clean(&self) -> bool {
        self.summary.load(Ordering::Acquire) & NOT_CLEAN == 0
    }

    /// Whether forgetting this breaker would let through calls that it is holding back.
    pub(super) fn is_holding_back(&self, plan: &Plan, now: Instant) -> bool {
        !lock(&self.machine).wait(&plan.settings, now).is_zero()
    }

    fn change<R>(&self, plan: &Plan, f: impl FnOnce(&mut Machine) -> R) -> R {
        let mut machine = lock(&self.machine);
        let before = machine.epoch();
        let result = f(&mut machine);
        let (epoch, state) = (machine.epoch(), machine.state());
        let not_closed = if state == BreakerState::Closed {
            0
        } else {
            NOT_CLOSED
        };
        let not_clean = if machine.is_clean() { 0 } else { NOT_CLEAN };
        self.summary.store(
            epoch << FLAG_BITS | not_closed | not_clean,
            Ordering::Release,
        );
        drop(machine);

        if epoch != before {
            plan.events.emit(EventKind::Breaker {
                key: self.key.clone(),
                state,
            });
        }
        result
    }
}
