//! The dice, the clock and the trace that everything in one run shares.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tokio::time::Instant;
use tower_ballast::{Context, EventKind, Subscription};

use crate::scenario::{Hop, Millis, NODES, SUBJECTS, Scenario, pick};
use crate::trace::{Call, CallId, Note, NoteId, Trace};

#[derive(Clone, Debug)]
pub(crate) struct World(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    start: Instant,
    scenario: Scenario,
    state: Mutex<State>,
}

#[derive(Debug)]
pub(crate) struct State {
    rng: SmallRng,
    pub(crate) trace: Trace,
    pub(crate) consents: [bool; SUBJECTS.len()],
    /// The settings in force at each hop.
    pub(crate) versions: Vec<usize>,
    /// Each hop's events, and when they were last read.
    pub(crate) events: Vec<Option<(Subscription, Millis)>>,
}

impl World {
    pub(crate) fn new(scenario: &Scenario) -> Self {
        let state = State {
            rng: SmallRng::seed_from_u64(!scenario.seed),
            trace: Trace::default(),
            consents: [true; SUBJECTS.len()],
            versions: vec![0; scenario.hops.len()],
            events: scenario.hops.iter().map(|_| None).collect(),
        };
        Self(Arc::new(Shared {
            start: Instant::now(),
            scenario: scenario.clone(),
            state: Mutex::new(state),
        }))
    }

    pub(crate) fn scenario(&self) -> &Scenario {
        &self.0.scenario
    }

    pub(crate) fn hop(&self, hop: usize) -> &Hop {
        &self.0.scenario.hops[hop]
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.0.state.lock().unwrap()
    }

    pub(crate) fn now(&self) -> Millis {
        self.0.start.elapsed().as_millis() as Millis
    }

    pub(crate) fn chance(&self, odds: f64) -> bool {
        odds > 0.0 && self.state().rng.random_bool(odds)
    }

    pub(crate) fn below(&self, limit: u64) -> u64 {
        self.state().rng.random::<u64>() % limit
    }

    pub(crate) fn pick<T: Copy>(&self, choices: &[T]) -> T {
        pick(&mut self.state().rng, choices)
    }

    pub(crate) fn call(&self, call: CallId) -> Call {
        self.state().trace.calls[call]
    }

    pub(crate) fn note(&self, note: Note) -> NoteId {
        let now = self.now();
        let notes = &mut self.state().trace.notes;
        notes.push((now, note));
        notes.len() - 1
    }

    /// Notes how a hop's breakers have changed since the last look.
    pub(crate) fn watch_breakers(&self, hop: usize) {
        let now = self.now();
        let State { events, trace, .. } = &mut *self.state();
        let Some((events, last_look)) = &mut events[hop] else {
            return;
        };
        let since = std::mem::replace(last_look, now);
        while let Some(event) = events.try_recv() {
            if let EventKind::Breaker { key, state, .. } = event.kind() {
                let node = NODES
                    .iter()
                    .position(|node| *node == key.names().node())
                    .unwrap();
                trace.notes.push((
                    now,
                    Note::Breaker {
                        hop,
                        node,
                        state: *state,
                        since,
                    },
                ));
            }
        }
        assert_eq!(events.missed(), 0);
    }
}

/// Each call's id is its run id, which is all that the ledger and the consent records can see.
pub(crate) fn current_call() -> CallId {
    Context::current()
        .run_id()
        .expect("the context was lost")
        .parse()
        .unwrap()
}

pub(crate) fn ms(time: Millis) -> Duration {
    Duration::from_millis(time)
}

pub(crate) async fn wait(time: Millis) {
    if time > 0 {
        tokio::time::sleep(ms(time)).await;
    }
}

/// Runs its closure on a value when dropped, so that a cancelled future still leaves its note.
pub(crate) struct OnDrop<T, F: FnMut(&T)>(pub(crate) T, pub(crate) F);

impl<T, F: FnMut(&T)> OnDrop<T, F> {
    pub(crate) fn end_with(mut self, value: T) {
        self.0 = value;
    }
}

impl<T, F: FnMut(&T)> Drop for OnDrop<T, F> {
    fn drop(&mut self) {
        (self.1)(&self.0);
    }
}
