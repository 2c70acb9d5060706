//! One breaker, shared between threads.

use std::sync::{Arc, OnceLock};

use super::BreakerSettings;
use super::machine::{Machine, Ticket};
use super::open_nodes::OpenNodesEntry;
use crate::event::{BreakerKey, BreakerState, EventKind};
use crate::queue::Queue;
use crate::sync::{AtomicU64, Mutex, Ordering, lock};
use crate::telemetry::{Counted, Events};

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
    entry: Option<OpenNodesEntry>,
    /// Changed under the machine's lock, which keeps the changes in order.
    counted: Mutex<Option<Counted>>,
    /// Made when a call first waits for this breaker.
    pub(super) queue: OnceLock<Arc<Queue>>,
}

impl Circuit {
    pub(super) fn new(key: BreakerKey, seed: u64, entry: Option<OpenNodesEntry>) -> Self {
        Self {
            key,
            summary: AtomicU64::new(0),
            machine: Mutex::new(Machine::new(seed)),
            entry,
            counted: Mutex::default(),
            queue: OnceLock::new(),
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

    #[inline]
    pub(super) fn is_clean(&self) -> bool {
        self.summary.load(Ordering::Acquire) & NOT_CLEAN == 0
    }

    pub(super) fn waiting(&self) -> usize {
        self.queue.get().map_or(0, |queue| queue.len())
    }

    pub(super) fn read<R>(&self, f: impl FnOnce(&Machine) -> R) -> R {
        f(&lock(&self.machine))
    }

    pub(super) fn change<R>(
        &self,
        settings: &BreakerSettings,
        events: &Events,
        f: impl FnOnce(&mut Machine) -> R,
    ) -> R {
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
        if let Some(entry) = &self.entry {
            entry.set_open(!closed);
        }
        if closed || before == BreakerState::Closed {
            let count = || {
                events.with_meters(|m| m.count_as_open(self.key.breaker(), settings.kind.word()))
            };
            *lock(&self.counted) = if closed { None } else { count() };
        }
        drop(machine);

        events.emit(EventKind::Breaker {
            key: self.key.clone(),
            state,
        });
        if let Some(entry) = &self.entry {
            entry.open_nodes.review();
        }
        result
    }
}
