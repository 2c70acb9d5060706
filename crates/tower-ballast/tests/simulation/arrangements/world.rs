//! The dice, the restless clock, and the record of what really happened.

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use futures_util::FutureExt;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tower_ballast::Effect;

use super::plan::Plan;
use super::wires::Job;
use crate::scenario::pick;

/// Each call of our outermost layer.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Facts(pub(super) Vec<Call>);

#[derive(Debug, Default, PartialEq)]
pub(super) struct Call {
    pub(super) safe: bool,
    /// The branch of each request that reached the backend.
    pub(super) sent: Vec<u32>,
    /// Each piece of work that was done: by which part, and for which branch. The backend's place
    /// is after the last part's.
    pub(super) applied: Vec<(usize, u32)>,
    pub(super) reported: Option<Effect>,
}

impl fmt::Display for Facts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut calls = self.0.iter().enumerate();
        calls.try_for_each(|(id, call)| writeln!(f, "call: {id} {call:?}"))
    }
}

#[derive(Clone)]
pub(super) struct World(Arc<Mutex<State>>);

pub(super) struct State {
    rng: SmallRng,
    pub(super) facts: Facts,
}

impl World {
    pub(super) fn new(plan: &Plan) -> Self {
        Self(Arc::new(Mutex::new(State {
            rng: SmallRng::seed_from_u64(!plan.seed),
            // The first takes the work of the parts above our outermost layer.
            facts: Facts(vec![Call::default()]),
        })))
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    pub(super) fn chance(&self, odds: f64) -> bool {
        self.state().rng.random_bool(odds)
    }

    pub(super) fn pick<T: Copy>(&self, choices: &[T]) -> T {
        pick(&mut self.state().rng, choices)
    }

    /// Moves the clock a little without yielding, as any code does on a real one.
    pub(super) fn tick(&self) {
        let step = Duration::from_micros(self.pick(&[1, 7, 90]));
        // The clock moves at the first poll. The rest is only a yield.
        let _ = tokio::time::advance(step).now_or_never();
    }

    pub(super) fn apply(&self, job: Job, place: usize) {
        self.state().facts.0[job.call]
            .applied
            .push((place, job.branch));
    }
}
