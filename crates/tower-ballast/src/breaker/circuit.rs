//! One breaker, shared between threads.

use std::collections::VecDeque;
use std::sync::{Arc, Once, OnceLock};

use tokio::time::Instant;

use super::BreakerSettings;
use super::machine::{Machine, Ticket};
use super::open_nodes::OpenNodesEntry;
use crate::event::{BreakerKey, BreakerState, EventKind};
use crate::queue::Queue;
use crate::status::{Causes, age};
use crate::support;
use crate::sync::{AtomicU64, Mutex, Ordering, lock};
use crate::telemetry::{Counted, Events};

const NOT_CLOSED: u64 = 0b01;
const NOT_CLEAN: u64 = 0b10;
const FLAG_BITS: u32 = 2;

// In this order, so that a healthy call touches one cache line: the reference count and the summary.
#[repr(C)]
#[derive(Debug)]
pub(super) struct Circuit {
    /// The machine's epoch and two flags, so that calls to a healthy backend neither lock nor write.
    summary: AtomicU64,
    pub(super) key: BreakerKey,
    machine: Mutex<Machine>,
    /// Set when this breaker stands for a whole node.
    entry: Option<OpenNodesEntry>,
    /// Changed under the machine's lock, which keeps the changes in order.
    counted: Mutex<Option<Counted>>,
    story: std::sync::Mutex<Story>,
    introduced: Once,
    announcements: Mutex<Announcements>,
    /// Made when a call first waits for this breaker.
    pub(super) queue: OnceLock<Arc<Queue>>,
}

/// What an operator is told of a breaker.
#[derive(Debug, Default)]
struct Story {
    /// When it was last closed, if it is not now.
    opened: Option<Instant>,
    /// The failures since the last success that came while it was closed.
    causes: Causes,
    /// Whether any of them came after a good head.
    has_cuts: bool,
}

/// Changes of state that listeners have yet to hear of. They are queued under the machine's lock and
/// emitted outside it, by one thread at a time, so they come in order and a listener may use the breaker.
#[derive(Debug, Default)]
struct Announcements {
    /// Each with the [opening](Circuit::opening) that it starts or ends.
    pending: VecDeque<(BreakerState, Option<(Instant, String)>)>,
    has_announcer: bool,
}

/// Hands over the announcing if a listener panics.
struct Announcer<'a>(&'a Mutex<Announcements>);

impl Drop for Announcer<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            lock(self.0).has_announcer = false;
        }
    }
}

impl Circuit {
    pub(super) fn new(key: BreakerKey, seed: u64, entry: Option<OpenNodesEntry>) -> Self {
        Self {
            key,
            summary: AtomicU64::new(0),
            machine: Mutex::new(Machine::new(seed)),
            entry,
            counted: Mutex::default(),
            story: Default::default(),
            introduced: Once::new(),
            announcements: Mutex::default(),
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

    pub(super) fn introduce(&self, events: &Events) {
        self.introduced.call_once(|| {
            events.with_meters(|meters| meters.introduce_breaker(&self.key));
        });
    }

    pub(super) fn add_cause(&self, code: &str) {
        support::lock(&self.story).causes.add(code);
    }

    pub(super) fn forget_causes(&self) {
        let mut story = support::lock(&self.story);
        if story.opened.is_none() {
            *story = Story::default();
        }
    }

    pub(super) fn note_cut(&self) {
        support::lock(&self.story).has_cuts = true;
    }

    /// Whether bodies have been failing, so that a good head proves nothing.
    pub(super) fn has_cuts(&self) -> bool {
        support::lock(&self.story).has_cuts
    }

    /// When it opened and why, unless it is closed.
    pub(super) fn opening(
        &self,
        machine: &Machine,
        settings: &BreakerSettings,
    ) -> Option<(Instant, String)> {
        let story = support::lock(&self.story);
        let opened = story.opened?;
        let cause = match story.causes.total() {
            _ if machine.is_forced() => "an operator forced it".into(),
            _ if settings.cluster.is_some() => "too many nodes have open breakers".into(),
            0 => "no transport could be used".into(),
            _ => story.causes.to_string(),
        };
        Some((opened, cause))
    }

    /// Logs the start or the end of an outage. The probes in between are logged only at `DEBUG`.
    fn log(&self, opening: Option<(Instant, String)>, is_over: bool, events: &Events) {
        let Some((opened, cause)) = opening else {
            return;
        };
        let (service, breaker, key) = (events.service(), self.key.breaker(), &self.key);
        match is_over {
            true => {
                tracing::info!(service, breaker, %key, "breaker closed after {}", age(opened.elapsed()))
            }
            false => tracing::warn!(service, breaker, %key, cause, "breaker open"),
        }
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
        let mut opening = None;
        if closed || before == BreakerState::Closed {
            let count = || {
                events.with_meters(|m| m.count_as_open(self.key.breaker(), settings.kind.word()))
            };
            *lock(&self.counted) = if closed { None } else { count() };
            support::lock(&self.story)
                .opened
                .get_or_insert_with(Instant::now);
            opening = self.opening(&machine, settings);
            if closed {
                *support::lock(&self.story) = Story::default();
            }
        }
        let mut announcements = lock(&self.announcements);
        announcements.pending.push_back((state, opening));
        let is_announcer = !std::mem::replace(&mut announcements.has_announcer, true);
        drop((announcements, machine));

        if is_announcer {
            self.announce(events);
        }
        if let Some(entry) = &self.entry {
            entry.open_nodes.review();
        }
        result
    }

    fn announce(&self, events: &Events) {
        let _announcer = Announcer(&self.announcements);
        loop {
            let mut announcements = lock(&self.announcements);
            let Some((state, opening)) = announcements.pending.pop_front() else {
                announcements.has_announcer = false;
                return;
            };
            drop(announcements);
            let key = self.key.clone();
            events.emit(EventKind::Breaker { key, state });
            self.log(opening, state == BreakerState::Closed, events);
        }
    }
}
