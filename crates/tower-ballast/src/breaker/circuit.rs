//! One breaker, shared between threads.

use std::time::Duration;

use tokio::time::Instant;

use super::Plan;
use super::health::Member;
use super::machine::{Evidence, Machine, Ticket};
use crate::event::{BreakerKey, BreakerState, EventKind};
use crate::sync::{AtomicU64, Mutex, Ordering, lock};
use crate::telemetry::CountedOpen;

const NOT_CLOSED: u64 = 0b01;
const NOT_CLEAN: u64 = 0b10;
const FLAG_BITS: u32 = 2;

#[derive(Debug)]
pub(super) struct Circuit {
    pub(super) key: BreakerKey,
    /// The machine's epoch and two flags, so that calls to a healthy backend neither lock nor write.
    summary: AtomicU64,
    machine: Mutex<Machine>,
    /// Set when this breaker stands for a whole node.
    member: Option<Member>,
    /// Changed under the machine's lock, which keeps the changes in order.
    counted: Mutex<Option<CountedOpen>>,
}

impl Circuit {
    pub(super) fn new(key: BreakerKey, seed: u64, member: Option<Member>) -> Self {
        Self {
            key,
            summary: AtomicU64::new(0),
            machine: Mutex::new(Machine::new(seed)),
            member,
            counted: Mutex::default(),
        }
    }

    /// A ticket if the breaker is closed. Such a ticket holds nothing back from other calls.
    #[inline]
    pub(super) fn admit_if_closed(&self) -> Option<Ticket> {
        let summary = self.summary.load(Ordering::Acquire);
        (summary & NOT_CLOSED == 0).then_some(Ticket {
            epoch: summary >> FLAG_BITS,
            probe: None,
        })
    }

    pub(super) fn admit(&self, plan: &Plan, now: Instant) -> Result<Ticket, Duration> {
        self.change(plan, |machine| machine.admit(&plan.settings, now))
    }

    #[inline]
    pub(super) fn settle(&self, plan: &Plan, ticket: Ticket, evidence: Evidence) {
        if evidence == Evidence::Unhealthy || !self.is_clean() {
            self.record(plan, ticket, evidence);
        }
    }

    #[cold]
    fn record(&self, plan: &Plan, ticket: Ticket, evidence: Evidence) {
        // A brake follows the share of open nodes, and not the results of calls.
        let evidence = match plan.settings.brake {
            Some(_) => Evidence::None,
            None => evidence,
        };
        let (threshold, now) = (plan.threshold(), Instant::now());
        self.change(plan, |machine| {
            machine.settle(ticket, evidence, &plan.settings, threshold, now)
        });
    }

    #[inline]
    pub(super) fn is_clean(&self) -> bool {
        self.summary.load(Ordering::Acquire) & NOT_CLEAN == 0
    }

    pub(super) fn read<R>(&self, f: impl FnOnce(&Machine) -> R) -> R {
        f(&lock(&self.machine))
    }

    pub(super) fn change<R>(&self, plan: &Plan, f: impl FnOnce(&mut Machine) -> R) -> R {
        let mut machine = lock(&self.machine);
        let before = machine.state();
        let result = f(&mut machine);
        let state = machine.state();
        let closed = state == BreakerState::Closed;
        let not_closed = if closed { 0 } else { NOT_CLOSED };
        let not_clean = if machine.is_clean() { 0 } else { NOT_CLEAN };
        self.summary.store(
            machine.epoch() << FLAG_BITS | not_closed | not_clean,
            Ordering::Release,
        );
        if state == before {
            return result;
        }
        if let Some(member) = &self.member {
            member.set_open(!closed);
        }
        if closed || before == BreakerState::Closed {
            let count = || {
                plan.events
                    .count_as_open(self.key.breaker(), plan.settings.kind)
            };
            *lock(&self.counted) = if closed { None } else { count() };
        }
        drop(machine);

        plan.events.emit(EventKind::Breaker {
            key: self.key.clone(),
            state,
        });
        if self.member.is_some() {
            plan.table.review_brakes();
        }
        result
    }
}
